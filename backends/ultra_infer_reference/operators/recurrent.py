"""RNN, GRU and LSTM. One loop runs all three over time, and each has a cell that takes one step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ultra_infer_reference.operators import activations
from ultra_infer_reference.operators.arrays import Array, as_double
from ultra_infer_reference.operators.registry import operator

Activation: TypeAlias = Callable[[Array], Array]

_ACTIVATIONS: dict[str, tuple[Callable[..., Any], dict[str, float]]] = {
    "relu": (activations.relu, {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (activations.sigmoid, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "leakyrelu": (activations.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x >= alpha, x, 0), {"alpha": 1.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activations.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "elu": (activations.elu, {"alpha": 1.0}),
    "softsign": (activations.softsign, {}),
    "softplus": (activations.softplus, {}),
}
"""Each activation by its name in lower case, with the defaults of the parameters that it takes."""


@dataclass(frozen=True)
class _Direction:
    """What a cell needs to take a step in one direction."""

    index: int
    recurrence: Array
    """The weights for the hidden state, transposed: [hidden, gates * hidden]."""
    recurrence_bias: Array
    activations: Sequence[Activation]
    clip: float

    def gate(self, activation: int, x: Array) -> Array:
        """Return one of the activations of a gate's clipped input."""
        return self.activations[activation](np.clip(x, -self.clip, self.clip))


Cell: TypeAlias = Callable[..., Sequence[Array]]
"""A function from a direction, the projected input of one step and the states, to the next states."""


@operator("RNN")
def rnn(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(direction: _Direction, projected: Array, hidden: Array) -> list[Array]:
        return [direction.gate(0, projected + hidden @ direction.recurrence + direction.recurrence_bias)]

    return _run(cell, ["Tanh"], x, weights, recurrence, bias, lengths, [initial_hidden], **attributes)


@operator("GRU")
def gru(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(direction: _Direction, projected: Array, hidden: Array) -> list[Array]:
        x_update, x_reset, x_candidate = np.split(projected, 3, axis=1)
        h_update, h_reset, h_candidate = np.split(hidden @ direction.recurrence + direction.recurrence_bias, 3, axis=1)
        update = direction.gate(0, x_update + h_update)
        reset = direction.gate(0, x_reset + h_reset)
        if linear_before_reset:
            h_candidate = reset * h_candidate
        else:
            last_gate = slice(2 * hidden.shape[1], None)
            h_candidate = (reset * hidden) @ direction.recurrence[:, last_gate] + direction.recurrence_bias[last_gate]
        candidate = direction.gate(1, x_candidate + h_candidate)
        return [(1 - update) * candidate + update * hidden]

    return _run(cell, ["Sigmoid", "Tanh"], x, weights, recurrence, bias, lengths, [initial_hidden], **attributes)


@operator("LSTM")
def lstm(
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_hidden: Array | None = None,
    initial_memory: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def cell(direction: _Direction, projected: Array, hidden: Array, memory: Array) -> list[Array]:
        gates = projected + hidden @ direction.recurrence + direction.recurrence_bias
        to_input, to_output, to_forget, to_candidate = np.split(gates, 4, axis=1)
        peephole = np.zeros(3) if peepholes is None else as_double(peepholes[direction.index])
        input_peephole, output_peephole, forget_peephole = np.split(peephole, 3)

        input_gate = direction.gate(0, to_input + input_peephole * memory)
        forget_gate = 1 - input_gate if input_forget else direction.gate(0, to_forget + forget_peephole * memory)
        memory = forget_gate * memory + input_gate * direction.gate(1, to_candidate)
        output_gate = direction.gate(0, to_output + output_peephole * memory)
        return [output_gate * direction.activations[2](memory), memory]

    states = [initial_hidden, initial_memory]
    return _run(cell, ["Sigmoid", "Tanh", "Tanh"], x, weights, recurrence, bias, lengths, states, **attributes)


def _run(
    cell: Cell,
    default_activations: list[str],
    x: Array,
    weights: Array,
    recurrence: Array,
    bias: Array | None,
    lengths: Array | None,
    initial_states: Sequence[Array | None],
    *,
    direction: str,
    layout: int = 0,
    clip: float = np.inf,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    hidden_size: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """Return the hidden states of all steps, and then each final state."""
    if layout:
        x = x.swapaxes(0, 1)
        initial_states = [None if state is None else state.swapaxes(0, 1) for state in initial_states]
    steps, batch, _ = x.shape
    directions, gates_size, hidden_size = recurrence.shape
    lengths = np.full(batch, steps) if lengths is None else lengths
    if lengths.shape != (batch,) or np.any((lengths < 0) | (lengths > steps)):
        raise ValueError(f"sequence_lens must hold {batch} lengths from 0 to {steps}")
    biases = np.zeros((directions, 2 * gates_size)) if bias is None else as_double(bias)
    functions = _bind_activations(activations or default_activations * directions, activation_alpha, activation_beta)
    count = len(default_activations)

    sequence = np.zeros((steps, directions, batch, hidden_size))
    states = [np.zeros(sequence.shape[1:]) if state is None else state.astype(np.float64) for state in initial_states]
    for index in range(directions):
        input_bias, recurrence_bias = np.split(biases[index], 2)
        own_functions = functions[index * count : (index + 1) * count]
        parameters = _Direction(index, as_double(recurrence[index]).T, recurrence_bias, own_functions, clip)
        projected = as_double(x) @ as_double(weights[index]).T + input_bias
        is_backward = direction == "reverse" or index == 1
        for step in reversed(range(steps)) if is_backward else range(steps):
            # Past its length a sequence keeps its state, so backwards it starts at its own last element.
            is_active = step < lengths
            updated = cell(parameters, projected[step], *(state[index] for state in states))
            for state, new_state in zip(states, updated, strict=True):
                state[index, is_active] = new_state[is_active]
            sequence[step, index, is_active] = updated[0][is_active]
    for state in states:
        state[:, lengths == 0] = 0  # A sequence without elements has no last output.

    if layout:
        sequence = sequence.transpose(2, 0, 1, 3)
        states = [state.swapaxes(0, 1) for state in states]
    return tuple(result.astype(x.dtype) for result in (sequence, *states))


def _bind_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Return the named functions. Each consumes the next alpha and beta only if it has such a parameter."""
    remaining = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"{name!r} is not an activation of ONNX's recurrent operators")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = {parameter: next(remaining[parameter], default) for parameter, default in defaults.items()}
        functions.append(functools.partial(function, **parameters))
    return functions
