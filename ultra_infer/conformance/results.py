"""What came of one case of a suite."""

from dataclasses import dataclass

FAILURES = ("failed", "wrong", "crashed")
PASSES = ("passed", "right")


@dataclass(frozen=True)
class Result:
    case: str
    outcome: str
    """The contract suite: passed, unsupported or failed. Operators: right, warned, refused, wrong or crashed."""
    detail: str = ""
    seconds: float = 0.0
    group: str = ""
    """The part of the contract, or the operator."""
    backend: str = ""
    """What ran the case."""
