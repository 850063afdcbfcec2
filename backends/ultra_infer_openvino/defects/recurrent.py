"""These rules cover RNN, GRU and LSTM. One repair serves them all: it writes the cell out, as the body of a Loop."""

from collections.abc import Callable, Sequence

import numpy as np

import ultra_infer as ui
from ultra_infer.graph import Node
from ultra_infer_openvino.defects.neighbours import depends_on_the_call
from ultra_infer_openvino.defects.writer import NewNodes, Writer

# The positions of their inputs.
_X, _WEIGHTS, _RECURRENCE, _BIAS, _LENGTHS, _INITIAL_HIDDEN, _INITIAL_CELL, _PEEPHOLES = range(8)

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}

_ACTIVATION_PARAMETERS: dict[str, dict[str, float]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}
"""The activations that a cell may have, with the default for each parameter that they take."""

_ACTIVATION_NAMES = {name.lower(): name for name in _ACTIVATION_PARAMETERS}


def _has_lengths_and_dynamic_shape(node: Node) -> bool:
    return bool(node.input(_LENGTHS)) and min(node.shape(_X) or [-1]) < 0 and not _lengths_are_the_step_count(node)


def _lengths_are_the_step_count(node: Node) -> bool:
    """Recognise an exporter that gives every sequence the full length, by broadcasting one size of a shape."""
    source = node.producer(_LENGTHS)
    is_broadcast = False
    while source is not None and source.op_type in ("Cast", "Expand", "Squeeze", "Tile", "Unsqueeze"):
        is_broadcast |= source.op_type in ("Expand", "Tile")
        source = source.producer(0)
    if not is_broadcast or source is None or source.op_type != "Gather":
        return False
    shape, axis = source.producer(0), source.constant(1)
    if shape is None or shape.op_type != "Shape" or shape.proto.attribute or axis is None:
        return False
    return shape.input(0) == node.input(_X) and axis.ravel().tolist() == [node.attribute("layout", 0)]


def _has_other_activations(node: Node) -> bool:
    """Return whether the engine lacks an activation, or the two directions have different ones."""
    names = [name.lower() for name in node.attribute("activations", ())]
    count = len(_DEFAULT_ACTIVATIONS[node.op_type])
    differ = node.attribute("direction") == "bidirectional" and names[:count] != names[count:]
    return differ or not set(names) <= {"relu", "sigmoid", "tanh"}


def _computes_on_state_of_a_loop(node: Node) -> bool:
    """Return whether a node reads a final state, where the engine has no kernel for the cell and writes a loop."""
    if node.attribute("direction") == "bidirectional" or not (node.consumers(1) or node.consumers(2)):
        return False
    names = [name.capitalize() for name in node.attribute("activations", _DEFAULT_ACTIVATIONS[node.op_type])]
    has_unusual_gates = node.op_type != "RNN" and names != _DEFAULT_ACTIVATIONS[node.op_type]
    has_given_weights = any(depends_on_the_call(node, position) for position in (_WEIGHTS, _RECURRENCE, _BIAS))
    return has_unusual_gates or has_given_weights or node.attribute("clip") is not None


def write_out_cells(node: Node) -> NewNodes:
    """Repair a recurrent node, with one Loop for each direction."""
    recurrence_shape = node.shape(_RECURRENCE) or (0,)
    hidden_size = node.attribute("hidden_size", recurrence_shape[-1])
    activations = _activations(node)
    if node.opset < 11 or hidden_size <= 0 or activations is None or node.dtype() is None:
        return None
    new = Writer(node)
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node.attribute("direction")]
    directions = [_Direction(new, index, hidden_size, activations) for index in range(len(backwards))]
    results = [direction.write(is_backward) for direction, is_backward in zip(directions, backwards, strict=True)]

    outputs = []
    for position in range(len(node.proto.output)):
        is_sequence = position == 0
        axis = 1 if is_sequence else 0  # This is the axis of the directions.
        output = new.op("Concat", *(new.unsqueeze(result[position], [axis]) for result in results), axis=axis)
        if node.attribute("layout", 0):
            output = new.op("Transpose", output, perm=[2, 0, 1, 3] if is_sequence else [1, 0, 2])
        outputs.append(output)
    return new.giving(*outputs)


def _activations(node: Node) -> list[tuple[str, dict[str, float]]] | None:
    """Return the name and parameters of each activation, for one direction after the other, if all are known."""
    given = {name: iter(node.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")}
    activations = []
    for spelling in node.attribute("activations", 2 * _DEFAULT_ACTIVATIONS[node.op_type]):
        name = _ACTIVATION_NAMES.get(spelling.lower())
        if name is None:
            return None
        defaults = _ACTIVATION_PARAMETERS[name]
        activations.append((name, {key: next(given[key], default) for key, default in defaults.items()}))
    return activations


class _Direction:
    """Writes one direction of a recurrent node."""

    def __init__(
        self, new: Writer, index: int, hidden_size: int, activations: Sequence[tuple[str, dict[str, float]]]
    ) -> None:
        self._new = new
        self._node = new.node
        self._index = index
        self._hidden_size = hidden_size
        self._activations = activations[index * len(_DEFAULT_ACTIVATIONS[self._node.op_type]) :]
        self._is_batch_first = bool(self._node.attribute("layout", 0))

        gate_width = _GATE_COUNTS[self._node.op_type] * hidden_size
        bias = self._own_part(_BIAS) or new.op("Identity", new.number([0] * (2 * gate_width)))
        self._input_bias = new.op("Slice", bias, [0], [gate_width])
        self._hidden_bias = new.op("Slice", bias, [gate_width], [2 * gate_width])
        self._recurrence = new.op("Transpose", self._own_part(_RECURRENCE), perm=[1, 0])
        self._peepholes = self._own_part(_PEEPHOLES)

    def write(self, is_backward: bool) -> list[str]:
        """Write the Loop. Return the hidden state at every step, and then the final states."""
        new, node = self._new, self._node
        steps = node.proto.input[_X]
        if self._is_batch_first:
            steps = new.op("Transpose", steps, perm=[1, 0, 2])
        weights = new.op("Transpose", self._own_part(_WEIGHTS), perm=[1, 0])
        gate_inputs = new.op("Add", new.op("MatMul", steps, weights), self._input_bias)

        step_count = new.sizes(steps, 0)
        lengths = new.unsqueeze(new.cast(node.input(_LENGTHS), np.int64), [1]) if node.input(_LENGTHS) else step_count

        zeros = new.op("Expand", new.number(0), new.op("Concat", new.sizes(steps, [1]), [self._hidden_size], axis=0))
        positions = [_INITIAL_HIDDEN, _INITIAL_CELL] if node.op_type == "LSTM" else [_INITIAL_HIDDEN]
        states = [self._own_part(position, axis=int(self._is_batch_first)) or zeros for position in positions]

        order = new.op("Range", 0, step_count, 1)
        if is_backward:
            order = new.op("Sub", new.op("Sub", step_count, 1), order)

        def take_a_step(count: str, going_on: str, *states: str) -> list[str]:
            step = new.op("Gather", order, count)
            return [going_on, *self._step(new.op("Gather", gate_inputs, step), new.op("Less", step, lengths), states)]

        body = new.loop_body(take_a_step, [(new.dtype, 2)] * len(states))
        *final_states, sequence = new.op_n(len(states) + 1, "Loop", step_count, np.True_, *states, body=body)
        return [new.op("Gather", sequence, order) if is_backward else sequence, *final_states]

    def _step(self, gate_inputs: str, is_inside: str, states: Sequence[str]) -> list[str]:
        """Write the next states and the output. Past its sequence, a row keeps its states and gives zeros."""
        new = self._new
        cells: dict[str, Callable[..., list[str]]] = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}
        next_states = cells[self._node.op_type](gate_inputs, *states)
        kept = [new.op("Where", is_inside, after, before) for after, before in zip(next_states, states, strict=True)]
        return [*kept, new.op("Where", is_inside, next_states[0], new.number(0))]

    def _rnn(self, gate_inputs: str, hidden: str) -> list[str]:
        return [self._activate(0, self._new.op("Add", gate_inputs, self._project(hidden)))]

    def _gru(self, gate_inputs: str, hidden: str) -> list[str]:
        new = self._new
        projected = self._project(hidden)
        gates = new.op("Add", gate_inputs, projected)
        update, reset = (self._activate(0, self._gate(gates, index)) for index in (0, 1))
        if self._node.attribute("linear_before_reset", 0):
            recalled = new.op("Mul", reset, self._gate(projected, 2))
        else:
            recalled = self._gate(self._project(new.op("Mul", reset, hidden)), 2)
        candidate = self._activate(1, new.op("Add", self._gate(gate_inputs, 2), recalled))
        renewed = new.op("Mul", new.op("Sub", new.number(1), update), candidate)
        return [new.op("Add", renewed, new.op("Mul", update, hidden))]

    def _lstm(self, gate_inputs: str, hidden: str, cell: str) -> list[str]:
        new = self._new
        gates = new.op("Add", gate_inputs, self._project(hidden))

        def gate_seeing(index: int, seen_cell: str) -> str:
            total = self._gate(gates, index)
            if self._peepholes:
                total = new.op("Add", total, new.op("Mul", self._gate(self._peepholes, index), seen_cell))
            return self._activate(0, total)

        # ONNX's order of gates is input, output, forget, cell.
        input_gate = gate_seeing(0, cell)
        is_coupled = self._node.attribute("input_forget", 0)
        forget_gate = new.op("Sub", new.number(1), input_gate) if is_coupled else gate_seeing(2, cell)
        candidate = self._activate(1, self._gate(gates, 3))
        next_cell = new.op("Add", new.op("Mul", forget_gate, cell), new.op("Mul", input_gate, candidate))
        return [new.op("Mul", gate_seeing(1, next_cell), self._activate(2, next_cell, clipped=False)), next_cell]

    def _own_part(self, position: int, axis: int = 0) -> str | None:
        """Return this direction's part of an input, or None if the node leaves that input out."""
        name = self._node.input(position)
        return self._new.op("Gather", name, self._index, axis=axis) if name else None

    def _project(self, hidden: str) -> str:
        return self._new.op("Add", self._new.op("MatMul", hidden, self._recurrence), self._hidden_bias)

    def _gate(self, gates: str, index: int) -> str:
        return self._new.op("Slice", gates, [index * self._hidden_size], [(index + 1) * self._hidden_size], [-1])

    def _activate(self, index: int, values: str, clipped: bool = True) -> str:
        new = self._new
        limit = self._node.attribute("clip")
        if clipped and limit is not None:
            values = new.op("Clip", values, new.number(-limit), new.number(limit))
        name, parameters = self._activations[index]
        if name not in ("Affine", "ScaledTanh"):
            return new.op(name, values, **parameters)
        alpha, beta = new.number(parameters["alpha"]), new.number(parameters["beta"])
        if name == "Affine":
            return new.op("Add", new.op("Mul", values, alpha), beta)
        return new.op("Mul", new.op("Tanh", new.op("Mul", values, beta)), alpha)


RULES = (
    ui.Defect(
        "RNN GRU LSTM",
        "it ignores sequence_lens if the input's shape is dynamic",
        when=_has_lengths_and_dynamic_shape,
        repair=write_out_cells,
    ),
    ui.Defect(
        "RNN GRU LSTM",
        "it knows three activations, and gives both directions the same ones",
        when=_has_other_activations,
        repair=write_out_cells,
    ),
    ui.Defect(
        "LSTM",
        "it ignores peepholes and input_forget",
        when=lambda node: node.input(_PEEPHOLES) or node.attribute("input_forget", 0),
        repair=write_out_cells,
    ),
    ui.Defect(
        "RNN GRU LSTM",
        "it misshapes what is computed from the final state of a cell for which it has no kernel",
        when=_computes_on_state_of_a_loop,
        repair=write_out_cells,
    ),
)
