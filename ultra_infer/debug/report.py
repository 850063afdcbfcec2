"""Writes the result of a comparison as one self-contained HTML page, with a chart of the error by layer."""

import math
from pathlib import Path

import jinja2

from ultra_infer.base.files import replacing
from ultra_infer.debug.results import Diff

REPORT = "report.html"
"""The name of the page, and of its template beside this file."""

# The chart's axis is logarithmic, and runs between these powers of ten.
_LOWEST_POWER = -8
_HIGHEST_POWER = 1


def write_report(diff: Diff, folder: Path) -> Path:
    """Write the page into `folder`, and return its path."""
    # Autoescaping matters, because the names of nodes come from the model's file.
    templates = jinja2.Environment(loader=jinja2.PackageLoader("ultra_infer.debug", "."), autoescape=True)
    page = templates.get_template(REPORT).render(
        diff=diff, axis_fraction=_axis_fraction, axis_powers=range(_LOWEST_POWER, _HIGHEST_POWER + 1)
    )
    with replacing(folder / REPORT) as scratch:
        scratch.write_text(page, encoding="utf-8", errors="replace")
    return folder / REPORT


def _axis_fraction(error: float) -> float:
    """Return how far up the chart's axis an error stands, from 0 to 1. An error beyond an end is drawn at that end."""
    clamped = min(max(error, 10.0**_LOWEST_POWER), 10.0**_HIGHEST_POWER)
    return (math.log10(clamped) - _LOWEST_POWER) / (_HIGHEST_POWER - _LOWEST_POWER)
