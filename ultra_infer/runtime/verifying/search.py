"""Finds the places at which a suspect differs from a judge, by running parts of a graph on the judge's tensors.

A part that gets the judge's inputs and gives another output must hold the cause, since no earlier node is to blame.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import onnx

from ultra_infer.base.bisection import shortest_failure
from ultra_infer.contract.option import RuntimeOption
from ultra_infer.graph.dataflow import Dataflow, NodeGroup
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import DYNAMIC, Array, TensorInfo, looks_like_shape
from ultra_infer.runtime.layout import NodeLayout
from ultra_infer.runtime.verifying.opinion import FAILURES, Opinion, run_once
from ultra_infer.runtime.verifying.tolerance import differing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DisputedPart:
    """Nodes, cut out as a model, for which the suspect and the judge give different outputs on the same inputs."""

    groups: Sequence[NodeGroup]
    graph: Graph
    inputs: Mapping[str, Array]
    suspect: Opinion
    judge: Opinion
    wrong_tensor: str

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        """The part's nodes, without those that only prepare weights."""
        return [node for group in self.groups for node in group.nodes]


class DisputeSearch:
    """Searches one graph, on one set of inputs. `judge` is the judge's opinion of the whole graph."""

    def __init__(
        self,
        flow: Dataflow,
        inputs: Mapping[str, Array],
        suspect: NodeLayout,
        judge: Opinion,
        option: RuntimeOption,
        precision: str,
    ) -> None:
        self._flow = flow
        self._inputs = inputs
        self._suspect = suspect
        self._judge = judge
        self._option = option
        self._precision = precision
        self._judges_tensors: dict[str, Array] = {}

    def disputed_parts(self) -> Iterator[DisputedPart]:
        """Yield the smallest disputed part at each place, in execution order."""
        remaining = self._flow.groups
        while remaining and self._try(remaining) is not None:
            first = shortest_failure(len(remaining), partial(self._try_start_of, remaining))
            if first is None:
                return
            yield self._shrink(first)
            remaining = remaining[len(first.groups) :]
            still_read = self._flow.inputs_of(remaining)
            self._judges_tensors = {name: array for name, array in self._judges_tensors.items() if name in still_read}

    def _try_start_of(self, groups: Sequence[NodeGroup], length: int) -> DisputedPart | None:
        return self._try(groups[:length])

    def _shrink(self, part: DisputedPart) -> DisputedPart:
        """Return the fewest of the part's last nodes that still compute its wrong tensor wrongly."""
        needed = {part.wrong_tensor}
        ancestors: list[NodeGroup] = []
        for group in reversed(part.groups):
            if needed.intersection(group.writes):
                ancestors.insert(0, group)
                needed.update(group.reads)
        smallest = shortest_failure(len(ancestors), lambda length: self._try(ancestors[-length:], [part.wrong_tensor]))
        return smallest or part

    def _try(self, groups: Sequence[NodeGroup], outputs: Sequence[str] | None = None) -> DisputedPart | None:
        """Run the groups on the suspect, and return them as a part if an output differs from the judge's.

        Only the tensors that leave the part are outputs, so that the engine is free to fuse its nodes.
        """
        outputs = outputs or self._flow.outputs_of(groups)
        input_names = self._flow.inputs_of(groups)
        try:
            values = self._on_judge([*input_names, *outputs])
            inputs = {name: values[name] for name in input_names}
            graph, suspect = self._on_suspect(groups, outputs, inputs)
        except FAILURES as error:
            logger.debug("%d nodes cannot be run apart: %s", len(groups), error)
            return None
        expected = {name: values[name] for name in outputs}
        suspect = replace(suspect, outputs={name: suspect.outputs[name] for name in outputs})
        wrong = differing(suspect.outputs, expected, self._precision)
        if not wrong:
            return None
        return DisputedPart(groups, graph, inputs, suspect, replace(self._judge, outputs=expected), wrong[0])

    def _on_judge(self, names: Sequence[str]) -> dict[str, Array]:
        """Return the judge's value of each tensor."""
        known = {**self._judges_tensors, **self._judge.outputs, **self._inputs}
        missing = [name for name in names if name not in known]
        if missing:
            graph = self._flow.cut(self._flow.groups, missing)
            self._judges_tensors |= run_once(graph, self._inputs, self._judge.layout, self._option).outputs
        return {name: known[name] if name in known else self._judges_tensors[name] for name in names}

    def _on_suspect(
        self, groups: Sequence[NodeGroup], outputs: Sequence[str], inputs: Mapping[str, Array]
    ) -> tuple[Graph, Opinion]:
        """Cut the groups out and run them. Their shapes stay as dynamic as in the model, since a fault may need that.

        Some engines must know all shapes when they compile, and get a second try with fixed ones.
        """
        ranks = {
            name: TensorInfo(name, [DYNAMIC] * array.ndim, array.dtype)
            for name, array in inputs.items()
            if self._flow.infos[name].shape is None
        }
        graph = self._flow.cut(groups, outputs, infos=ranks)
        try:
            return graph, run_once(graph, inputs, self._suspect, self._option)
        except FAILURES as error:
            logger.debug("trying again with fixed shapes, after: %s", error)
        stored = {name: array for name, array in inputs.items() if looks_like_shape(array)}
        fixed = {name: TensorInfo(name, array.shape, array.dtype) for name, array in inputs.items()}
        graph = self._flow.cut(groups, outputs, infos=fixed, stored=stored)
        return graph, run_once(graph, inputs, self._suspect, replace(self._option, shapes={}))
