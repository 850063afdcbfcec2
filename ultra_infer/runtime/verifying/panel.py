"""`Panel`, the judges of one model: which of them is asked first, and how they vote."""

import bisect
import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from ultra_infer.base.errors import RejectedInputError
from ultra_infer.contract import registry
from ultra_infer.contract.option import RuntimeOption, on_device
from ultra_infer.graph.dataflow import Dataflow, describe_nodes
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime import selection
from ultra_infer.runtime.judges import installed_judges, judge_classes
from ultra_infer.runtime.layout import Assignment, NodeLayout
from ultra_infer.runtime.selection import REFUSALS
from ultra_infer.runtime.sharing.custom_types import with_all_types
from ultra_infer.runtime.sharing.pieces import load_layout
from ultra_infer.runtime.sharing.planning import find_layout
from ultra_infer.runtime.single_backend import LoadedBackend
from ultra_infer.runtime.verifying.opinion import FAILURES, RUN_FAILURES, Opinion, opinion_of, run_once
from ultra_infer.runtime.verifying.tolerance import differing

logger = logging.getLogger(__name__)

_SMALL_BYTES = 2**20
_SMALL_NODES = 256
_FEW_NODES = 48
"""Even a backend of last resort is quick enough for this many nodes of any size."""


class NoJudgeError(Exception):
    """No check is possible now. The message says why."""


class UnjudgeableError(NoJudgeError):
    """No other backend loads the model, so no later check is possible either."""


@dataclass(frozen=True)
class Vote:
    """The judges on each side of a disagreement. At most one side has two votes, counting the suspect's own."""

    against: tuple[Opinion, ...]
    backer: Opinion | None = None
    """A judge that sides with the suspect."""
    is_outvoted: bool = False


class Panel:
    """Asks the judges about one model, whose own backend is the suspect. A judge stays loaded until `release`."""

    def __init__(
        self, graph: Graph, suspect: NodeLayout, suspect_backends: Collection[str], option: RuntimeOption
    ) -> None:
        self._graph = graph
        self._suspect = suspect
        self._suspect_backends = set(suspect_backends)
        self._option = option
        self._loaded_judge: LoadedBackend | None = None

    @property
    def has_loaded_judge(self) -> bool:
        """Whether the next opinion needs no further memory for weights."""
        return self._loaded_judge is not None

    def first_opinion(self, inputs: Mapping[str, Array]) -> Opinion:
        """Return the outputs of the first judge that runs the whole model. Raise NoJudgeError if none does.

        Raise InferenceError if the judges agree that the inputs make a node fail.
        """
        if self._loaded_judge is not None:
            with contextlib.suppress(*RUN_FAILURES):
                return opinion_of(self._loaded_judge, self._loaded_judge.run(inputs))
            self.release()

        reasons: list[str] = []
        has_failed = False
        for judge in self._load_judges(inputs, reasons):
            self._loaded_judge = judge
            try:
                return opinion_of(judge, judge.run(inputs))
            except RUN_FAILURES as error:
                reasons.append(str(error))
            self.release()
            if not has_failed:
                self._raise_if_a_node_must_fail(inputs, judge.layout)
            has_failed = True
        logger.info("no judge runs %r: %s", self._graph, "; ".join(reasons))
        if has_failed:
            raise NoJudgeError("no other backend runs this input")
        raise UnjudgeableError("no other backend can judge this model")

    def release(self) -> None:
        """Close the loaded judge, if there is one."""
        judge, self._loaded_judge = self._loaded_judge, None
        if judge is not None:
            judge.handle.close()

    def vote(self, graph: Graph, inputs: Mapping[str, Array], suspect: Opinion, first: Opinion, precision: str) -> Vote:
        """Ask further judges about the model or a part of it, until one sides with the suspect or the first judge.

        A backend has no vote on a node for which it has a known defect. The suspect's own engine may vote against it,
        but not for it, since both could share one faulty kernel.
        """
        if suspect.has_known_defect:
            return Vote((first,), is_outvoted=True)
        for judge in self._judges_quick_enough_for(graph, inputs, node_limit=_FEW_NODES):
            if judge.backend in first.backends:
                continue
            try:
                opinion = run_once(graph, inputs, NodeLayout(judge), self._option)
            except FAILURES as error:
                logger.debug("%s has no vote: %s", judge, error)
                continue
            if opinion.has_known_defect:
                continue
            if not differing(suspect.outputs, opinion.outputs, precision):
                if not any(_is_engine_of(judge, name) for name in suspect.backends):
                    return Vote((first,), backer=opinion)
            elif not differing({name: opinion.outputs[name] for name in suspect.outputs}, first.outputs, precision):
                return Vote((first, opinion), is_outvoted=True)
        return Vote((first,))

    def _load_judges(self, inputs: Mapping[str, Array], reasons: list[str]) -> Iterator[LoadedBackend]:
        """Yield each judge that takes the model, loaded. If none does, yield the judges sharing it.

        `reasons` gets those of the judges that do not take it.
        """
        has_loaded_any = False
        for assignment in self._judges_in_order(inputs):
            judge = self._load_judge(NodeLayout(assignment), reasons)
            if judge is not None:
                has_loaded_any = True
                yield judge

        takers = [] if has_loaded_any else sorted(installed_judges(self._option), key=self._is_last_resort)
        if len(takers) > 1:
            try:
                judge = self._load_judge(find_layout(self._graph, takers, self._option), reasons)
            except REFUSALS as refusal:
                reasons.append(str(refusal))
                return
            if judge is not None:
                yield judge

    def _load_judge(self, layout: NodeLayout, reasons: list[str]) -> LoadedBackend | None:
        """Return the model loaded for judging, or None if it is refused or the judge would have no vote."""
        try:
            judge = load_layout(self._graph, layout, self._option)
        except REFUSALS as refusal:
            reasons.append(str(refusal))
            return None
        if judge.warnings or self._repeats_suspect({piece.backend for piece in judge.placement}):
            reasons.extend(judge.warnings)
            judge.handle.close()
            return None
        return judge

    def _judges_in_order(self, inputs: Mapping[str, Array]) -> Iterator[Assignment]:
        """Yield the judges of the whole model by rank.

        For a small model another engine costs next to nothing, and finds more, so the suspect's own comes last.
        """
        is_small = _is_small(self._graph, inputs)
        postponed = []
        for judge in self._judges_quick_enough_for(self._graph, inputs, node_limit=0):
            if self._repeats_suspect({judge.backend}):
                continue
            if is_small and _is_engine_of(judge, self._suspect.main.backend):
                postponed.append(judge)
            else:
                yield judge
        yield from postponed

    def _judges_quick_enough_for(
        self, graph: Graph, inputs: Mapping[str, Array], node_limit: int
    ) -> Iterator[Assignment]:
        """Yield the judges. One of last resort is left out, unless the graph is small or within `node_limit`."""
        is_quick = _is_small(graph, inputs) or len(graph.model.graph.node) <= node_limit
        for judge in installed_judges(self._option):
            if is_quick or not self._is_last_resort(judge):
                yield judge

    def _is_last_resort(self, judge: Assignment) -> bool:
        return selection.candidate(judge.backend, on_device(self._option, "cpu")).support.last_resort

    def _repeats_suspect(self, judges: set[str]) -> bool:
        """Return whether these judges would do just what the suspect did, so that their agreement shows nothing."""
        main = self._suspect.main
        is_plain_run = main.device == "cpu" and main.precision is None
        has_other_settings = any(judge_classes()[name].judge_settings for name in judges)
        return judges == self._suspect_backends and is_plain_run and not has_other_settings

    def _raise_if_a_node_must_fail(self, inputs: Mapping[str, Array], failed: NodeLayout) -> None:
        """Find the node at which a judge fails. Raise InferenceError if the first two judges that load it both fail."""
        flow = Dataflow(with_all_types(self._graph, self._option))

        def fails_within(length: int) -> bool:
            groups = flow.groups[:length]
            try:
                run_once(flow.cut(groups, flow.outputs_of(groups)), inputs, failed, self._option)
            except FAILURES as error:
                return isinstance(error, RUN_FAILURES)
            return False

        position = bisect.bisect_left(range(1, len(flow.groups)), True, key=fails_within)
        culprit = flow.groups[position : position + 1]
        values = dict(inputs)
        computed = [name for name in flow.inputs_of(culprit) if name not in inputs]
        try:
            if computed:
                values |= run_once(flow.cut(flow.groups[:position], computed), inputs, failed, self._option).outputs
        except FAILURES:
            return

        errors = []
        for judge in installed_judges(self._option):
            try:
                run_once(flow.cut(culprit, flow.outputs_of(culprit)), values, NodeLayout(judge), self._option)
            except RUN_FAILURES as error:
                errors.append(error)
            except REFUSALS:
                continue
            else:
                return
            if len(errors) == 2:
                raise RejectedInputError(
                    f"this input makes {describe_nodes(culprit[0].nodes)} fail, although "
                    f"{self._suspect.main.backend} gave an answer. {errors[0]}"
                )


def _is_small(graph: Graph, inputs: Mapping[str, Array]) -> bool:
    """Return whether even NumPy runs the graph in no time. A Loop may take any time, however small it is."""
    if any(node.op_type == "Loop" for node in graph.nodes()):
        return False
    total_bytes = graph.size + sum(array.nbytes for array in inputs.values())
    return total_bytes <= _SMALL_BYTES and len(graph.model.graph.node) <= _SMALL_NODES


def _is_engine_of(judge: Assignment, backend_name: str) -> bool:
    return issubclass(registry.backend_class(backend_name), registry.backend_class(judge.backend))
