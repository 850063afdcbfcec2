"""A learned bias on attention's scores for each distance between two tokens (Raffel et al., 2020)."""

import math

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.nn.name_scope import NameScope


class RelativePositionBias:
    """A table with a value for each head and each bucket of distances. Making it adds the table to the graph.

    Near distances have a bucket each, and farther ones share buckets that widen up to `max_distance`. If it is
    `bidirectional`, half of the buckets are for the keys that come after the query.
    """

    def __init__(self, scope: NameScope, *, heads: int, buckets: int, max_distance: int, bidirectional: bool) -> None:
        self._scope = scope
        self._max_distance = max_distance
        offsets = np.arange(-max_distance, max_distance + 1)
        if bidirectional:
            half = buckets // 2
            bucket_by_offset = _bucket_of(np.abs(offsets), half, max_distance) + half * (offsets > 0)
        else:
            bucket_by_offset = _bucket_of(np.maximum(-offsets, 0), buckets, max_distance)
        by_offset = scope.read("weight", buckets, heads)[bucket_by_offset]
        self._table = scope.weight("weight", np.ascontiguousarray(by_offset.T))

    def __call__(self, query_positions: str, key_positions: str) -> str:
        """Return the bias, [batch, heads, queries, keys], for positions of [batch, queries] and [batch, keys]."""
        op = self._scope.op
        offsets = op("Sub", op("Unsqueeze", key_positions, [1]), op("Unsqueeze", query_positions, [2]))
        clipped = op("Min", op("Max", offsets, -self._max_distance), self._max_distance)
        by_head = op("Gather", self._table, op("Add", clipped, self._max_distance), axis=1)
        return op("Transpose", by_head, perm=[1, 0, 2, 3])


def _bucket_of(distances: Array, buckets: int, max_distance: int) -> Array:
    """Return each distance's bucket. It is computed in float32, as in training, since some lie on a bucket's edge."""
    exact = buckets // 2
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    logarithms = np.log(ratios.astype(np.float64)).astype(np.float32)
    steps = logarithms / np.float32(math.log(max_distance / exact)) * np.float32(buckets - exact)
    return np.where(distances < exact, distances, np.minimum(exact + steps.astype(np.int64), buckets - 1))
