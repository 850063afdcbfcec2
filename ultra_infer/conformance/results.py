"""This module defines the result of one conformance case, and which outcomes count as a pass or a failure."""

from dataclasses import dataclass

PASSES = ("passed", "right")
FAILURES = ("failed", "wrong", "crashed")
"""An outcome in neither tuple (unsupported, warned or refused) is a limit that the backend has declared."""


@dataclass(frozen=True)
class Result:
    """What happened when one case ran."""

    case: str
    """The case's name."""
    outcome: str
    """For the contract: passed, unsupported or failed. For an operator: right, warned, refused, wrong or crashed."""
    detail: str = ""
    """Why the case did not pass, in one line."""
    seconds: float = 0.0
    """How long the case took."""
    group: str = ""
    """The part of the contract that the case belongs to, or the operator that it tests."""
    backend: str = ""
    """The backend that ran the case."""


def as_one_line(text: str) -> str:
    """Return the text with each run of white space as one space. An engine's errors often span several lines."""
    return " ".join(text.split())
