"""What a YOLO gives for each box beside its class: a mask's coefficients, keypoints, or an angle.

They follow the scores in the first output. Once they are split off, the rest is read in one of the usual layouts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ultra_infer.base.errors import ModelError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.sources import ultralytics

_PROTOTYPE_AXES = 3
_USUAL_PROTOTYPES = 32


@dataclass(frozen=True)
class ExtraValues:
    """The extra values of all boxes of one picture. Those that the model lacks are None."""

    coefficients: Array | None = None
    """[boxes, prototypes]."""
    prototypes: Array | None = None
    """[prototypes, height, width], which cover the model's input."""
    keypoints: Array | None = None
    """[boxes, keypoints, 2 or 3], in the input's pixels."""
    oriented_boxes: Array | None = None
    """[boxes, (centre x, centre y, width, height, angle)], in the input's pixels."""

    def keypoints_in_picture(self, indexes: Array, placement: Placement) -> list[list[list[float]]] | None:
        """Return the keypoints of some boxes in the picture's pixels. One that lies outside moves to the edge."""
        if self.keypoints is None:
            return None
        keypoints = self.keypoints[indexes].astype(np.float64)
        keypoints[..., :2] = placement.points_to_picture(keypoints[..., :2]).clip(0, placement.picture)
        plain: list[list[list[float]]] = keypoints.tolist()
        return plain


def has_prototypes(outputs: Sequence[Array]) -> bool:
    """Tell whether a picture's outputs are a matrix of boxes, and maps that masks are made of."""
    return len(outputs) == 2 and outputs[0].ndim == 2 and outputs[1].ndim == _PROTOTYPE_AXES


def split_off(
    outputs: Sequence[Array], export: ultralytics.UltralyticsExport, boxes_are_rows: bool
) -> tuple[list[Array], ExtraValues]:
    """Return a picture's outputs without the extra values, and those values."""
    count = _value_count(outputs, export)
    if not count:
        return list(outputs), ExtraValues()
    rows = outputs[0] if boxes_are_rows else outputs[0].T
    if rows.ndim != 2 or rows.shape[1] <= count + 4:
        raise ModelError(f"an output of {list(outputs[0].shape)} has no room for {count} more values for each box")

    values = rows[:, -count:]
    plain_outputs = [rows[:, :-count] if boxes_are_rows else rows[:, :-count].T]
    if export.kind == ultralytics.ORIENTED_BOXES:
        return plain_outputs, ExtraValues(oriented_boxes=np.concatenate([rows[:, :4], values], 1))
    if export.kind == ultralytics.KEYPOINTS and export.keypoint_shape:
        return plain_outputs, ExtraValues(keypoints=values.reshape(len(values), *export.keypoint_shape))
    return plain_outputs, ExtraValues(coefficients=values, prototypes=outputs[1])


def _value_count(outputs: Sequence[Array], export: ultralytics.UltralyticsExport) -> int:
    if export.kind == ultralytics.ORIENTED_BOXES:
        return 1
    if export.kind == ultralytics.KEYPOINTS:
        return math.prod(export.keypoint_shape or ())
    if has_prototypes(outputs) and (export.kind == ultralytics.INSTANCE_MASKS or _has_unstated_masks(outputs, export)):
        return len(outputs[1])
    if export.kind == ultralytics.INSTANCE_MASKS:
        raise ModelError("the model's metadata promises masks, and it has no second output with their prototypes")
    return 0


def _has_unstated_masks(outputs: Sequence[Array], export: ultralytics.UltralyticsExport) -> bool:
    """Tell whether a model that states no task has YOLO's prototypes, and not some other map, as its second output."""
    return export.kind is None and len(outputs[1]) == _USUAL_PROTOTYPES
