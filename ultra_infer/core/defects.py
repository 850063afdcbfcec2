"""An engine's known defect, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defect:
    operator: str
    reason: str
