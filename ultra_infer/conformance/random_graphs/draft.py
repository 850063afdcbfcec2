"""`Draft`, the random graph that recipes add nodes to.

A graph is loaded once and called twice, perhaps at two shapes. So each dimension is a `Size`, which has one number for
each call. ONNX's shape inference works out a new node's shapes, and no engine has a part in making a graph.
"""

import contextlib
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import onnx

from ultra_infer.conformance.random_graphs import values
from ultra_infer.conformance.random_graphs.case import GraphCase, declare, names_read
from ultra_infer.ir.tensor import Array

Item = TypeVar("Item")
Size = tuple[int, ...]
"""The length of an axis in each call."""
Dimensions = Sequence[Size | int]

CALLS = range(2)
OLDEST_OPSET = 11

FLOATS = ("float32", "float16", "float64")
SIGNED = ("int64", "int32", "int8", "int16")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
NUMBERS = (*FLOATS, *INTEGERS)
ANY_TYPE = (*NUMBERS, "bool")

_DTYPE_WEIGHTS = {
    "float32": 120,
    "float16": 10,
    "float64": 5,
    "int64": 14,
    "int32": 12,
    "bool": 6,
    "uint8": 4,
    "int8": 4,
}
"""How often each type is drawn. The others have the weight 1."""
_RANK_WEIGHTS = (1, 4, 8, 8, 8, 1)
_USUAL_LENGTHS = (1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6)
_LONG_LENGTHS = (7, 8, 9, 16, 17, 20, 33)
"""These reach an engine's vector loops, and the remainders after them."""
_MAX_ELEMENTS = 6000


class MisfitError(Exception):
    """A recipe does not fit the graph so far, or its operator set."""


def require(condition: object) -> None:
    """Give up the present recipe unless the condition holds."""
    if not condition:
        raise MisfitError


def as_size(length: Size | int) -> Size:
    """Return a length that is the same in each call as a `Size`."""
    return length if isinstance(length, tuple) else (length,) * len(CALLS)


def is_fixed(size: Size) -> bool:
    """Return whether the length is the same in each call."""
    return len(set(size)) == 1


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of a draft."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    """A length that depends on the values is -1."""
    arrays: tuple[Array, ...] = ()
    """For an input or a constant, its value in each call."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def shortest(self) -> int:
        """The length of the shortest axis in any call."""
        return min((min(size) for size in self.shape), default=1)

    def shape_in(self, call: int) -> tuple[int, ...]:
        """Return the shape in one call."""
        return tuple(size[call] for size in self.shape)

    def length(self, axis: int) -> int:
        """Return the length of an axis. The recipe is given up if that changes between calls, or is zero."""
        require(is_fixed(self.shape[axis]) and self.shape[axis][0] > 0)
        return self.shape[axis][0]


class Draft:
    """A graph in the making, and the source of every random choice about it."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.numpy_random = np.random.RandomState(self.random.getrandbits(32))
        self.opset = self.between(OLDEST_OPSET, self.pick(21, 23, onnx.defs.onnx_opset_version()))
        self.nodes: list[onnx.NodeProto] = []
        self._style = self.weighted(values.STYLES)
        self._is_dynamic = self.chance(0.5)
        self._may_be_empty = self.chance(0.1)
        self._inputs: list[Operand] = []
        self._constants: list[Operand] = []
        self._computed: list[Operand] = []
        self._name_count = 0

    # Random choices

    def chance(self, probability: float) -> bool:
        """Return True with this probability."""
        return self.random.random() < probability

    def pick(self, *options: Item) -> Item:
        """Return one of the options."""
        return self.random.choice(options)

    def weighted(self, weights: dict[Item, int]) -> Item:
        """Return one of the keys, each as often as its weight says."""
        return self.random.choices(list(weights), list(weights.values()))[0]

    def maybe(self, value: Item, probability: float = 0.5) -> Item | None:
        """Return the value, or else None, which leaves an attribute or an optional input out."""
        return value if self.chance(probability) else None

    def between(self, lowest: int, highest: int) -> int:
        """Return an integer from `lowest` to `highest`, both included."""
        require(lowest <= highest)
        return self.random.randint(lowest, highest)

    def several(self, count: int, lowest: int, highest: int) -> list[int]:
        """Return `count` integers from `lowest` to `highest`."""
        return [self.between(lowest, highest) for _ in range(count)]

    def axis(self, rank: int) -> int:
        """Return an axis, counted from either end."""
        return self.between(-rank, rank - 1)

    def axes(self, rank: int) -> list[int]:
        """Return one or more different axes in any order, each counted from either end."""
        chosen = self.random.sample(range(rank), min(self.between(1, rank), self.between(1, rank)))
        return [axis - rank if self.chance(0.4) else axis for axis in chosen]

    def dtype(self, dtypes: Collection[str]) -> str:
        """Return one of the types, and most often a common one."""
        return self.weighted({dtype: _DTYPE_WEIGHTS.get(dtype, 1) for dtype in dtypes})

    def size(self, may_be_empty: bool = False) -> Size:
        """Return the length of a new axis."""
        lengths: Sequence[int] = _LONG_LENGTHS if self.chance(0.08) else _USUAL_LENGTHS
        if may_be_empty and self._may_be_empty and self.chance(0.5):
            lengths = (0, 0, 2)
        if self._is_dynamic and self.chance(0.35):
            return tuple(self.pick(*lengths) for _ in CALLS)
        return as_size(self.pick(*lengths))

    # Operands

    def operand(
        self, dtypes: Collection[str] = FLOATS, ranks: Collection[int] = range(6), *, may_be_empty: bool = False
    ) -> Operand:
        """Return a tensor for a new node to work on: most often the latest that fits, and at first a new input."""
        fitting = [
            tensor
            for tensor in self._computed
            if tensor.dtype in dtypes and tensor.rank in ranks and tensor.shortest >= (0 if may_be_empty else 1)
        ]
        if fitting:
            return fitting[-1] if self.chance(0.8) else self.pick(*fitting)
        require(not self._computed or self.chance(0.05))
        rank = self.weighted({rank: _RANK_WEIGHTS[rank] for rank in ranks})
        shape = [self.size(may_be_empty) for _ in range(rank)]
        if rank >= 2 and self.chance(0.3):
            shape = [shape[-1] if self.chance(0.7) else size for size in shape]  # Equal lengths hide a wrong axis.
        return self.tensor(self.dtype(dtypes), shape, constant=0.02)

    def tensor(self, dtype: str, shape: Dimensions, domain: str = "any", constant: float = 0.5) -> Operand:
        """Return a new tensor of random values. It is a constant with the probability `constant`, or else an input."""
        style = self._style if self.chance(0.8) else "normal"
        return self.filled(
            shape, lambda lengths, _: values.draw(self.numpy_random, dtype, lengths, style, domain), constant
        )

    def weight(self, dtype: str, shape: Dimensions, domain: str = "any") -> Operand:
        """Return a new tensor of moderate values, which is nearly always a constant."""
        style = "ties" if self._style == "ties" else "normal"
        return self.filled(
            shape, lambda lengths, _: values.draw(self.numpy_random, dtype, lengths, style, domain), 0.88
        )

    def literal(self, value: Any, dtype: str = "int64", constant: float = 0.9) -> Operand:
        """Return a new tensor with this value, such as a list of axes."""
        array = np.array(value, dtype)
        return self.filled(array.shape, lambda *_: array, constant)

    def indices(self, shape: Dimensions, length: Size, dtype: str = "int64") -> Operand:
        """Return new indices into an axis of this length, which may count from its end."""
        require(min(length) > 0)
        lowest = self.pick(0, -min(length))
        return self.filled(
            shape, lambda lengths, _: self.numpy_random.randint(lowest, min(length), lengths).astype(dtype)
        )

    def filled(
        self, shape: Dimensions, fill: Callable[[tuple[int, ...], int], Array], constant: float = 0.6
    ) -> Operand:
        """Return a new tensor whose values `fill` gives for a shape and a call. Only a fixed shape can be constant."""
        sizes = tuple(as_size(size) for size in shape)
        _require_small(sizes)
        is_constant = all(is_fixed(size) for size in sizes) and self.chance(constant)
        arrays = [np.asarray(fill(tuple(size[call] for size in sizes), call)) for call in CALLS]
        if is_constant:
            arrays = [arrays[0] for _ in CALLS]
        tensor = Operand(self._new_name("c" if is_constant else "x"), arrays[0].dtype.name, sizes, tuple(arrays))
        (self._constants if is_constant else self._inputs).append(tensor)
        return tensor

    def broadcastable(self, shape: Sequence[Size], may_grow: bool = True) -> list[Size]:
        """Return a shape that broadcasts with this one. With `may_grow`, the result of that may be larger."""
        one = as_size(1)
        form = self.pick("same", "scalar", "one_axis", "one_axis", "some_axes")
        if form == "same":
            other = list(shape)
        elif form == "scalar" or not shape:
            other = [one] * self.pick(0, 0, min(1, len(shape)), len(shape))
        else:
            kept = [self.between(0, len(shape) - 1)] if form == "one_axis" else self.axes(len(shape))
            other = [size if axis in kept or axis - len(shape) in kept else one for axis, size in enumerate(shape)]
            while other and other[0] == one and self.chance(0.7):
                other.pop(0)
        if may_grow and self.chance(0.15):
            padded = [one] * (len(shape) - len(other)) + other
            other = [self.size() if own == one else size for own, size in zip(shape, padded, strict=True)]
            if len(other) < 5 and self.chance(0.5):
                other.insert(0, self.pick(one, self.size()))
        return other

    def partner(self, first: Operand) -> Operand:
        """Return a second operand that broadcasts with the first: a new tensor, or one that the graph has."""
        known = [*self._computed, *self._inputs]
        alike = [tensor for tensor in known if (tensor.dtype, tensor.shape) == (first.dtype, first.shape)]
        if alike and self.chance(0.25):
            return self.pick(*alike)
        return self.tensor(first.dtype, self.broadcastable(first.shape))

    # Nodes

    def op(self, op_type: str, *inputs: Operand | None, shape: Dimensions | None = None, **attributes: Any) -> Operand:
        """Add a node with one output, and return that."""
        return self.multi_op(op_type, 1, *inputs, shape=shape, **attributes)[0]

    def multi_op(
        self, op_type: str, count: int, *inputs: Operand | None, shape: Dimensions | None = None, **attributes: Any
    ) -> list[Operand]:
        """Add a node with `count` outputs, and return them. `shape` is theirs, where ONNX cannot infer it.

        An attribute is left out if it is None, or if the operator set does not have it yet. One that has become an
        input, as `axes` has, is given as that input.
        """
        require(onnx.defs.has(op_type, self.opset))
        schema = onnx.defs.get_schema(op_type, self.opset)
        require(not schema.deprecated)
        attributes = {name: value for name, value in attributes.items() if value is not None}
        operands = list(inputs)
        for position, formal in enumerate(schema.inputs):
            if formal.name in attributes:
                operands += [None] * (position - len(operands))
                operands.append(self.literal(attributes[formal.name], constant=0.97))
        while operands and operands[-1] is None:
            operands.pop()

        node = onnx.helper.make_node(
            op_type,
            [operand.name if operand else "" for operand in operands],
            [self._new_name("t") for _ in range(count)],
            **{name: value for name, value in attributes.items() if name in schema.attributes},
        )
        outputs = self._infer_outputs(schema, node, [operand for operand in operands if operand], shape)
        self.add_nodes([node], outputs)
        return outputs

    def add_nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[Operand]) -> None:
        """Add nodes whose outputs the caller has worked out."""
        for output in outputs:
            _require_small(output.shape)
        self.nodes.extend(nodes)
        self._computed.extend(outputs)

    def new_operand(self, dtype: str, shape: Dimensions) -> Operand:
        """Return a tensor with a new name, for a node that the caller makes."""
        return Operand(self._new_name("t"), dtype, tuple(as_size(size) for size in shape))

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back all that the block has added, if it raises `MisfitError`."""
        collections: list[list[Any]] = [self.nodes, self._inputs, self._constants, self._computed]
        lengths = [len(collection) for collection in collections]
        try:
            yield
        except MisfitError:
            for collection, length in zip(collections, lengths, strict=True):
                del collection[length:]

    def _new_name(self, prefix: str) -> str:
        self._name_count += 1
        return f"{prefix}{self._name_count}"

    def _infer_outputs(
        self, schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Operand], shape: Dimensions | None
    ) -> list[Operand]:
        types_by_call = [infer_types(schema, node, inputs, call, self.opset) for call in CALLS]
        outputs = []
        for name in node.output:
            tensor_types = [types[name].tensor_type for types in types_by_call]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_types[0].elem_type).name
            if shape is not None:
                outputs.append(Operand(name, dtype, tuple(as_size(size) for size in shape)))
                continue
            require(all(tensor_type.HasField("shape") for tensor_type in tensor_types))
            lengths = [
                [dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor_type.shape.dim]
                for tensor_type in tensor_types
            ]
            require(len(lengths[0]) == len(lengths[1]))
            outputs.append(Operand(name, dtype, tuple(zip(*lengths, strict=True))))
        return outputs

    # The finished graph

    def finish(self) -> GraphCase:
        """Return the graph as a case. Its outputs are the tensors that no node reads, and now and then another."""
        read = {name for node in self.nodes for name in names_read(node)}
        inputs = [tensor for tensor in self._inputs if tensor.name in read]
        outputs = [tensor for tensor in self._computed if tensor.name not in read or self.chance(0.04)]
        constants = [
            onnx.numpy_helper.from_array(tensor.arrays[0], tensor.name)
            for tensor in self._constants
            if tensor.name in read
        ]
        nodes = self.nodes
        if self.chance(0.15):
            nodes = [onnx.helper.make_node("Constant", [], [value.name], value=value) for value in constants] + nodes
            constants = []

        graph = onnx.helper.make_graph(
            nodes,
            "random",
            [self._declare_input(tensor) for tensor in inputs],
            [declare(tensor.name, tensor.dtype, [None] * tensor.rank) for tensor in outputs],
            constants,
        )
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        ir_version = onnx.helper.find_min_ir_version_for(opsets)
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version)
        feeds = [{tensor.name: tensor.arrays[call] for tensor in inputs} for call in CALLS]
        return GraphCase(model.SerializeToString(), feeds)

    def _declare_input(self, tensor: Operand) -> onnx.ValueInfoProto:
        """Declare an input. In a dynamic graph, a length that does not change may be left open too."""
        is_list_of_settings = tensor.rank == 1 and np.array_equal(tensor.arrays[0], tensor.arrays[1])
        share_left_open = self.pick(0, 0.3, 1) if self._is_dynamic and not is_list_of_settings else 0
        dimensions: list[int | str | None] = []
        for size in tensor.shape:
            if is_fixed(size) and not self.chance(share_left_open):
                dimensions.append(size[0])
            else:
                dimensions.append(self.maybe("n" + "_".join(map(str, size)), 0.7))
        return declare(tensor.name, tensor.dtype, dimensions)


def infer_types(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Operand], call: int, opset: int
) -> dict[str, onnx.TypeProto]:
    """Return the types of the node's outputs in one call. The recipe is given up if the node is not valid."""
    declared = [declare(tensor.name, tensor.dtype, tensor.shape_in(call)) for tensor in inputs]
    known = {
        tensor.name: onnx.numpy_helper.from_array(tensor.arrays[call], tensor.name)
        for tensor in inputs
        if tensor.arrays and tensor.rank <= 1
    }
    opsets = [onnx.helper.make_opsetid("", opset)]
    try:
        if schema.has_type_and_shape_inference_function:
            input_types = {info.name: info.type for info in declared}
            types = onnx.shape_inference.infer_node_outputs(schema, node, input_types, known, opset_imports=opsets)
        else:  # The operator is a function, and only a whole model's inference looks inside it.
            graph = onnx.helper.make_graph([node], "node", list({info.name: info for info in declared}.values()), [])
            model = onnx.helper.make_model(graph, opset_imports=opsets)
            inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            types = {info.name: info.type for info in inferred.graph.value_info}
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise MisfitError from error
    require(all(name in types and types[name].tensor_type.elem_type for name in node.output))
    return types


def _require_small(shape: Sequence[Size]) -> None:
    require(len(shape) <= 6 and np.prod([max(*size, 1) for size in shape]) <= _MAX_ELEMENTS)
