"""A trace, and what it records about each tensor. The fields of these classes are the format of its index.json."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pydantic

from ultra_infer.base.errors import InputError, suggest
from ultra_infer.ir.arrays import storable
from ultra_infer.ir.tensor import Array, dtype_kind

INDEX = "index.json"
"""The file in a trace's folder that holds the `Trace`."""
INPUTS = "inputs.npz"
"""The file in a trace's folder that holds the graph's inputs."""
VERSION = 1
"""The version of the folder's format."""

_ERROR_CHARACTERS_SHOWN = 200


@dataclass(frozen=True)
class Statistics:
    """A summary of a tensor's values.

    `min`, `max`, `mean` and `sum` are taken over the finite values, and are None if there are none. `nan` and `inf`
    count the others.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    sum: float | None = None
    nan: int = 0
    inf: int = 0

    @classmethod
    def of(cls, array: Array) -> Self:
        """Summarise an array. Text and complex numbers get an empty summary."""
        if dtype_kind(array.dtype) in ("string", "complex"):
            return cls()
        array = storable(array)
        is_finite = np.isfinite(array)
        finite = array if is_finite.all() else array[is_finite]  # Indexing would copy the whole array.
        nan_count = int(np.isnan(array).sum())
        inf_count = array.size - finite.size - nan_count
        if not finite.size:
            return cls(nan=nan_count, inf=inf_count)
        total = float(finite.sum(dtype=np.float64))
        return cls(
            min=float(finite.min()),
            max=float(finite.max()),
            mean=total / finite.size,
            sum=total,
            nan=nan_count,
            inf=inf_count,
        )


@dataclass(frozen=True)
class TracedTensor:
    """Describes one tensor of a trace, and the node that computes it. The values are kept apart from this."""

    name: str
    node: str
    op_type: str
    inputs: dict[str, tuple[int, ...] | None]
    """The shape of each of the node's inputs, by name. A shape that is not known is None."""
    dtype: str
    shape: tuple[int, ...]
    statistics: Statistics | None = None
    """This is None in the `ask` callback, which is called before the tensor is computed."""
    file: str | None = None
    """The name of the tensor's file in the trace's folder, if it was saved."""

    def format(self, values: Array) -> str:
        """Return the tensor as text: its node, the first and last three values along each axis, and the sum."""
        inputs = ", ".join(_format_input(name, shape) for name, shape in self.inputs.items())
        printable = storable(values)
        lines = [
            f"{self.name} = {self.op_type}({inputs}) -> {self.dtype}{list(self.shape)}",
            np.array2string(printable, max_line_width=120, precision=4, suppress_small=True, threshold=0, edgeitems=3),
        ]
        if dtype_kind(values.dtype) != "string":
            sum_type = complex if values.dtype.kind == "c" else float
            with np.errstate(all="ignore"):
                lines.append(f"sum = {printable.sum(dtype=sum_type):.6f}")
        return "\n".join(lines)


def _format_input(name: str, shape: tuple[int, ...] | None) -> str:
    if shape is None:
        return name
    return f"{name}{list(shape)}"


@dataclass(frozen=True)
class Trace:
    """The tensors that were captured in one run of a model, and what that run was made on."""

    model: str
    """A digest of the model's content."""
    backend: str
    backend_version: str
    device: str
    precision: str
    tensors: list[TracedTensor]
    """The captured tensors, in execution order."""
    stopped_at: TracedTensor | None = None
    """With `stop_on_nan`, this is the first tensor that holds a NaN or an infinity."""
    passes: int = 1
    """The number of runs that the tensors were split over, to stay within the memory budget."""
    version: int = VERSION
    folder: Path | None = field(default=None, compare=False)
    """The folder that holds the values, if they were saved. It is not part of index.json."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Trace":
        """Read a saved trace. The values of its tensors stay on disk until `array` is called."""
        path = Path(folder) / INDEX
        try:
            index = json.loads(path.read_bytes())
            if isinstance(index, dict) and index.get("version") != VERSION:
                raise ValueError(f"this release reads version {VERSION}, got {index.get('version')}")
            trace = pydantic.TypeAdapter(cls).validate_python(index)
        except (OSError, ValueError) as error:
            one_line = " ".join(str(error).split())
            problem = getattr(error, "strerror", None) or one_line[:_ERROR_CHARACTERS_SHOWN]
            raise InputError(f"{folder} is not a trace: cannot read {path}: {problem}") from error
        return replace(trace, folder=Path(folder))

    def to_dict(self) -> dict[str, object]:
        """Return the contents of index.json, which is also what `ultra-infer trace --json` prints."""
        return dict(pydantic.TypeAdapter(Trace).dump_python(self, exclude={"folder"}, mode="json"))

    def array(self, name: str) -> Array:
        """Return the values of a saved tensor, as a read-only array that is memory-mapped from its file."""
        files = {tensor.name: tensor.file for tensor in self.tensors if tensor.file}
        if self.folder is None or name not in files:
            raise InputError(f"the trace has saved no tensor {name!r}. {suggest(name, files)}")
        # Only the last part of the name is used, so that an index cannot point outside its folder.
        path = self.folder / Path(files[name]).name
        try:
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        except (OSError, ValueError, EOFError) as error:
            problem = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {path}: {problem}") from error
