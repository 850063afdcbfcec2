"""`ReferenceBackend` implements the backend contract on an evaluator written in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import ultra_infer as ui
from ultra_infer.graph import convert_floats, is_external
from ultra_infer_reference import engine
from ultra_infer_reference.defects import DEFECTS
from ultra_infer_reference.settings import ReferenceSettings


class ReferenceBackend(ui.Backend):
    """Runs one model node by node, in NumPy."""

    defects = DEFECTS
    judge_rank = 20
    input_errors = (
        r"out of (range|bounds)|divided by zero|but the axis has|does not fit into",
        r"could not be broadcast|mismatch|must match exactly|cannot reshape",
    )

    @classmethod
    def probe(cls, option: ui.RuntimeOption) -> ui.Probe:
        """Return the evaluator's version, and what it supports."""
        return engine.probe()

    @classmethod
    def lower(cls, graph: ui.Graph, option: ui.RuntimeOption) -> ui.Graph:
        """Return the graph in the float precision that the option asks for, if it asks for one."""
        if option.precision in ("fp32", "fp16"):
            return convert_floats(graph, option.precision)
        return graph

    def init(self, option: ui.RuntimeOption) -> None:
        """Make an evaluator for the option's graph."""
        from ultra_infer_reference.evaluator import Evaluator  # Probing the backend need not import its operators.

        option.settings("reference", ReferenceSettings)  # This refuses any key.
        graph = option.graph()
        self._inputs = graph.inputs
        self._outputs = graph.outputs
        self._threads = option.threads
        # External weights are fed like inputs, so that they stay memory-mapped and no protobuf has to hold them.
        self._external_weights = {
            tensor.name: graph.array(tensor) for tensor in graph.model.graph.initializer if is_external(tensor)
        }
        self._evaluator: Evaluator | None = Evaluator.for_model(_without_external_weights(graph))
        self._thread_pools = engine.find_thread_pools()

    def infer(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Run the model, and return new arrays in the order of its outputs."""
        assert self._evaluator is not None
        with self._thread_pools.limit(limits=self._threads), np.errstate(all="ignore"):
            results = self._evaluator.run({**self._external_weights, **inputs})
        # A result may be a view of an input or a weight, so it is copied.
        return [np.array(result, info.dtype, order="C") for result, info in zip(results, self._outputs, strict=True)]

    def get_input_infos(self) -> list[ui.TensorInfo]:
        """Return the model's inputs, in order."""
        return self._inputs

    def get_output_infos(self) -> list[ui.TensorInfo]:
        """Return the model's outputs, in order."""
        return self._outputs

    def close(self) -> None:
        """Let go of the evaluator and the weights."""
        self._evaluator = None
        self._external_weights = {}


def _without_external_weights(graph: ui.Graph) -> onnx.ModelProto:
    """Return a copy of the model that refers to no file.

    The main graph's external initialisers are dropped. Any other external tensor, as in a subgraph, is read in.
    """
    copy = graph.with_model(graph.copy_model())
    main_graph = copy.model.graph
    inline_initialisers = [tensor for tensor in main_graph.initializer if not is_external(tensor)]
    main_graph.ClearField("initializer")
    main_graph.initializer.extend(inline_initialisers)
    for tensor in copy.tensors():
        if is_external(tensor):
            tensor.CopyFrom(onnx.numpy_helper.from_array(graph.array(tensor), tensor.name))
    return copy.model
