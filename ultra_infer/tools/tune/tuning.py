"""From a deployment and the user's inputs to a tuned deployment file."""

import random
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import InputError
from ultra_infer.base.files import replacing
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.plan import make_plan
from ultra_infer.ir.graph import Graph
from ultra_infer.tools.export import write_yaml
from ultra_infer.tools.tune.accuracy import GATES
from ultra_infer.tools.tune.candidates import Choice, Template, relative_to
from ultra_infer.tools.tune.comparison import Contest, Row
from ultra_infer.tools.tune.search import LEAST_TO_CALIBRATE, Moves, Narrowing, Space

_MOST_TO_CALIBRATE = 32


@dataclass(frozen=True)
class Tuning:
    gate: str
    max_error: float
    judged_on: int
    calibrated_on: int
    candidates: list[Row]
    chosen: Row | None
    """None if nothing that the flags allow has passed the gate. No file is written then."""
    notes: list[str]


def tune(
    source: str,
    overrides: Mapping[str, Any],
    read_items: Callable[[str], Sequence[tuple[str, Any]]],
    output: Path,
    throughput: bool,
    seconds: float,
    max_error: float | None,
) -> Tuning:
    """An override of backend, precision or threads narrows the search. `read_items` gets the task's name."""
    given = describe(source, overrides).settings
    fixed = Narrowing(**{key: getattr(given, key) for key in ("backend", "precision", "threads") if key in overrides})
    description = describe(source, {key: value for key, value in overrides.items() if key != "precision"})
    (template := Template(description)).check_output(output, description)
    space = Space(make_plan(description), fixed)
    if not (items := list(read_items(space.plan.task))):
        raise InputError("tune needs inputs like those that the model will get")
    random.Random(0).shuffle(items)
    quantises = len(items) >= LEAST_TO_CALIBRATE and any(map(space.can_calibrate, space.options))
    apart = min(len(items) // 4, _MOST_TO_CALIBRATE) if quantises else 0
    gate = GATES[space.plan.task]
    gate = gate if max_error is None else replace(gate, limit=max_error)
    output.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(
            prefix=".tune-", dir=output.parent
        ) as name,  # It fails now if nothing can be saved.
        closing(
            Contest(template, space.plan.task, gate, throughput, scratch := Path(name).absolute(), seconds)
        ) as contest,
    ):
        reference = space.reference([item for _, item in items[apart:]])
        contest.begin(reference, items[apart:], space.allows(reference))
        Moves(space, contest, [item for _, item in items[:apart]], scratch).run(throughput)
        if contest.winner is not None:
            _write(template, contest.best, output)
    chosen = None if contest.winner is None else contest.rows[contest.winner]
    notes = _notes(space, contest, len(items) - apart) + (chosen.warnings if chosen else [])
    return Tuning(gate.what, gate.limit, len(contest.items), apart, contest.rows, chosen, notes)


def _write(template: Template, choice: Choice, output: Path) -> None:
    """A calibrated graph's name has its digest, so that the file from an earlier run keeps its own until the end."""
    for role, engine in choice.engines.items():
        if engine.calibrated:
            graph = Graph.load(engine.calibrated)
            name = f"{output.stem}.{re.sub(r'[^a-z0-9_.-]', '_', role.lower())[:50]}.int8-{graph.digest[:8]}.onnx"
            choice = choice.with_engine(role, calibrated=graph.save(output.with_name(name)).path)
    with replacing(output) as scratch:
        write_yaml(scratch, template.values(choice, relative_to(output.parent)))


def _notes(space: Space, contest: Contest, offered: int) -> list[str]:
    gate, notes = contest.gate, []
    if contest.units < gate.needed():
        mend = "Raise --seconds, so that more are used." if len(contest.items) < offered else "Give more."
        counts = f"they have {contest.units:.0f} {gate.unit}, and the gate needs {gate.needed()}"
        notes.append(f"too few inputs to judge: {counts}. {mend}")
    if late := sum(row.verdict == "out of time" for row in contest.rows):
        notes.append(f"the time ran out before {late} of the candidates. Raise --seconds.")
    for role, engine in contest.best.engines.items():
        if space.stored(role) == "int8":
            notes.append(f"{role} is quantised already, so the errors are against that and not against the original")
        if engine.shapes and space.plan.task in ("tensor", "chain"):
            notes.append(f"{role} now takes only the shapes of these inputs. Remove `shapes` to lift that.")
    return notes
