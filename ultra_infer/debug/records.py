"""What a trace says about each tensor, and the folder that keeps it."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pydantic

from ultra_infer.base.errors import ConfigError, InputError, suggest
from ultra_infer.ir.arrays import storable, write_arrays
from ultra_infer.ir.tensor import Array, dtype_kind

INDEX, INPUTS = "index.json", "inputs.npz"
VERSION = 1
_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f\x7f]')
_OURS = re.compile(r"[0-9]{4,}_.*\.npy|index\.json|inputs\.npz|\.DS_Store", re.DOTALL)
_NAME_BYTES = 120


@dataclass(frozen=True)
class Statistics:
    """The first four are of the finite values, and None if there are none."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    sum: float | None = None
    nan: int = 0
    inf: int = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        if dtype_kind(array.dtype) in ("string", "complex"):
            return cls()
        array = storable(array)
        usable = np.isfinite(array)
        finite, nan = array if usable.all() else array[usable], int(np.isnan(array).sum())
        if not finite.size:
            return cls(nan=nan, inf=array.size - nan)
        total = float(finite.sum(dtype=np.float64))
        return cls(
            float(finite.min()), float(finite.max()), total / finite.size, total, nan, array.size - finite.size - nan
        )


@dataclass(frozen=True)
class TracedTensor:
    name: str
    node: str
    op_type: str
    inputs: dict[str, tuple[int, ...] | None]
    """The node's inputs, with their shapes."""
    dtype: str
    shape: tuple[int, ...]
    statistics: Statistics | None = None
    """None when a callback is asked about it, which is before it is computed."""
    file: str | None = None

    def format(self, values: Array) -> str:
        """The node, three values from each edge of each axis, and the sum."""
        inputs = ", ".join(f"{name}{'' if shape is None else list(shape)}" for name, shape in self.inputs.items())
        lines = [f"{self.name} = {self.op_type}({inputs}) -> {self.dtype}{list(self.shape)}"]
        lines.append(np.array2string(storable(values), 120, precision=4, suppress_small=True, threshold=0, edgeitems=3))
        if dtype_kind(values.dtype) != "string":
            with np.errstate(all="ignore"):
                lines.append(f"sum = {storable(values).sum(dtype=complex if values.dtype.kind == 'c' else float):.6f}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Trace:
    model: str
    """Identifies the model's content."""
    backend: str
    backend_version: str
    device: str
    precision: str
    tensors: list[TracedTensor]
    """In execution order."""
    stopped_at: TracedTensor | None = None
    """With `stop_on_nan`, the first tensor that holds a NaN or an infinity."""
    passes: int = 1
    version: int = VERSION
    folder: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Trace":
        path = Path(folder) / INDEX
        try:
            values = json.loads(path.read_bytes())
            if isinstance(values, dict) and values.get("version") != VERSION:
                raise ValueError(f"this release reads version {VERSION}, got {values.get('version')}")
            return replace(pydantic.TypeAdapter(cls).validate_python(values), folder=Path(folder))
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or " ".join(str(error).split())[:200]
            raise InputError(f"{folder} is not a trace: cannot read {path}: {problem}") from error

    def to_dict(self) -> dict[str, object]:
        return dict(pydantic.TypeAdapter(Trace).dump_python(self, exclude={"folder"}, mode="json"))

    def array(self, name: str) -> Array:
        """A saved tensor's values, mapped from their file."""
        files = {tensor.name: tensor.file for tensor in self.tensors if tensor.file}
        if self.folder is None or name not in files:
            raise InputError(f"the trace has saved no tensor {name!r}. {suggest(name, files)}")
        path = self.folder / Path(files[name]).name
        try:
            return np.asarray(np.load(path, "r", allow_pickle=False))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def save_tensor(folder: Path, number: int, name: str, values: Array) -> str:
    """Returns the file's name."""
    stem = _UNSAFE.sub("_", name).encode()[:_NAME_BYTES].decode(errors="ignore") or "unnamed"
    np.save(folder / (file := f"{number:04d}_{stem}.npy"), storable(values))
    return file


def save_index(folder: Path, trace: Trace, inputs: Mapping[str, Array]) -> None:
    write_arrays(folder / INPUTS, inputs)
    (folder / INDEX).write_text(json.dumps(trace.to_dict(), indent=1), "utf-8")


@contextmanager
def replacing_trace(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose files replace an earlier trace's if the block ends without an error."""
    old = list(folder.iterdir()) if folder.is_dir() else []
    if (
        folder.is_file()
        or not all(_OURS.fullmatch(path.name) for path in old)
        or (old and not (folder / INDEX).exists())
    ):
        raise ConfigError(f"{folder} holds something other than a trace. Give a new or empty folder.")
    scratch = folder / f".{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for path in sorted(old, key=lambda path: path.name != INDEX):
            path.unlink()
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == INDEX):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(scratch)
