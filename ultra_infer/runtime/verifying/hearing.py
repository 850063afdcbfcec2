"""`Hearing`, what the checks of one model have at hand."""

from collections.abc import Mapping
from dataclasses import replace

from ultra_infer.contract.option import RuntimeOption
from ultra_infer.graph.precision import stored_precision
from ultra_infer.ir.graph import Graph
from ultra_infer.ir.tensor import Array
from ultra_infer.runtime.single_backend import LoadedBackend
from ultra_infer.runtime.verifying.check_schedule import is_spoilt
from ultra_infer.runtime.verifying.examiner import Examiner, Finding
from ultra_infer.runtime.verifying.opinion import Opinion, opinion_of
from ultra_infer.runtime.verifying.panel import Panel
from ultra_infer.runtime.verifying.tolerance import differing, lowest_precision


class SpoiltInputError(Exception):
    """The answers differ for an input that holds NaN or an infinity.

    Engines treat those differently at many nodes. Repairing them all would let one bad input slow every later call.
    """


class Hearing:
    """The model, its judges, and the suspect, which is the backend whose answers are checked."""

    def __init__(self, graph: Graph, suspect: LoadedBackend, option: RuntimeOption) -> None:
        self.graph = graph
        self.suspect = suspect
        self.precision = lowest_precision(suspect.precision, stored_precision(graph))
        # The models of a check are used once, so they are neither cached nor expected in a prepared cache.
        self.option = replace(option, program_cache=False, rebuild=True)
        self.panel = Panel(graph, suspect.layout, {piece.backend for piece in suspect.placement}, self.option)

    def examine_call(self, inputs: Mapping[str, Array], answer: Mapping[str, Array]) -> Finding:
        """Return the finding on the suspect's answer to a plain call."""
        judge = self.panel.first_opinion(inputs)
        return self.examiner(inputs, answer, judge).examine(opinion_of(self.suspect, answer))

    def examiner(self, inputs: Mapping[str, Array], answer: Mapping[str, Array], judge: Opinion) -> Examiner:
        """Return an examiner for answers to these inputs. Raise SpoiltInputError if they are not worth examining."""
        if is_spoilt(inputs, answer, judge.outputs) and differing(answer, judge.outputs, self.precision):
            raise SpoiltInputError(
                f"{self.suspect.name} and {judge.name} give different answers to an input with NaN or an infinity"
            )
        return Examiner(self.graph, inputs, judge, self.panel, self.option, self.precision)
