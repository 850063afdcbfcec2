"""`ultra-infer backends`."""

from dataclasses import asdict
from typing import Any

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json


def backends(as_json: flags.Json = False) -> None:
    """List each backend with its devices and types, or why it is unusable."""
    from ultra_infer.contract import registry

    reports = [_report(name) for name in registry.names()]
    if as_json:
        say_json(reports)
        return
    for report in reports:
        say(f"{report['name']} {report['version']}".strip() + ("" if report["usable"] else ": unusable"))
        for kind, device in report["devices"].items():
            rank = "only when named" if device["rank"] is None else f"rank {device['rank']}"
            say(f"  {kind}: {', '.join(device['precisions'])} ({'; '.join(filter(None, [device['hardware'], rank]))})")
            say(f"    dtypes: {' '.join(device['dtypes'])}")
        for kind, reason in report["missing"].items():
            say(f"  no {kind}: {reason}")
        for note in report["notes"]:
            say(f"  note: {note}")


def _report(name: str) -> dict[str, Any]:
    from ultra_infer.base.errors import BackendUnavailableError
    from ultra_infer.contract.backend import Probe
    from ultra_infer.contract.option import RuntimeOption
    from ultra_infer.runtime.selection import probe

    try:
        found = probe(name, RuntimeOption())
    except BackendUnavailableError as error:
        found = Probe(notes=(str(error),))
    return {"name": name, "usable": bool(found.devices), **asdict(found)}
