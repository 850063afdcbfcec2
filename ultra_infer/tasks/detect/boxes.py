"""Overlaps between boxes. A box is (x1, y1, x2, y2)."""

import numpy as np

from ultra_infer.ir.tensor import Array

_MIN_UNION = 1e-9
"""This keeps two boxes without an area from dividing by zero."""


def areas_of(boxes: Array) -> Array:
    """Return the area of a box, or of each row of boxes."""
    return np.asarray((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1]))


def intersections_of(box: Array, others: Array) -> Array:
    """Return the area that one box shares with each row of `others`."""
    widths = np.minimum(box[2], others[:, 2]) - np.maximum(box[0], others[:, 0])
    heights = np.minimum(box[3], others[:, 3]) - np.maximum(box[1], others[:, 1])
    return np.asarray(np.maximum(widths, 0) * np.maximum(heights, 0))


def intersection_over_union(box: Array, others: Array) -> Array:
    """Return the IoU of one box with each row of `others`."""
    intersections = intersections_of(box, others)
    unions = areas_of(box) + areas_of(others) - intersections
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


def corners_of(oriented_boxes: Array) -> Array:
    """Return [boxes, 4, (x, y)] for rows of (centre x, centre y, width, height, angle in radians)."""
    cosines = np.cos(oriented_boxes[:, 4])
    sines = np.sin(oriented_boxes[:, 4])
    along = np.stack([cosines, sines], 1) * oriented_boxes[:, 2:3] / 2
    across = np.stack([-sines, cosines], 1) * oriented_boxes[:, 3:4] / 2
    offsets = np.stack([along + across, along - across, -along - across, -along + across], 1)
    return np.asarray(oriented_boxes[:, None, :2] + offsets)


def oriented_suppression(oriented_boxes: Array, classes: Array, iou_threshold: float, max_boxes: int) -> list[int]:
    """Do as `non_maximum_suppression` does, for rows of (centre x, centre y, width, height, angle).

    This is Fast NMS (Bolya et al., 2019), as Ultralytics applies it: a box that is dropped still drops worse ones.
    """
    centres = oriented_boxes[:, :2].astype(np.float64)
    covariances = _covariances(oriented_boxes.astype(np.float64))
    kept: list[int] = []
    for index in range(len(oriented_boxes)):
        better = np.flatnonzero(classes[:index] == classes[index])
        overlaps = _probabilistic_iou(centres[better] - centres[index], covariances[index], covariances[better])
        if not (overlaps > iou_threshold).any():
            kept.append(index)
        if len(kept) == max_boxes:
            break
    return kept


def _covariances(oriented_boxes: Array) -> Array:
    """Return the (xx, yy, xy) of a point that is drawn evenly from each box."""
    along, across = (oriented_boxes[:, 2:4] ** 2 / 12).T
    cosines = np.cos(oriented_boxes[:, 4])
    sines = np.sin(oriented_boxes[:, 4])
    xx = along * cosines**2 + across * sines**2
    yy = along * sines**2 + across * cosines**2
    return np.stack([xx, yy, (along - across) * cosines * sines], 1)


def _probabilistic_iou(shifts: Array, covariance: Array, other_covariances: Array) -> Array:
    """Return ProbIoU (Llerena et al., 2021), which is 1 minus the Hellinger distance of two boxes as Gaussians."""

    def determinant(covariances: Array) -> Array:
        return np.asarray(np.maximum(covariances[..., 0] * covariances[..., 1] - covariances[..., 2] ** 2, _MIN_UNION))

    mean = (covariance + other_covariances) / 2
    xx, yy, xy = mean.T
    dx, dy = shifts.T
    squared_distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / determinant(mean)
    shape_ratio = determinant(mean) / np.sqrt(determinant(covariance) * determinant(other_covariances))
    bhattacharyya = np.maximum(squared_distance / 8 + np.log(shape_ratio) / 2, 0)
    return np.asarray(1 - np.sqrt(1 - np.exp(-bhattacharyya)))
