"""Matrix products. Floats are multiplied in float32 at least, and not in float64, which would copy every weight."""

from typing import Any

import numpy as np

from ultra_infer_reference.operators.arrays import Array, at_least_single
from ultra_infer_reference.operators.registry import operator


@operator("MatMul")
def matmul(a: Array, b: Array) -> Any:
    return np.matmul(at_least_single(a), at_least_single(b)).astype(a.dtype, copy=False)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    broadcast: int = 0,
) -> Any:
    """As in BLAS, `c` is not read if `beta` is zero. A factor of one is left out, which keeps integers exact."""
    left = a.swapaxes(-1, -2) if transA and a.ndim > 1 else a
    result = at_least_single(left) @ at_least_single(b.T if transB else b)
    if alpha != 1:
        result = result * alpha
    if c is not None and beta != 0:
        addend = np.broadcast_to(at_least_single(c), result.shape)
        result = result + (addend if beta == 1 else addend * beta)
    return result.astype(a.dtype, copy=False)


@operator("Einsum")
def einsum(*tensors: Array, equation: str) -> Array:
    # The search for an order of contraction pays only for large operands, and fails on empty ones.
    is_large = all(tensor.size > 256 for tensor in tensors)
    result = np.einsum(equation.replace(" ", ""), *map(at_least_single, tensors), optimize=is_large)
    return np.asarray(result).astype(tensors[0].dtype, copy=False)
