"""The command line. Each command is a function in a module of its name."""

import os
import sys

import typer

from ultra_infer.base.errors import UltraInferError
from ultra_infer.cli import (
    backends,
    batch,
    bench,
    cache,
    chat,
    conformance,
    diff,
    export,
    inspect,
    prepare,
    run,
    serve,
    trace,
    tune,
)
from ultra_infer.cli.console import complain, reporting

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    run.run,
    chat.chat,
    batch.batch,
    serve.serve,
    bench.bench,
    tune.tune,
    inspect.inspect,
    export.export,
    prepare.prepare,
    backends.backends,
    cache.cache,
    conformance.conformance,
    trace.trace,
    diff.diff,
):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"ultra-infer {version('ultra-infer')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    verbose: bool = typer.Option(False, "--verbose", "-v", help="Log each choice and each refusal."),
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """One model, any engine, the same answer or a clear refusal."""
    context.with_resource(reporting(verbose))


def main() -> None:
    """A user's mistake gets a short message and exit status 2."""
    try:
        app(prog_name="ultra-infer")
    except UltraInferError as error:
        complain(error)
        sys.exit(2)
    except OSError as error:
        complain(f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error)
        sys.exit(2)
