"""Overlaps between boxes. A box is (x1, y1, x2, y2)."""

import numpy as np

from ultra_infer.ir.tensor import Array

_MIN_UNION = 1e-9
"""This keeps two boxes without an area from dividing by zero."""


def intersection_over_union(box: Array, others: Array) -> Array:
    """Return the IoU of one box with each row of `others`."""
    top_lefts = np.maximum(box[:2], others[:, :2])
    bottom_rights = np.minimum(box[2:], others[:, 2:])
    intersections = (bottom_rights - top_lefts).clip(0).prod(1)

    area = (box[2:] - box[:2]).prod()
    other_areas = (others[:, 2:] - others[:, :2]).prod(1)
    unions = area + other_areas - intersections
    return np.asarray(intersections / np.maximum(unions, _MIN_UNION))


def non_maximum_suppression(boxes: Array, classes: Array, iou_threshold: float, max_boxes: int) -> list[int]:
    """Return the indexes of at most `max_boxes` boxes to keep. The boxes must be sorted best first.

    A box is dropped if its IoU with a kept box of the same class is above `iou_threshold`.
    """
    kept: list[int] = []
    remaining = np.arange(len(boxes))
    while len(remaining) and len(kept) < max_boxes:
        best = remaining[0]
        kept.append(best)

        others = remaining[1:]
        is_other_class = classes[others] != classes[best]
        is_apart = intersection_over_union(boxes[best], boxes[others]) <= iou_threshold
        remaining = others[is_other_class | is_apart]
    return kept
