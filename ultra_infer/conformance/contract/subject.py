"""The backend under test, and what the cases share."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx.parser
from numpy.typing import ArrayLike

from ultra_infer.base.errors import UltraInferError
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.selection import candidates


class ContractError(AssertionError):
    """The backend broke the contract. The message names the fault."""


class Subject:
    """Closes whatever a case loads."""

    def __init__(self, option: RuntimeOption, folder: Path, stack: ExitStack) -> None:
        self.option, self.folder, self._stack = option, folder, stack
        self.candidate = candidates(option)[0]
        self._numbers = itertools.count()

    def load(self, source: str | onnx.ModelProto | Path, **changes: Any) -> Runtime:
        """`source` is a file, a model, or a graph in ONNX's text format."""
        path = source if isinstance(source, Path) else self.save(source)
        return self._stack.enter_context(Runtime(dataclasses.replace(self.option, model=path, **changes)))

    def save(self, source: str | onnx.ModelProto, name: str = "") -> Path:
        path = self.folder / (name or f"model-{next(self._numbers)}.onnx")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((model(source) if isinstance(source, str) else source).SerializeToString())
        return path


Check: TypeAlias = Callable[[Subject], None]


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    check: Check
    required: bool
    """No backend may declare it unsupported."""
    alone: bool
    """It needs a process in which nothing has run, and leaves one that nothing else should use."""


CASES: dict[str, Case] = {}


def case(*, name: str = "", required: bool = False, alone: bool = False) -> Callable[[Check], Check]:
    """Adds a function to the suite, in the group of its module's name."""

    def add(check: Check) -> Check:
        group = getattr(check, "func", check).__module__.rpartition(".")[2]
        full = f"{group}.{name or check.__name__}"
        CASES[full] = Case(full, group, check, required, alone)
        return check

    return add


def model(text: str, opset: int = 17, **weights: Array) -> onnx.ModelProto:
    graph = onnx.parser.parse_graph(text)
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=onnx.helper.find_min_ir_version_for(opsets))


def floats(*shape: int, seed: int = 0) -> Array:
    """Multiples of a quarter, whose small sums and products are exact in every precision."""
    return np.asarray(np.random.default_rng(seed).integers(-8, 9, shape) / 4, np.float32)


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ContractError(fault)


def require_equal(got: object, expected: ArrayLike, fault: str, tolerance: float = 0.0) -> None:
    wanted = np.asarray(expected)
    if not isinstance(got, np.ndarray):
        raise ContractError(f"{fault}: expected an array, got {type(got).__name__}")
    require(got.dtype == wanted.dtype, f"{fault}: expected the dtype {wanted.dtype}, got {got.dtype}")
    require(got.shape == wanted.shape, f"{fault}: expected the shape {list(wanted.shape)}, got {list(got.shape)}")
    if dtype_kind(wanted.dtype) == "float":
        close = np.isclose(got.astype(np.float64), wanted.astype(np.float64), 0, tolerance, equal_nan=True)
    else:
        close = got == wanted
    if (misses := np.flatnonzero(~close)).size:
        raise ContractError(
            f"{fault}: {misses.size} of {got.size} values differ, "
            f"first with {got.flat[misses[0]]} for {wanted.flat[misses[0]]}"
        )


@contextmanager
def refusing(
    kinds: type[Exception] | tuple[type[Exception], ...], what: str, says: Sequence[str] = ()
) -> Iterator[None]:
    """The block must raise one of `kinds`, with each of `says` in its message."""
    try:
        yield
    except UltraInferError as error:
        require(isinstance(error, kinds), f"{what} raised the wrong error, {type(error).__name__}: {error}")
        for part in says:
            require(part in str(error), f"the error for {what} does not mention {part!r}: {error}")
    else:
        raise ContractError(f"{what} was accepted")


DOUBLE = "double (float[n, 4] x) => (float[n, 4] y) { y = Add(x, x) }"
STATIC = "double (float[2, 4] x) => (float[2, 4] y) { y = Add(x, x) }"


def scaling(factor: float, size: int = 512) -> onnx.ModelProto:
    """Multiplies by `factor`, with `size` squared weights."""
    text = f"scaling (float[1, {size}] x) => (float[1, {size}] y) {{ y = MatMul(x, w) }}"
    return model(text, w=np.eye(size, dtype=np.float32) * np.float32(factor))


def require_scales(runtime: Runtime, factor: float, fault: str) -> None:
    x = floats(*runtime.inputs[0].shape or ())
    require_equal(runtime.infer({"x": x})[0], x * np.float32(factor), fault)
