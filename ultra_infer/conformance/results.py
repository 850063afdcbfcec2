"""This module defines the result of one conformance case, and which outcomes count as a pass or a failure."""

from collections.abc import Iterable
from dataclasses import dataclass

PASSES = ("passed", "right")
FAILURES = ("failed", "wrong", "crashed")
"""An outcome in neither tuple is a limit that the backend has declared, or a random graph that is undecided."""


@dataclass(frozen=True)
class Result:
    """What happened when one case ran."""

    case: str
    """The case's name."""
    outcome: str
    """For the contract: passed, unsupported or failed. For an operator: right, warned, refused, wrong or crashed.
    A random graph has those of an operator, or is undecided."""
    detail: str = ""
    """Why the case did not pass, in one line."""
    seconds: float = 0.0
    """How long the case took."""
    group: str = ""
    """The part of the contract that the case belongs to, the operator that it tests, or a random graph's seed."""
    backend: str = ""
    """The backend that ran the case, or those that shared it, as in 'ort+reference'."""


def as_one_line(text: str) -> str:
    """Return the text with each run of white space as one space. An engine's errors often span several lines."""
    return " ".join(text.split())


def join_backends(names: Iterable[str]) -> str:
    """Return the backends that share a graph as one name, such as 'ort+reference'."""
    return "+".join(dict.fromkeys(names))


def split_backends(name: str) -> list[str]:
    """Return the backends that `join_backends` has joined."""
    return name.split("+")
