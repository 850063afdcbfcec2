"""Orthogonal matrices that spread a vector's outliers over its other features, as in QuaRot (Ashkboos et al., 2024).

Rotating both factors leaves a product as it is: x Wᵀ = (x Q)(W Q)ᵀ. After that no feature is much larger than the rest,
so one scale serves a whole row of weights or a whole token, and an engine can use its plain integer product.
"""

import hashlib
import math

import numpy as np

from ultra_infer.graph.builder import GraphBuilder
from ultra_infer.ir.tensor import Array

_LARGEST_GROUP = 64
_SMALLEST_GROUP = 16
_VALUES_PER_CHUNK = 2**17
"""How many values are rotated at a time, so that the temporary arrays stay in the CPU's cache."""
_KEEP = 0
"""In the shape of a Reshape, this leaves a dimension as it is."""


def can_rotate(width: int) -> bool:
    """Return whether vectors of this width divide into groups that are large enough to spread an outlier."""
    return width % _SMALLEST_GROUP == 0


class GroupRotation:
    """Mixes each group of up to 64 neighbouring features by a Hadamard matrix. It costs a graph one small product."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._group = math.gcd(width, _LARGEST_GROUP)
        self._groups = width // self._group
        self._within_groups = _signs(self._group)[:, None] * _hadamard(self._group)

    def rotate(self, rows: Array) -> Array:
        """Return a matrix with each row rotated. Computing in float64 gives the same bytes on every machine."""
        rotated = np.empty(rows.shape, np.float32)
        rows_per_chunk = max(_VALUES_PER_CHUNK // self.width, 1)
        for start in range(0, len(rows), rows_per_chunk):
            chunk = slice(start, start + rows_per_chunk)
            rotated[chunk] = self._rotate_chunk(rows[chunk].astype(np.float64, order="C")).reshape(-1, self.width)
        return rotated

    def write(self, g: GraphBuilder, x: str, rank: int = 3) -> str:
        """Write and return the rotation of the last axis of `x`, which has `rank` axes."""
        mixed = g.op("MatMul", self._write_groups(g, x, rank), np.float32(self._within_groups))
        return self._write_vectors(g, mixed, rank)

    def write_inverse(self, g: GraphBuilder, x: str, rank: int = 3) -> str:
        """Write and return what `x` was before it was rotated."""
        mixed = g.op("MatMul", self._write_groups(g, x, rank), np.float32(self._within_groups.T))
        return self._write_vectors(g, mixed, rank)

    def _rotate_chunk(self, rows: Array) -> Array:
        mixed: Array = rows.reshape(-1, self._group) @ self._within_groups
        return mixed

    def _write_groups(self, g: GraphBuilder, x: str, rank: int) -> str:
        return g.op("Reshape", x, [_KEEP] * (rank - 1) + [self._groups, self._group])

    def _write_vectors(self, g: GraphBuilder, groups: str, rank: int) -> str:
        return g.op("Reshape", groups, [_KEEP] * (rank - 1) + [self.width])


class FullRotation(GroupRotation):
    """Also mixes the groups with each other, after which a vector's features are close to normally distributed.

    A language model needs that for the few tokens in which one feature is thousands of times as large as the rest.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._across_groups = _hartley(self._groups) * _signs(self._groups)

    def write(self, g: GraphBuilder, x: str, rank: int = 3) -> str:
        mixed = g.op("MatMul", self._write_groups(g, x, rank), np.float32(self._within_groups))
        return self._write_vectors(g, g.op("MatMul", np.float32(self._across_groups), mixed), rank)

    def write_inverse(self, g: GraphBuilder, x: str, rank: int = 3) -> str:
        groups = g.op("MatMul", np.float32(self._across_groups.T), self._write_groups(g, x, rank))
        return self._write_vectors(g, g.op("MatMul", groups, np.float32(self._within_groups.T)), rank)

    def _rotate_chunk(self, rows: Array) -> Array:
        groups = super()._rotate_chunk(rows).reshape(-1, self._groups, self._group)
        mixed: Array = self._across_groups @ groups
        return mixed


def _hadamard(size: int) -> Array:
    """Return Sylvester's orthonormal Hadamard matrix, whose size is a power of two."""
    matrix: Array = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / math.sqrt(size)


def _hartley(size: int) -> Array:
    """Return the matrix of the Hartley transform. It is orthonormal, and exists for every size."""
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    matrix: Array = np.round(np.cos(angles) + np.sin(angles), 12) / math.sqrt(size)
    return matrix


def _signs(count: int) -> Array:
    """Return ones with signs that look random, and are always the same.

    Without them, a Hadamard matrix would turn a constant vector into a single large feature.
    """
    random_bytes = np.frombuffer(hashlib.shake_128(str(count).encode()).digest(count), np.uint8)
    return np.where(random_bytes % 2, 1.0, -1.0)
