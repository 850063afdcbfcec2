"""How `tune` compares two embeddings, of texts or of pictures."""

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.tuning import Metric, Tally


def lowest_cosine(items: str) -> Metric:
    """Return the metric that judges by the item whose vector is turned the furthest. `items` is what it calls them."""
    return Metric(
        description="1 minus the lowest cosine",
        limit=0.002,
        unit=items,
        compare=_cosine_distance,
        min_units=16,
        aggregate="worst",
    )


def _cosine_distance(got: Array, expected: Array) -> Tally:
    got = got.astype(np.float64)
    expected = expected.astype(np.float64)
    lengths = np.linalg.norm(got) * np.linalg.norm(expected)
    cosine = got @ expected / (lengths or 1)
    return float(np.maximum(1 - cosine, 0)), 1
