"""These are the assertions of the contract's cases. Their `fault` says what a failure shows about the backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from ultra_infer.base.errors import UltraInferError
from ultra_infer.conformance.contract.sample_models import exact_floats
from ultra_infer.ir.tensor import dtype_kind
from ultra_infer.runtime.runtime import Runtime


class ContractError(AssertionError):
    """The backend broke the contract. The message names the fault."""


def require(condition: object, fault: str) -> None:
    """Raise `ContractError` unless the condition holds."""
    if not condition:
        raise ContractError(fault)


def require_equal(actual: object, expected: ArrayLike, fault: str) -> None:
    """Require an array with exactly the expected dtype, shape and values. NaN counts as equal to NaN."""
    if not isinstance(actual, np.ndarray):
        raise ContractError(f"{fault}: expected an array, got {type(actual).__name__}")
    expected = np.asarray(expected)
    if actual.dtype != expected.dtype:
        raise ContractError(f"{fault}: expected the dtype {expected.dtype}, got {actual.dtype}")
    if actual.shape != expected.shape:
        raise ContractError(f"{fault}: expected the shape {list(expected.shape)}, got {list(actual.shape)}")

    if dtype_kind(expected.dtype) == "float":
        matches = np.isclose(actual.astype(np.float64), expected.astype(np.float64), rtol=0, atol=0, equal_nan=True)
    else:
        matches = actual == expected
    mismatches = np.flatnonzero(~matches)
    if mismatches.size:
        first = mismatches[0]
        raise ContractError(
            f"{fault}: {mismatches.size} of {actual.size} values differ, "
            f"first with {actual.flat[first]} for {expected.flat[first]}"
        )


def require_multiplies_by(runtime: Runtime, factor: float, fault: str) -> None:
    """Run a model whose only input is `x`, of a fixed shape, and require that it returns `x` times `factor`."""
    shape = runtime.inputs[0].shape or ()
    x = exact_floats(*shape)
    require_equal(runtime.infer({"x": x})[0], x * np.float32(factor), fault)


@contextmanager
def require_error(
    error_types: type[Exception] | tuple[type[Exception], ...], attempt: str, mentions: Sequence[str] = ()
) -> Iterator[None]:
    """Require that the block raises one of `error_types`, with each of `mentions` in its message.

    `attempt` says what the block does wrong on purpose, such as "a call after close".
    """
    try:
        yield
    except UltraInferError as error:
        require(isinstance(error, error_types), f"{attempt} raised the wrong error, {type(error).__name__}: {error}")
        for phrase in mentions:
            require(phrase in str(error), f"the error for {attempt} does not mention {phrase!r}: {error}")
    else:
        raise ContractError(f"{attempt} was accepted")
