"""A comparison as one HTML page that needs nothing else."""

import math
from pathlib import Path

import jinja2

from ultra_infer.base.files import replacing
from ultra_infer.debug.findings import Diff

REPORT = "report.html"
_LOWEST, _HIGHEST = -8, 1
"""The chart's powers of ten."""


def write_report(diff: Diff, folder: Path) -> Path:
    pages = jinja2.Environment(loader=jinja2.PackageLoader("ultra_infer.debug", "."), autoescape=True)
    page = pages.get_template(REPORT).render(diff=diff, share=_share, powers=range(_LOWEST, _HIGHEST + 1))
    with replacing(folder / REPORT) as path:
        path.write_text(page, "utf-8", "replace")
    return folder / REPORT


def _share(error: float) -> float:
    """How far up the chart an error stands, from 0 to 1."""
    power = math.log10(min(max(error, 10.0**_LOWEST), 10.0**_HIGHEST))
    return (power - _LOWEST) / (_HIGHEST - _LOWEST)
