"""`SharedBackend`, which runs the pieces of one graph in turn, and looks to the runtime like any other backend."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ultra_infer.base.errors import InferenceError
from ultra_infer.contract.backend import Backend
from ultra_infer.contract.buffer import Buffer
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array, TensorInfo
from ultra_infer.runtime.single_backend import LoadedBackend


class SharedBackend(Backend):
    """Owns the loaded pieces of a graph. Tensors pass between them through host memory.

    Buffers are those of `main_piece`, so that a caller's device arrays work as they do without sharing.
    """

    thread_safe = True  # Each piece's handle has a lock if its backend needs one.

    def __init__(self, graph: Graph, pieces: Sequence[LoadedBackend], main_piece: LoadedBackend) -> None:
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._pieces = pieces
        self._main_piece = main_piece

        output_names = {info.name for info in self._outputs}
        self._computed = {info.name for piece in pieces for info in piece.outputs}
        self._weights_that_are_outputs = {
            tensor.name: graph.array(tensor) for tensor in graph.model.graph.initializer if tensor.name in output_names
        }
        # After each piece, only what a later piece reads or the model outputs is kept.
        self._kept_after = [
            output_names.union(info.name for later in pieces[index + 1 :] for info in later.inputs)
            for index in range(len(pieces))
        ]

    def init(self, option: RuntimeOption) -> None:
        """Do nothing, since the pieces come loaded."""

    def infer(self, inputs: Mapping[str, Array]) -> list[Array]:
        """Run each piece on the model's inputs and the earlier pieces' outputs."""
        values = {**self._weights_that_are_outputs, **inputs}
        for piece, kept in zip(self._pieces, self._kept_after, strict=True):
            feed = {info.name: _as_input(values[info.name], info) for info in piece.inputs}
            values.update(piece.run(feed))
            values = {name: array for name, array in values.items() if name in kept}

        outputs = []
        unshared = set(self._computed)
        for info in self._outputs:
            # The caller owns each output, so an input, a weight or a repeated output is copied.
            outputs.append(values[info.name] if info.name in unshared else values[info.name].copy())
            unshared.discard(info.name)
        return outputs

    def get_input_infos(self) -> list[TensorInfo]:
        """Return the whole model's inputs."""
        return self._inputs

    def get_output_infos(self) -> list[TensorInfo]:
        """Return the whole model's outputs."""
        return self._outputs

    def allocate(self, info: TensorInfo) -> Buffer:
        """Return memory where the main backend computes."""
        with self._main_piece.handle as backend:
            return backend.allocate(info)

    def borrow(self, array: Any) -> Buffer:
        """Wrap another library's device array as a buffer of the main backend."""
        with self._main_piece.handle as backend:
            return backend.borrow(array)

    def close(self) -> None:
        """Close every piece, even if one of them fails to."""
        with ExitStack() as closing:
            for piece in self._pieces:
                closing.callback(piece.handle.close)


def _as_input(array: Array, info: TensorInfo) -> Array:
    """Return one piece's output as the next piece may take it, which is only if it is what that piece was built for."""
    if array.dtype != info.dtype or not info.accepts(array.shape):
        raise InferenceError(
            f"the tensor {info} passes between two backends, and came out as {array.dtype}{list(array.shape)}. "
            "The model may declare it wrongly."
        )
    array = np.asarray(array, order="C")
    # NumPy has two equal names for some types (long and long long), and engines know only one.
    return array if array.dtype.hasobject else array.view(info.dtype)
