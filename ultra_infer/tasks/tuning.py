"""What a task tells `tune`: how its results are compared, and which settings are worth trying."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from PIL import Image

from ultra_infer.base.user_code import failing_the_item
from ultra_infer.runtime.agreement import relative_error
from ultra_infer.tasks.results import as_plain

Tally: TypeAlias = tuple[float, float]
"""One input's error summed over its units, such as boxes or characters, and the number of those units."""

_SMALLEST_LIMIT = 1e-3


@dataclass(frozen=True)
class Metric:
    """How far a candidate's answers are from the reference's, in a task's own terms."""

    description: str
    """What the error is, as in 'the share of changed pixels'."""
    limit: float
    """The largest error that passes, unless --max-error gives another."""
    unit: str
    """What is counted, in the plural."""
    compare: Callable[[Any, Any], Tally]
    """Takes the candidate's answer and the reference's answer to one input."""
    min_units: int | None = None
    """How many units it takes to judge. Without it, so many that one wrong unit stays within the limit."""
    aggregate: Literal["mean", "worst", "mean_with_margin"] = "mean"
    """`mean_with_margin` adds a standard error. It suits rare events, where some candidate would pass by luck."""

    def error(self, tallies: Sequence[Tally]) -> float:
        """Return the error over all inputs."""
        errors = [error for error, _ in tallies]
        if self.aggregate == "worst":
            return max(errors)
        total = sum(errors)
        if self.aggregate == "mean_with_margin":
            total += math.sqrt(total)
        return total / max(sum(units for _, units in tallies), 1)

    def units_needed(self) -> int:
        """Return how many units the inputs must have for the error to mean something."""
        return self.min_units or math.ceil(1 / max(self.limit, _SMALLEST_LIMIT))


@dataclass(frozen=True)
class Switch:
    """A boolean option that may make a task faster."""

    option: str
    lossy: bool
    """Whether it gives up accuracy. The reference runs with such an option off."""


def compare_results(got: Any, expected: Any) -> Tally:
    """Compare two plain results field by field. A changed text, or another number of values, is an error of 1."""
    got_fields = _values_by_field(got)
    expected_fields = _values_by_field(expected)
    if got_fields.keys() != expected_fields.keys():
        return 1.0, 1
    errors = [_field_error(got_fields[path], values) for path, values in expected_fields.items()]
    return max(errors, default=0.0), 1


class Tuning:
    """The defaults compare any two results field by field, and try only the settings that every graph has."""

    metric = Metric(
        description="the largest relative difference in a field of the result",
        limit=0.01,
        unit="inputs",
        compare=compare_results,
        min_units=8,
        aggregate="worst",
    )
    batch_size: Literal["items", "inner", "unused"] = "items"
    """What `batch_size` counts. Items matter only to throughput. An inner batch, of one item's parts, always does."""
    judging_options: Mapping[str, Any] = {}
    """Options that every candidate gets while it is judged, and that are not written to the tuned file."""
    max_items: int | None = None
    """The most inputs whose answers are kept for comparing."""
    min_batches = 2
    """How many batches one timing of throughput has at least. With two, reading overlaps the engine."""
    items_are_graph_inputs = False
    """Whether items go to the graph as they are. If they all have one shape, that shape is then tried as static."""

    def switches(self, items: Sequence[Any], throughput: bool, options: Mapping[str, Any]) -> list[Switch]:
        """Return the options to try for these inputs. `options` are those that the deployment sets."""
        return []

    def prepare(self, task: Any) -> None:
        """Make a newly loaded candidate ready to be timed."""

    def has_fixed_input_size(self, task: Any) -> bool:
        """Tell whether preprocessing brings every item to one size, so that static shapes turn none away."""
        return False

    def answer(self, task: Any, item: Any, hint: Any) -> Any:
        """Return what `metric` compares. It crosses between processes, so it must pickle."""
        result = task.predict(item)
        if isinstance(result, Image.Image):
            return np.asarray(result, np.float32)
        with failing_the_item(f"converting the result of {task.task}"):
            return as_plain(result, keep_arrays=True)

    def hint(self, reference_answer: Any) -> Any:
        """Return what a candidate must know of the reference's answer to do the same work. The reference gets None."""
        return None

    def run(self, task: Any, items: Sequence[Any], hints: Sequence[Any], throughput: bool) -> None:
        """Do the work that is timed."""
        if throughput:
            task.batch_predict(items)
            return
        for item in items:
            task.predict(item)


def _values_by_field(result: Any) -> dict[tuple[str, ...], list[Any]]:
    """Gather a plain result's values under their keys, so that a box is measured against the largest box."""
    fields: dict[tuple[str, ...], list[Any]] = defaultdict(list)

    def gather(value: Any, path: tuple[str, ...]) -> None:
        if isinstance(value, dict):
            for name, inner in value.items():
                gather(inner, (*path, name))
        elif isinstance(value, list):
            for inner in value:
                gather(inner, path)
        else:
            fields[path].append(value)

    gather(result, ())
    return fields


def _field_error(got: list[Any], expected: list[Any]) -> float:
    if all(isinstance(value, int | float) for value in (*got, *expected)):
        return min(relative_error([np.array(got)], [np.array(expected)]), 1.0)
    if len(got) != len(expected):
        return 1.0

    errors = []
    for got_value, expected_value in zip(got, expected, strict=True):
        if isinstance(got_value, np.ndarray | float) and isinstance(expected_value, np.ndarray | float):
            errors.append(relative_error([np.asarray(got_value)], [np.asarray(expected_value)]))
        else:
            errors.append(float(not np.array_equal(got_value, expected_value)))
    return min(max(errors), 1.0)
