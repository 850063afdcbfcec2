"""From a deployment and the user's inputs to a tuned deployment file."""

import hashlib
import pickle
import random
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.deploy.deployment import Deployment
from ultra_infer.deploy.description import Description, describe
from ultra_infer.deploy.resolving import resolve
from ultra_infer.deploy.writing import write_yaml
from ultra_infer.ir.graph import Graph
from ultra_infer.sources.locating import YAML_SUFFIXES
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.registry import TaskType
from ultra_infer.tools.tune.candidates import Configuration
from ultra_infer.tools.tune.comparison import OUT_OF_TIME, Comparison, Verdict
from ultra_infer.tools.tune.confidence import Confidence, confidence_in
from ultra_infer.tools.tune.rendering import SEARCHED_KEYS, relative_to, render
from ultra_infer.tools.tune.search import MIN_ITEMS_TO_CALIBRATE, Search
from ultra_infer.tools.tune.space import FixedSettings, SearchSpace

_MAX_ITEMS_TO_CALIBRATE = 32
_LONGEST_ROLE_IN_A_NAME = 50


@dataclass(frozen=True)
class TuningReport:
    """What `tune` has found. Its fields are the keys of --json."""

    gate: str
    """What the error measures."""
    max_error: float
    judged_on: int
    calibrated_on: int
    candidates: list[Verdict]
    chosen: Verdict | None
    """None if nothing that the flags allow has passed the gate. No file is written then."""
    notes: list[str]
    time_shares: dict[str, float]
    """Each graph's share of the reference's time, by role."""
    confidence: Confidence | None
    """How far the chosen candidate's error holds for other inputs. None if it gives up no accuracy."""


def tune(
    source: str,
    overrides: Mapping[str, Any],
    read_items: Callable[[TaskType], Sequence[Item]],
    output: Path,
    throughput: bool,
    seconds: float,
    max_error: float | None,
) -> TuningReport:
    """Search for about `seconds`, and write the best deployment to `output`.

    An override of backend, precision or threads narrows the search. `read_items` is called once the task is known.
    """
    settings = describe(source, overrides).settings
    fixed = FixedSettings(**{key: getattr(settings, key) for key in SEARCHED_KEYS if key in overrides})
    description = describe(source, {key: value for key, value in overrides.items() if key != "precision"})
    _check_output(output, description)

    deployment = resolve(description)
    space = SearchSpace(deployment, fixed)
    calibration_items, judging_items = _split_items(read_items(deployment.task), space)
    switches = space.tuning.switches([item.value for item in judging_items], throughput, deployment.options)
    metric = space.tuning.metric if max_error is None else replace(space.tuning.metric, limit=max_error)

    # The scratch folder lies beside the output, so that an output which cannot be saved fails now.
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".tune-", dir=output.parent) as scratch_name:
        scratch = Path(scratch_name).absolute()
        with closing(Comparison(deployment, metric, throughput, scratch, seconds)) as comparison:
            reference = space.reference(switches)
            comparison.run_reference(reference, judging_items, space.allows(reference))
            search = Search(space, comparison, [item.value for item in calibration_items], scratch)
            search.run(switches, throughput)
        if comparison.winner is not None:
            _write(deployment, comparison.best, output)

    chosen = None if comparison.winner is None else comparison.verdicts[comparison.winner]
    return TuningReport(
        gate=metric.description,
        max_error=metric.limit,
        judged_on=len(comparison.items),
        calibrated_on=len(calibration_items),
        candidates=comparison.verdicts,
        chosen=chosen,
        notes=_notes(space, comparison, len(judging_items), search.time_shares) + (chosen.warnings if chosen else []),
        time_shares=search.time_shares,
        confidence=confidence_in(metric, comparison.best_tallies) if comparison.best.is_lossy else None,
    )


def _check_output(output: Path, description: Description) -> None:
    if output.suffix.lower() not in YAML_SUFFIXES or output.is_dir():
        raise ConfigError(f"--output is a deployment file, such as tuned.yaml; got {output}")
    source = description.origin.file
    if source and output.resolve() == source.resolve():
        raise ConfigError(f"--output would overwrite {output}, which the reference comes from. Choose another name.")


def _split_items(items: Sequence[Item], space: SearchSpace) -> tuple[list[Item], list[Item]]:
    """Shuffle the inputs, and return those that calibrate and those that judge. No copy of the former judges."""
    if not items:
        raise InputError("tune needs inputs like those that the model will get")
    shuffled = list(items)
    random.Random(0).shuffle(shuffled)

    count = 0
    if len(items) >= MIN_ITEMS_TO_CALIBRATE and any(map(space.can_calibrate, space.options)):
        count = min(len(items) // 4, _MAX_ITEMS_TO_CALIBRATE)
    calibrating = shuffled[:count]
    seen = {_fingerprint(item) for item in calibrating}
    judging = [item for item in shuffled[count:] if not seen or _fingerprint(item) not in seen]
    return (calibrating, judging) if judging else ([], shuffled)


def _fingerprint(item: Item) -> bytes:
    """Return what is the same for two copies of an input, whatever their names are."""
    is_file = isinstance(item.value, Path) and item.value.is_file()
    return hashlib.sha256(item.value.read_bytes() if is_file else pickle.dumps(item.value)).digest()


def _write(deployment: Deployment, best: Configuration, output: Path) -> None:
    """Write the deployment file, and each calibrated graph beside it.

    A graph's name has its digest, so the file of an earlier run keeps its own graph until it is replaced.
    """
    for role, config in best.graphs.items():
        if config.calibrated:
            graph = Graph.load(config.calibrated)
            safe_role = re.sub(r"[^a-z0-9_.-]", "_", role.lower())[:_LONGEST_ROLE_IN_A_NAME]
            saved = graph.save(output.with_name(f"{output.stem}.{safe_role}.int8-{graph.digest[:8]}.onnx"))
            best = best.with_graph(role, calibrated=saved.path)
    with replacing(output) as scratch:
        write_yaml(scratch, render(deployment, best, relative_to(output.parent)))


def _notes(
    space: SearchSpace, comparison: Comparison, items_offered: int, time_shares: Mapping[str, float]
) -> list[str]:
    """Return what the user should know about how far the result can be trusted."""
    notes = []
    metric = comparison.metric
    if comparison.units < metric.units_needed():
        counts = f"they have {comparison.units:.0f} {metric.unit}, and the gate needs {metric.units_needed()}"
        mend = "Raise --seconds, so that more are used." if len(comparison.items) < items_offered else "Give more."
        notes.append(f"too few inputs to judge: {counts}. {mend}")

    untried = sum(row.verdict == OUT_OF_TIME for row in comparison.verdicts)
    if untried:
        notes.append(f"the time ran out before {untried} of the candidates. Raise --seconds.")

    for role, config in comparison.best.graphs.items():
        if time_shares[role] and space.stored_precision(role) == "int8":
            notes.append(f"{role} is quantised already, so the errors are against that and not against the original")
        if config.shapes and space.tuning.items_are_graph_inputs:
            notes.append(f"{role} now takes only the shapes of these inputs. Remove `shapes` to lift that.")
    return notes
