"""How far an error that was measured on some inputs can be trusted on others like them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ultra_infer.tasks.tuning import Metric, Tally

_RISK = 0.05
_DEVIATIONS = 1.645
"""A normal variable is this many standard deviations above its mean with a chance of `_RISK`."""
_FEWEST_INPUTS_FOR_A_SPREAD = 2


@dataclass(frozen=True)
class Confidence:
    """What can be said with 95% confidence, if the inputs are independent and typical."""

    error_bound: float | None
    """The mean error on such inputs is no larger. It is None for a metric of the worst input, or too few inputs."""
    statement: str


def confidence_in(metric: Metric, tallies: Sequence[Tally]) -> Confidence:
    """Return the confidence in a candidate that has these tallies, one for each input."""
    if metric.aggregate == "worst":
        share = 1 - _RISK ** (1 / len(tallies))
        problem = f"at most {share:.0%} of inputs like these have a larger error than {metric.error(tallies):.2g}"
        return Confidence(None, f"With 95% confidence, {problem}.")

    tallies = [tally for tally in tallies if tally[1]]
    if len(tallies) < _FEWEST_INPUTS_FOR_A_SPREAD:
        return Confidence(None, f"Too few inputs have {metric.unit} to say how sure the error is.")
    errors = sum(error for error, _ in tallies)
    units = sum(count for _, count in tallies)
    bound = _bound_from_spread(tallies, errors / units, units)
    if all(float(error).is_integer() for error, _ in tallies):
        bound = max(bound, _most_events(errors) / units)

    statement = f"With 95% confidence, the error on inputs like these is at most {bound:.2g}."
    if bound > metric.limit:
        statement += f" So {units:,.0f} {metric.unit} are too few to be sure that it is within {metric.limit:g}."
    return Confidence(bound, statement)


def _bound_from_spread(tallies: Sequence[Tally], mean: float, units: float) -> float:
    """Return the mean plus its margin. The units of one input may err together, so whole inputs are compared."""
    count = len(tallies)
    variance = sum((error - mean * its_units) ** 2 for error, its_units in tallies) * count / (count - 1)
    return mean + _DEVIATIONS * math.sqrt(variance) / units


def _most_events(seen: float) -> float:
    """Return how many rare events are to be expected at most, after some were seen. After none, that is three.

    This is Wilson and Hilferty's approximation of the bound on a Poisson mean.
    """
    events = seen + 1
    return events * (1 - 1 / (9 * events) + _DEVIATIONS / (3 * math.sqrt(events))) ** 3
