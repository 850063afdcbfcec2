"""Joining what a detector finds in a picture's tiles, and in the whole picture, into one list of objects."""

from collections.abc import Sequence

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.media.steps import Box
from ultra_infer.tasks.detect.boxes import areas_of, intersection_over_union, intersections_of
from ultra_infer.tasks.detect.result import Detections, gathered, moved

_EDGE_SHARE = 0.01
"""A box that comes this close to an edge of its tile, as a share of the tile's side, may have been cut there."""
_SAME_OBJECT_IOU = 0.5
_FRAGMENT_COVERAGE = 0.5


def join_views(
    views: Sequence[Box], results: Sequence[Detections], size: tuple[int, int], max_objects: int
) -> Detections:
    """Return the objects of a picture of (width, height), given those in each of some parts of it.

    An object that several views have is kept once. One that a tile's edge has cut is dropped if another view has more
    of it. Within one view nothing is dropped, since the detector has done that.
    """
    parts = [moved(result, left, top, size) for result, (left, top, _, _) in zip(results, views, strict=True)]
    boxes = np.reshape([box for part in parts for box in part.boxes], (-1, 4))
    scores = np.array([score for part in parts for score in part.scores])
    classes = np.array([class_id for part in parts for class_id in part.label_ids])
    view_ids = np.repeat(np.arange(len(parts)), [len(part.boxes) for part in parts])
    is_cut = _touch_an_inner_edge(boxes, np.array(views)[view_ids], size)
    is_from_whole = np.array([view == (0, 0, *size) for view in views])[view_ids]
    areas = areas_of(boxes)

    # A tile has more pixels of an object than the whole picture has, so its box wins. Fragments come last.
    remaining = np.lexsort((np.where(is_cut, -areas, -scores), is_from_whole, is_cut))
    kept = []
    while len(remaining):
        best, others = remaining[0], remaining[1:]
        kept.append(best)
        may_be_same = (classes[others] == classes[best]) & (view_ids[others] != view_ids[best])
        is_double = intersection_over_union(boxes[best], boxes[others]) > _SAME_OBJECT_IOU
        is_covered = intersections_of(boxes[best], boxes[others]) > _FRAGMENT_COVERAGE * areas[others]
        remaining = others[~(may_be_same & (is_double | (is_cut[others] & is_covered)))]

    best_first = sorted(kept, key=lambda index: -scores[index])
    return gathered(parts, best_first[:max_objects])


def _touch_an_inner_edge(boxes: Array, views: Array, size: tuple[int, int]) -> Array:
    """Tell for each box whether it reaches an edge of its view that is not also an edge of the picture."""
    margins = _EDGE_SHARE * np.tile(views[:, 2:] - views[:, :2], 2)
    distances = (boxes - views) * (1, 1, -1, -1)
    is_inner_edge = views != (0, 0, *size)
    return np.asarray(((distances < margins) & is_inner_edge).any(1))
