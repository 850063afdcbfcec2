"""The command `ultra-infer export`, which writes a deployment as a self-contained folder and lists its graphs."""

from pathlib import Path
from typing import Annotated

import typer

from ultra_infer.cli import flags
from ultra_infer.cli.console import say, say_json
from ultra_infer.cli.overrides import overrides_from_flags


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
    verify: flags.Verify = None,
    fallback: flags.Fallback = None,
    trust_code: flags.TrustCode = False,
    as_json: flags.Json = False,
) -> None:
    """Write a model folder, with its deploy.yaml, that runs offline on another machine."""
    from ultra_infer.deploy.description import describe
    from ultra_infer.tools.export import export as write_folder

    overrides = overrides_from_flags(
        source,
        backend=backend,
        device=device,
        precision=precision,
        threads=threads,
        backend_options=backend_option,
        options=option,
        verify=verify,
        fallback=fallback,
        trust_code=trust_code,
    )
    graph_files = write_folder(describe(source, overrides), output, parts, graph)

    sizes = {}
    for graph_file in graph_files:
        name = graph_file.relative_to(output.absolute()).as_posix()
        sizes[name] = _size_with_weights(graph_file)

    if as_json:
        say_json({"output": output, "graphs": sizes})
        return
    for name, size in sizes.items():
        say(f"{size / 1e6:9,.1f} MB  {output / name}")


def _size_with_weights(graph_file: Path) -> int:
    """Return the bytes of a graph's file, and of the file of external weights beside it if it has one."""
    weights_file = graph_file.with_name(f"{graph_file.name}.data")
    return sum(file.stat().st_size for file in (graph_file, weights_file) if file.exists())
