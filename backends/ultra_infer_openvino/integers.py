"""OpenVINO computes all wide integers as int32, and several operators on them through float32.

That is harmless for shapes and indices, which is what most integers in a model are. These tests find the rest.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import Node, inline_functions, nodes_of

NARROWED = ("int64", "uint64", "uint32")
_INT32 = np.iinfo(np.int32)
_EXACT_IN_FLOAT32 = 2**24

_BOUNDS = {"Slice": (1, 2, 4), "NonMaxSuppression": (2,), "Loop": (0,)}
"""Positions at which any value past the size of a tensor means the same."""
_SIZES = _BOUNDS | {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK", "OneHot", "Squeeze", "Unsqueeze"), (1,)),
    "Resize": (3,),
    "ConstantOfShape": (0,),
}
_MOVES = {"Identity", "Unsqueeze", "Squeeze", "Reshape", "Concat", "Gather", "Slice", "Where", "Cast", "Expand", "Min"}
_ADDS = {"Add", "Sub", "Sum"}
_ACCUMULATES = {"CumSum", "ReduceL1", "ReduceMean", "ReduceSum"}
MULTIPLIES = ("Mul", "Pow", "MatMul", "Gemm", "Einsum", "ReduceProd", "ReduceSumSquare", "ReduceL2")
THROUGH_FLOATS = {*_ACCUMULATES, *MULTIPLIES, "Div", "Mod", "ReduceMax", "ReduceMin", "Relu", "Clip", "Range"} - {"Mul"}

Use = tuple[Node, int]


def is_data(node: Node) -> bool:
    """False for arithmetic on shapes, and for that whose result is only ever a size or a bound."""
    return not (_comes_from_shapes(node) or (not node.is_result() and _only_reach(node.consumers(), _SIZES, _any)))


def holds_more_than(limit: int, dtypes: Iterable[str]) -> Callable[[Node], bool]:
    """Tests for a stored operand of that size, unless it is only ever a bound."""
    kinds = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in dtypes}

    def test(node: Node) -> bool:
        for index in range(len(node.proto.input)):
            values = node.constant(index) if node.stored_type(index) in kinds else None
            if values is not None and _magnitude(values) > limit and not _only_reach([(node, index)], _BOUNDS, _moves):
                return True
        if node.op_type == "ConstantOfShape" or (node.op_type == "Constant" and node.is_result()):
            value = node.attribute("value")
            if value is not None and value.data_type in kinds and not value.external_data:
                return _magnitude(onnx.numpy_helper.to_array(value)) > limit
        return False

    return test


def _magnitude(array: NDArray[Any]) -> int:
    """Such that the most negative int32 counts as fitting."""
    return max(-1 - int(array.min()), int(array.max())) if array.size else 0


def _any(node: Node) -> bool:
    return "float" not in (node.output_dtype() or "float")


def _moves(node: Node) -> bool:
    return node.op_type in _MOVES and (node.op_type != "Cast" or node.output_dtype() in NARROWED)


def _only_reach(uses: Iterable[Use], ends: Mapping[str, tuple[int, ...]], through: Callable[[Node], bool]) -> bool:
    pending, seen = list(uses), set()
    for node, position in pending:
        if position in ends.get(node.op_type, ()) or node in seen:
            continue
        seen.add(node)
        for index in range(len(node.proto.output)):
            if not through(node) or node.is_result(index):
                return False
            pending += node.consumers(index)
    return True


def _comes_from_shapes(node: Node) -> bool:
    pending, seen, found = [node], {node}, False
    for current in pending:
        if current.op_type in ("Shape", "Size"):
            found = True
            continue
        for index, name in enumerate(current.proto.input):
            maker = current.producer(index)
            if maker is None and name and current.stored_type(index) is None:
                return False
            if maker is not None and maker not in seen:
                seen.add(maker)
                pending.append(maker)
    return found


@dataclass(frozen=True)
class Guard:
    """Checks one integer input at each call, by what the graph does with it."""

    name: str
    narrowed: bool
    is_bound: bool = False
    additions: int = 0
    through_floats: bool = False
    accumulated: bool = False

    def __call__(self, array: NDArray[Any]) -> NDArray[Any]:
        size = _magnitude(array)
        if size > _INT32.max:
            if self.is_bound:
                return np.asarray(array.clip(_INT32.min if array.dtype.kind == "i" else 0, _INT32.max))
            worst = max(int(array.min()), int(array.max()), key=abs)
            raise ui.InputError(
                f"the input {self.name!r} holds {worst}, and OpenVINO computes integers in 32 bits. "
                "Use another backend for such values."
            )
        if self.accumulated and size * array.size >= _EXACT_IN_FLOAT32:
            size = int(np.abs(array.astype(np.int64)).sum())
        if self.through_floats and size * (self.additions + 1) >= _EXACT_IN_FLOAT32:
            self._warn("it divides and reduces integers as float32, which is exact only up to 2**24")
        elif self.narrowed and size * (self.additions + 1) > _INT32.max:
            self._warn("it adds integers in 32 bits, and the sum may not fit")
        return array

    def _warn(self, reason: str) -> None:
        message = f"openvino may differ from ONNX on the large values of {self.name!r}: {reason}"
        warnings.warn(message, ui.AccuracyWarning, stacklevel=2)


def guards(inputs: Iterable[ui.TensorInfo], graph: ui.Graph | None) -> list[Guard]:
    """Without the graph, as for an IR file, only the 32-bit limit is checked."""
    wide = [info for info in inputs if info.dtype.name in (*NARROWED, "int32")]
    nodes = list(nodes_of(inline_functions(graph))) if graph and wide else []
    results = {info.name for info in graph.outputs} if graph and wide else set()
    found = []
    for info in wide:
        uses = [(node, index) for node in nodes for index, name in enumerate(node.proto.input) if name == info.name]
        reached = [node.op_type for node in _carrying(uses)]
        guard = Guard(
            info.name,
            narrowed=info.dtype.name in NARROWED,
            is_bound=graph is not None and info.name not in results and _only_reach(uses, _BOUNDS, _moves),
            additions=sum(operator in _ADDS for operator in reached),
            through_floats=not THROUGH_FLOATS.isdisjoint(reached),
            accumulated=not _ACCUMULATES.isdisjoint(reached),
        )
        if guard.narrowed or guard.through_floats:
            found.append(guard)
    return found


def _carrying(uses: Iterable[Use]) -> Iterator[Node]:
    """The nodes that the values reach while they are still integers."""
    pending, seen = list(uses), set()
    for node, position in pending:
        passes = position not in _SIZES.get(node.op_type, ()) and node.op_type not in ("Shape", "Size")
        if passes and node not in seen and "int" in (node.output_dtype() or ""):
            seen.add(node)
            yield node
            pending += [use for index in range(len(node.proto.output)) for use in node.consumers(index)]
