"""Joining or starting a Ray cluster, and what a deployment asks of it."""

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
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.resolving import resolve

LOCAL = "local"
ON_THIS_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps it to the loopback address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # With its statistics off, a head may still report that they are off.
}


@dataclass(frozen=True)
class Needs:
    """Of one worker, by Ray's names."""

    CPU: int
    GPU: int
    NPU: int

    def as_options(self) -> dict[str, Any]:
        return {"num_cpus": self.CPU, "num_gpus": self.GPU, **({"resources": {"NPU": self.NPU}} if self.NPU else {})}


def for_workers(descriptions: Sequence[Description]) -> tuple[list[Description], Needs]:
    """A deployment without `threads` gets one, so that a worker takes no more than it has asked for."""
    bounded = [description.with_settings(threads=description.settings.threads or 1) for description in descriptions]
    options = [option.snapshot() for one in bounded for option in resolve(one).all_graphs().values()]
    gpus, npus = (
        max((one.device_index + 1 for one in options if one.device_kind == kind), default=0) for kind in ("gpu", "npu")
    )
    return bounded, Needs(max(option.threads or 1 for option in options), gpus, npus)


@contextmanager
def connected(address: str, needs: Needs, workers: int | None) -> Iterator[int]:
    """Yields how many workers to start: `workers`, or as many as the cluster has room for."""
    require("ray", "ray", "pyarrow")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == LOCAL:
        os.environ.update(ON_THIS_MACHINE)
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # Else it is kept in the head's scratch home.
    import ray

    with ExitStack() as stack:
        settings, home = dict[str, Any](logging_level=logging.ERROR, log_to_driver=False), str(Path.home())
        try:
            if address == LOCAL:
                settings |= {"num_cpus": max(usable_cores(), needs.CPU * (workers or 1)), "include_dashboard": False}
                settings["runtime_env"] = {"env_vars": {"HOME": home}}
                os.environ.update(stack.enter_context(without_cloud_lookup()))
            ray.init(address, **settings)
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"cannot reach a Ray cluster at {address!r}: {error}") from error
        finally:
            os.environ["HOME"] = home
        stack.callback(ray.shutdown)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        asked = {name: count for name, count in vars(needs).items() if count}
        room = sum(min(int(node.get(name, 0) // count) for name, count in asked.items()) for node in nodes)
        if not (room or (workers and address != LOCAL)):  # A cluster that scales itself may start with none.
            raise BackendUnavailableError(f"no node of the cluster has what one worker needs: {asked}")
        yield workers or room


@contextmanager
def without_cloud_lookup() -> Iterator[dict[str, str]]:
    """Yields the environment for a Ray head, which must end before the block does.

    Even with its statistics off, a head asks the clouds' metadata addresses, unless its home has this file.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {"HOME": home, "PYTHONUSERBASE": site.getuserbase()}
