"""Measures the error between two versions of a tensor, and holds the tolerance for it."""

from dataclasses import dataclass
from typing import Self

from ultra_infer.base.errors import ConfigError
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import TOLERANCES, relative_error


@dataclass(frozen=True)
class ErrorMetric:
    """The relative error of a tensor, and the largest error that still counts as agreement.

    Floats may differ by `tolerance`. With a tolerance as tight as that of fp32, other types may not differ at all.
    """

    tolerance: float

    @classmethod
    def for_precisions(cls, *precisions: str, tolerance: float | None = None) -> Self:
        """Return a metric with the user's tolerance, or else with that of the lowest of these precisions."""
        if tolerance is None:
            return cls(max(TOLERANCES.get(precision, TOLERANCES["fp16"]) for precision in precisions))
        if not tolerance > 0:  # Written this way round, it refuses NaN too.
            raise ConfigError(f"the tolerance must be above zero, got {tolerance}")
        return cls(tolerance)

    def error(self, actual: Array, expected: Array) -> float:
        """Return the error of `actual`. Where the values must be exact, any difference is put above the tolerance."""
        error = relative_error([actual], [expected])
        must_be_exact = self.tolerance <= TOLERANCES["fp32"] and dtype_kind(expected.dtype) != "float"
        if must_be_exact and error:
            return max(error, 2 * self.tolerance)
        return error
