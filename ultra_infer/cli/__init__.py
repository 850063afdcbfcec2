"""The command line. Each command is a function in a module of its name, and its docstring is its help text.

A command imports the library inside its function, so that `--help` does not wait for NumPy, ONNX or an engine.
The exit status is 2 for a user's mistake or a bad input, and 1 for a check that has failed.
"""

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
from ultra_infer.cli.console import complain
from ultra_infer.cli.library_messages import show_library_messages

_COMMANDS = (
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
)
"""The commands, in the order in which --help lists them."""

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in _COMMANDS:
    app.command()(command)


def _print_version_and_exit(flag_is_set: bool) -> None:
    if flag_is_set:
        from importlib.metadata import version

        typer.echo(f"ultra-infer {version('ultra-infer')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    verbose: bool = typer.Option(False, "--verbose", "-v", help="Log each choice and each refusal."),
    version: bool = typer.Option(
        False, "--version", callback=_print_version_and_exit, is_eager=True, help="Show the version."
    ),
) -> None:
    """One model, any engine, the same answer or a clear refusal."""
    context.with_resource(show_library_messages(verbose))


def main() -> None:
    """Run the command line. A user's mistake gets a short message and the exit status 2, with no traceback."""
    try:
        app(prog_name="ultra-infer")
    except UltraInferError as error:
        complain(error)
        sys.exit(2)
    except OSError as error:
        if error.filename:
            complain(f"{os.fsdecode(error.filename)}: {error.strerror}")
        else:
            complain(error)
        sys.exit(2)
