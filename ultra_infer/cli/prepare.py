"""`ultra-infer prepare`."""

from ultra_infer.base.errors import ConfigError
from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json


def prepare(
    source: flags.Source,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Download, convert, choose and compile ahead of time, so that a start needs no network and writes nothing."""
    from ultra_infer.base.cache import Cache
    from ultra_infer.deploy.description import describe
    from ultra_infer.deploy.loading import open_task
    from ultra_infer.deploy.resolving import resolve

    cache = Cache()
    if not cache.writable:
        raise ConfigError(f"the cache at {cache.root} cannot be written. Set ULTRA_INFER_CACHE to another folder.")
    given = flags.overrides(source, backend, device, precision, threads, backend_option, trust_code=trust_code) | {
        "rebuild": True
    }
    # Where no backend is named, the library takes the ranked order and `run` the fastest: both must start.
    descriptions = [describe(source, given)]
    if not descriptions[0].settings.backend:
        descriptions.append(flags.or_fastest(source, given))
    for description in descriptions:
        with open_task(resolve(description, refresh=description is descriptions[0])) as task:
            task.warm_up()
            report = {"name": description.name, "backend": task.backend_name, "precision": task.precision}
    if as_json:
        say_json(report | {"cache": cache.root})
    else:
        say(f"{report['name']} is ready on {report['backend']} ({report['precision']}), cached in {cache.root}")
