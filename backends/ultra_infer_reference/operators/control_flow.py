"""The operators that run subgraphs."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ultra_infer_reference.operators.arrays import Array, positive_axis
from ultra_infer_reference.operators.registry import operator


class Body(Protocol):
    """A subgraph, which already sees the values of the graphs around it."""

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the subgraph, and return its outputs."""

    def empty_outputs(self, first: int) -> list[Array]:
        """Return the outputs from this one on, each stacked no times, by their declared types and shapes."""


@operator("If")
def if_(condition: Array, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    return tuple(then_branch() if condition.item() else else_branch())


@operator("Loop")
def loop(trip_count: Array | None = None, condition: Array | None = None, *states: Any, body: Body) -> tuple[Any, ...]:
    """The body's condition ends the loop even if the node has none. Exporters and engines agree on that."""
    keep_going = np.array(True) if condition is None else condition
    history: list[list[Array]] = []
    while keep_going.item() and (trip_count is None or len(history) < trip_count.item()):
        keep_going, *outputs = body(np.array(len(history), np.int64), keep_going, *states)
        states = tuple(outputs[: len(states)])
        history.append(outputs[len(states) :])
    return (*states, *_stacked(history, body, 1 + len(states)))


@operator("Scan", since=9)
def scan(
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    states, scanned = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for index, axis in enumerate(scan_input_axes):
        scanned[index] = np.moveaxis(scanned[index], axis, 0)
    scanned = _reversed_where(scanned, scan_input_directions)
    if len({len(tensor) for tensor in scanned}) > 1:
        raise ValueError("the scanned inputs differ in length")

    history = []
    for step in range(len(scanned[0])):
        outputs = body(*states, *(tensor[step, ...] for tensor in scanned))
        states = tuple(outputs[: len(states)])
        history.append(outputs[len(states) :])

    stacks = _reversed_where(_stacked(history, body, len(states)), scan_output_directions)
    for index, axis in enumerate(scan_output_axes):
        stacks[index] = np.moveaxis(stacks[index], 0, positive_axis(axis, stacks[index].ndim))
    return (*states, *stacks)


@operator("Scan", since=8)
def scan_by_batch(
    lengths: Array | None, *inputs: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Array, ...]:
    """In operator set 8, every tensor has a batch axis first. Outputs are padded to the full length with zeros."""
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    batch, steps = scanned[0].shape[:2]
    rows = []
    for row in range(batch):
        length = steps if lengths is None else int(lengths[row])
        row_inputs = [state[row, ...] for state in states] + [tensor[row, :length] for tensor in scanned]
        outputs = scan(*row_inputs, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
        stacks = [
            np.pad(stack, [(0, steps - length)] + [(0, 0)] * (stack.ndim - 1)) for stack in outputs[len(states) :]
        ]
        rows.append([*outputs[: len(states)], *stacks])
    return tuple(np.stack(column) for column in zip(*rows, strict=True))


@operator("SequenceMap")
def sequence_map(first: list[Array], *others: Any, body: Body, output_count: int) -> tuple[list[Array], ...]:
    """A tensor among the other inputs is given whole to every call."""
    sequences = [other if isinstance(other, list) else [other] * len(first) for other in others]
    results = [body(*items) for items in zip(first, *sequences, strict=True)]
    return tuple([outputs[index] for outputs in results] for index in range(output_count))


def _stacked(history: Sequence[Sequence[Array]], body: Body, first_output: int) -> list[Array]:
    """Return each scan output's values from all steps, stacked along a new first axis."""
    if not history:
        return body.empty_outputs(first_output)
    return [np.stack(values) for values in zip(*history, strict=True)]


def _reversed_where(tensors: list[Array], directions: Sequence[int]) -> list[Array]:
    if not directions:
        return tensors
    return [tensor[::-1] if is_reversed else tensor for tensor, is_reversed in zip(tensors, directions, strict=True)]
