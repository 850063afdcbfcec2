"""The command `ultra-infer prepare`, which fills the cache by loading a model and running it once."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json
from ultra_infer.cli.overrides import describe_defaulting_to_fastest, overrides_from_flags

if TYPE_CHECKING:
    from ultra_infer.deploy.description import Description


def prepare(
    source: flags.Source,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Download, convert, choose, compile and verify now, so that a start needs no network and writes nothing."""
    from ultra_infer.base.cache import Cache
    from ultra_infer.deploy.description import describe

    cache = Cache()
    if not cache.writable:
        raise ConfigError(f"the cache at {cache.root} cannot be written. Set ULTRA_INFER_CACHE to another folder.")

    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    overrides["rebuild"] = True  # The deployment may forbid building, which is this command's very job.

    description = describe(source, overrides)
    report = _load_and_warm_up(description, refresh=True)
    if not description.settings.backend:
        # The library then takes the best-ranked backend and `run` takes the fastest, and both must be able to start.
        report = _load_and_warm_up(describe_defaulting_to_fastest(source, overrides), refresh=False)

    if as_json:
        say_json(report | {"cache": cache.root})
    else:
        say(f"{report['name']} is ready on {report['backend']} ({report['precision']}), cached in {cache.root}")
        if report["verification"]:
            say(f"verification: {report['verification']['status']}: {report['verification']['detail']}")


def _load_and_warm_up(description: "Description", refresh: bool) -> dict[str, Any]:
    """Load and run a deployment, and return what it ran on. `refresh` looks up hub revisions again."""
    from ultra_infer.deploy.loading import open_task
    from ultra_infer.deploy.resolving import resolve

    with open_task(resolve(description, refresh=refresh)) as task:
        task.warm_up()
        return {
            "name": description.name,
            "backend": task.backend_name,
            "precision": task.precision,
            "verification": task.verification and asdict(task.verification),
        }
