"""Running ultra-infer as a user does: by its command line and its public names."""

import contextlib
import hashlib
import io
import json
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import numpy as np

TASKS = ("tensor", "chain", "classify", "detect", "segment", "ocr", "embed", "generate", "diffuse")
INPUTS = {
    "tensor": "inputs/arrays/0.npz",
    "chain": "inputs/arrays/0.npz",
    "classify": "inputs/photos/0.png",
    "detect": "inputs/photos/0.png",
    "segment": "inputs/thumbnail.png",
    "ocr": "inputs/page.png",
    "embed": "two rivers",
    "generate": "name a river",
    "diffuse": "a red kite",
}
"""An INPUT argument for each task. The paths are relative to a folder of samples."""


@dataclass(frozen=True)
class Finished:
    """What a command printed, and its exit status."""

    status: int
    stdout: str
    stderr: str


def run_command(*arguments, stdin: str = "") -> Finished:
    """Run `ultra-infer` in this process, which spares each test the time of starting Python."""
    main = entry_points(group="console_scripts")["ultra-infer"].load()
    stdout, stderr = io.StringIO(), io.StringIO()
    status = 0
    with (
        mock.patch.multiple(sys, argv=["ultra-infer", *map(str, arguments)], stdin=io.StringIO(stdin)),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # Typer replaces it.
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return Finished(status, stdout.getvalue(), stderr.getvalue())


def output_of(*arguments, stdin: str = "") -> str:
    """Return the stdout of a command that must succeed."""
    finished = run_command(*arguments, stdin=stdin)
    assert finished.status == 0, finished.stderr
    return finished.stdout


def json_of(*arguments):
    """Return what a command that must succeed prints with --json."""
    return json.loads(output_of(*arguments, "--json"))


def deployment_of(task: str) -> str:
    """Return the path of the plain deployment file of a task."""
    return f"deployments/{task}.yaml"


def item_for(task: str):
    """Return the task's sample input as `predict` takes it."""
    if task in ("tensor", "chain"):
        with np.load(INPUTS[task]) as arrays:
            return dict(arrays)
    return INPUTS[task]


def files_under(folder: Path) -> list[str]:
    """Return the relative paths of the files in a folder, hidden ones aside."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return sorted(path.relative_to(folder).as_posix() for path in files)


def sine_fingerprint() -> str:
    """Return a digest of how NumPy rounds sines and cosines here, which depends on the CPU.

    A decoder's graph holds tables of them, so the digest of that graph in a job depends on it too.
    """
    angles = np.arange(4096, dtype=np.float32) / 16
    return hashlib.sha256(np.sin(angles).tobytes() + np.cos(angles).tobytes()).hexdigest()[:16]
