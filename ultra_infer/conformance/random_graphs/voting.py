"""This module decides the outcome of one case, by a vote of the judges."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ultra_infer.conformance.random_graphs.case import GraphCase
from ultra_infer.conformance.random_graphs.comparison import describe_difference
from ultra_infer.conformance.random_graphs.engines import Engines, GraphRun, Outputs
from ultra_infer.conformance.random_graphs.rounding import Spread, measure_spread
from ultra_infer.conformance.random_graphs.tracing import trace_case
from ultra_infer.conformance.random_graphs.undefined import find_undefined
from ultra_infer.conformance.results import split_backends
from ultra_infer.contract.option import RuntimeOption

Compare = Callable[[Outputs, Outputs], str]


@dataclass(frozen=True)
class Ruling:
    """The outcome of a case on one backend."""

    outcome: str
    backend: str
    detail: str = ""
    expected: Outputs = ()
    """The outputs of the judges that disagree with the backend."""


def judge_case(case: GraphCase, option: RuntimeOption, engines: Engines) -> Ruling:
    """Run the case with the option, and return whether it was right, warned, refused, wrong, crashed or undecided."""
    run = engines.run(case, option)
    if run.status != "answered":
        return Ruling(run.status, run.backend, run.detail)

    def vote(spreads: Sequence[Spread | None] | None) -> Ruling:
        return _vote(
            case, run, engines, lambda ours, theirs: describe_difference(ours, theirs, option.precision, spreads)
        )

    ruling = vote(None)
    if not ruling.expected:
        return ruling

    # Only a disagreement is worth the cost of finding out what rounding and the specification allow.
    trace = trace_case(case, engines, run.backend)
    spreads = measure_spread(case, trace, engines, option.precision) if trace else None
    if trace is None or spreads is None:
        detail = f"no judge can show whether rounding is the cause: {ruling.detail}"
        return Ruling("undecided", run.backend, detail, ruling.expected)
    ruling = vote(spreads)
    if ruling.outcome == "right":
        return ruling

    nodes = case.parse().graph.node
    undefined = [find_undefined(nodes, tensors, option.precision) for tensors in trace.calls]
    ruling = vote([None if reason else spread for reason, spread in zip(undefined, spreads, strict=True)])
    if ruling.outcome == "right":
        reason = next(filter(None, undefined))
        return Ruling("undecided", run.backend, f"the specification leaves the result open: {reason}")
    return ruling


def _vote(case: GraphCase, run: GraphRun, engines: Engines, compare: Compare) -> Ruling:
    """Ask the judges until the result is certain. One that refuses, warns or crashes has no vote.

    A backend's own plain run shares its kernels, so that cannot support it. It can only confirm another's dissent.
    """
    tested = split_backends(run.backend)
    others = [judge for judge in engines.judges if judge.backend not in tested]
    support = 1
    dissenters: list[GraphRun] = []
    for asked, judge in enumerate(others, 1):
        opinion = engines.run(case, judge)
        if opinion.status != "answered":
            continue
        if compare(run.outputs, opinion.outputs):
            dissenters.append(opinion)
        else:
            support += 1
        if support > max(1, len(dissenters) + len(others) - asked):
            return Ruling("right", run.backend)

    if support == 1:
        own_runs = [engines.run(case, judge) for judge in engines.judges if judge.backend in tested]
        dissenters += [own for own in own_runs if own.status == "answered" and compare(run.outputs, own.outputs)]
    camps = [[other for other in dissenters if not compare(other.outputs, each.outputs)] for each in dissenters]
    opposition = max(camps, key=len, default=[])
    if support > max(1, len(opposition)):
        return Ruling("right", run.backend)
    if not opposition:
        return Ruling("undecided", run.backend, "no other backend answers")

    expected = opposition[0].outputs
    names = " and ".join(opinion.backend for opinion in opposition)
    detail = f"against {names}, {compare(run.outputs, expected)}"
    return Ruling("wrong" if len(opposition) > support else "undecided", run.backend, detail, expected)
