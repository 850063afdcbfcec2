"""The arguments and flags that several commands share, as the annotations that Typer reads.

`overrides.py` turns their values into a deployment's keys.
"""

from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(help="A YAML file, a hub id, a folder or a model file.", metavar="SOURCE")]

# How the model is loaded

Backend = Annotated[str | None, typer.Option("--backend", help="A backend's name, or fastest.")]
Device = Annotated[str | None, typer.Option("--device", help="cpu, gpu or npu, with an optional index: gpu:1.")]
Precision = Annotated[str | None, typer.Option("--precision", help="fp32, fp16, bf16, int8 or int4.")]
Threads = Annotated[int | None, typer.Option("--threads", help="How many CPU threads compute.")]
BackendOption = Annotated[
    list[str] | None,
    typer.Option(
        "--backend-option", metavar="KEY=VALUE", help="A setting of --backend's engine, or BACKEND.KEY=VALUE."
    ),
]
Option = Annotated[list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="A setting of the task.")]
NoRebuild = Annotated[bool, typer.Option("--no-rebuild", help="Fail on whatever `prepare` has not cached.")]
TrustCode = Annotated[
    bool, typer.Option("--trust-code", help="Run the Python code that a model folder's own deploy.yaml names.")
]
Defects = Annotated[str | None, typer.Option("--defects", help="apply, or ignore: the rules for known defects.")]
Verify = Annotated[
    str | None, typer.Option("--verify", help="Which answers other backends check: first, a share up to 1, or off.")
]
Fallback = Annotated[
    list[str] | None,
    typer.Option("--fallback", metavar="BACKEND,...", help="The backends that may take the nodes --backend refuses."),
]

# What `trace` and `diff` look at

Memory = Annotated[
    float, typer.Option("--memory", metavar="MIB", min=0.001, max=2**24, help="The budget for tensors held at once.")
]
DEFAULT_MEMORY_MIB = 1024
BYTES_PER_MIB = 2**20
GraphRole = Annotated[str | None, typer.Option("--graph", metavar="ROLE", help="Which graph; else the first.")]

# How results are printed

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
