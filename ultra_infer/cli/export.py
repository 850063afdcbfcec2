"""`ultra-infer export`."""

from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json


def export(
    source: flags.Source,
    output: Annotated[Path, typer.Option(help="A new or an empty folder.")],
    parts: Annotated[int, typer.Option(min=1, max=1000, help="Cut a graph into this many of similar size.")] = 1,
    graph: Annotated[str | None, typer.Option(metavar="ROLE", help="Which graph to cut; else the largest.")] = None,
    backend: flags.Backend = None,
    device: flags.Device = None,
    precision: flags.Precision = None,
    threads: flags.Threads = None,
    backend_option: flags.BackendOption = None,
    option: flags.Option = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model folder, with its deploy.yaml, that runs offline on another machine."""
    from ultra_infer.deploy.description import describe
    from ultra_infer.tools.export import export as write

    given = flags.overrides(source, backend, device, precision, threads, backend_option, option, trust_code=trust_code)
    files = write(describe(source, given), output, parts, graph)
    sizes = {
        path.relative_to(output.absolute()).as_posix(): sum(
            f.stat().st_size for f in path.parent.iterdir() if f.name in (path.name, f"{path.name}.data")
        )
        for path in files
    }
    if as_json:
        say_json({"output": output, "graphs": sizes})
        return
    for name, size in sizes.items():
        say(f"{size / 1e6:9,.1f} MB  {output / name}")
