"""Joining or starting a Ray cluster, and working out the resources that each worker must ask it for."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import BackendUnavailableError, ConfigError
from ultra_infer.base.extras import require
from ultra_infer.base.machine import usable_cores
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.resolving import resolve

LOCAL = "local"
"""The address that starts a cluster on this machine, in place of joining one."""
ON_THIS_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to the loopback address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # With its statistics off, a head node may still report that they are off.
}
"""The environment variables that keep a local cluster off the network."""


@dataclass(frozen=True)
class WorkerResources:
    """The resources that one worker needs."""

    cpus: int
    gpus: int
    npus: int

    def as_options(self) -> dict[str, Any]:
        """Return the keyword arguments with which a Ray actor reserves these resources."""
        options: dict[str, Any] = {"num_cpus": self.cpus, "num_gpus": self.gpus}
        if self.npus:
            options["resources"] = {"NPU": self.npus}
        return options

    def as_resources(self) -> dict[str, int]:
        """Return the counts that are not zero, by the names under which a Ray node lists its resources."""
        counts = {"CPU": self.cpus, "GPU": self.gpus, "NPU": self.npus}
        return {name: count for name, count in counts.items() if count}


def for_workers(descriptions: Sequence[Description]) -> tuple[list[Description], WorkerResources]:
    """Return the deployments as a worker should load them, and the resources of a worker that runs them all.

    A deployment that does not set `threads` gets one thread, so that a worker uses no more cores than it reserved.
    """
    bounded = [description.with_settings(threads=description.settings.threads or 1) for description in descriptions]
    options: list[RuntimeOption] = []
    for description in bounded:
        options.extend(option.snapshot() for option in resolve(description).all_graphs().values())
    needs = WorkerResources(
        cpus=max(option.threads or 1 for option in options),
        gpus=_devices_needed(options, "gpu"),
        npus=_devices_needed(options, "npu"),
    )
    return bounded, needs


def _devices_needed(options: Sequence[RuntimeOption], kind: str) -> int:
    """Return how many devices of a kind a worker must have. It numbers its own from 0, so `gpu:1` takes two."""
    return max((option.device_index + 1 for option in options if option.device_kind == kind), default=0)


@contextmanager
def connected(address: str, needs: WorkerResources, workers: int | None) -> Iterator[int]:
    """Stay connected to a cluster for the length of the block. With the address `LOCAL`, start one and stop it after.

    Yield how many workers to start: `workers`, or else as many as the cluster has room for.
    """
    require("ray", "ray", "pyarrow")
    _set_environment(address)  # Ray reads some of its settings when it is imported.
    import ray

    with ExitStack() as stack:
        _connect(address, needs.cpus * (workers or 1), stack)
        stack.callback(ray.shutdown)

        capacity = _worker_capacity(needs)
        # A cluster that scales itself may start with no room, and add nodes once the workers are asked for.
        may_scale_up = bool(workers) and address != LOCAL
        if not capacity and not may_scale_up:
            raise BackendUnavailableError(f"no node of the cluster has what one worker needs: {needs.as_resources()}")
        yield workers or capacity


def _set_environment(address: str) -> None:
    """Switch off Ray's usage statistics, and keep a local cluster private."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        os.environ.update(ON_THIS_MACHINE)
        # Ray would otherwise keep its token in the head node's home, which is a temporary folder.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _connect(address: str, cpus_needed: int, stack: ExitStack) -> None:
    """Call `ray.init`. A local cluster gets at least `cpus_needed`, and its temporary home is left on `stack`."""
    import ray

    real_home = str(Path.home())
    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            settings["num_cpus"] = max(usable_cores(), cpus_needed)
            settings["include_dashboard"] = False
            # Only the head node gets the temporary home. The workers find their caches in the real one.
            settings["runtime_env"] = {"env_vars": {"HOME": real_home}}
            os.environ.update(stack.enter_context(without_cloud_lookup()))
        ray.init(address, **settings)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot reach a Ray cluster at {address!r}: {error}") from error
    finally:
        os.environ["HOME"] = real_home


def _worker_capacity(needs: WorkerResources) -> int:
    """Return how many workers fit on the nodes that are alive. A worker cannot span nodes."""
    import ray

    capacity = 0
    for node in ray.nodes():
        if node["Alive"]:
            available = node["Resources"]
            capacity += min(int(available.get(name, 0) // count) for name, count in needs.as_resources().items())
    return capacity


@contextmanager
def without_cloud_lookup() -> Iterator[dict[str, str]]:
    """Yield the environment variables for a Ray head node that must not look for a cloud around it.

    Even with its statistics off, a head node asks the clouds' metadata addresses, unless its home has a bootstrap
    config. So it gets a temporary home with an empty one. The node must stop before the block ends.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # PYTHONUSERBASE lets Python still find the packages that are installed under the real home.
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
