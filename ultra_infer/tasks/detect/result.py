"""What the `detect` task returns for a picture."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.media import drawing
from ultra_infer.media.image import ChannelOrder, ImageLike, read_image
from ultra_infer.tasks.detect.masks import MaskPatch, Masks

_LIST_FIELDS = ("boxes", "scores", "label_ids", "labels", "keypoints", "corners", "track_ids")
"""The fields that are a list with a value for each object, if they are not None."""

_VISIBLE_FROM_SCORE = 0.5
_BODY_KEYPOINTS = 17
_FACE = ((0, 1), (0, 2), (1, 3), (2, 4))
_TRUNK = ((5, 6), (5, 11), (6, 12), (11, 12))
_ARMS = ((5, 7), (7, 9), (6, 8), (8, 10))
_LEGS = ((11, 13), (13, 15), (12, 14), (14, 16))
_BODY_LINES = (*_FACE, *_TRUNK, *_ARMS, *_LEGS)
"""The pairs of COCO's keypoints for a person that are joined in a drawing."""


@dataclass(frozen=True)
class Detections:
    """The objects in a picture, best first. All coordinates are in the pixels of the upright picture."""

    boxes: list[list[float]]
    """Each is x1, y1, x2, y2. For an oriented box, it is the upright one around it."""
    scores: list[float]
    label_ids: list[int]
    labels: list[str]
    _channel_order: ChannelOrder = field(default="bgr", repr=False, compare=False)
    masks: Masks | None = None
    keypoints: list[list[list[float]]] | None = None
    """Each object's keypoints as (x, y), or as (x, y, score) if the model scores them."""
    corners: list[list[list[float]]] | None = None
    """The four corners of each oriented box as (x, y), in order around it. They may lie outside the picture."""
    track_ids: list[int] | None = None
    """A number for each object that stays with it from frame to frame."""

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data, with masks as run lengths. A field that is None is left out."""
        plain = {name: getattr(self, name) for name in _LIST_FIELDS if getattr(self, name) is not None}
        if self.masks is not None:
            plain["masks"] = self.masks.run_lengths()
        return plain

    def draw(self, image: ImageLike) -> Image.Image:
        """Return a copy of the image with each object drawn on it. Its colour follows its class, or else its track."""
        canvas = read_image(image, self._channel_order).copy()
        colour_ids = self.track_ids or self.label_ids
        if self.masks is not None:
            _, height, width = self.masks.shape
            if canvas.size != (width, height):
                raise InputError(f"the masks are {width} by {height}, and this picture is {canvas.size}")
            for patch, colour_id in zip(self.masks.patches[::-1], colour_ids[::-1], strict=True):
                drawing.shade_on(canvas, patch.pixels, (patch.left, patch.top), colour_id)

        upright_corners = [[[x1, y1], [x2, y1], [x2, y2], [x1, y2]] for x1, y1, x2, y2 in self.boxes]
        texts = [f"{name} {score:.2f}" for name, score in zip(self._names(), self.scores, strict=True)]
        drawing.outline_on(canvas, self.corners or upright_corners, texts, colour_ids)

        for points in self.keypoints or ():
            visible = {
                index: (x, y)
                for index, (x, y, *score) in enumerate(points)
                if min(score, default=1) >= _VISIBLE_FROM_SCORE
            }
            drawing.skeleton_on(canvas, visible, _BODY_LINES if len(points) == _BODY_KEYPOINTS else ())
        return canvas

    def __str__(self) -> str:
        lines = []
        for index, name in enumerate(self._names()):
            shape = np.rint(self.corners[index] if self.corners else self.boxes[index]).astype(int).tolist()
            line = f"{self.scores[index]:.4f}  {name}  {shape}"
            if self.masks is not None:
                line += f"  a mask of {np.count_nonzero(self.masks.patches[index].pixels):,} pixels"
            if self.keypoints is not None:
                line += f"  {len(self.keypoints[index])} keypoints"
            lines.append(line)
        return "\n".join(lines) or "nothing"

    def _names(self) -> list[str]:
        if self.track_ids is None:
            return self.labels
        return [f"{label} #{track_id}" for label, track_id in zip(self.labels, self.track_ids, strict=True)]


def moved(detections: Detections, left: int, top: int, picture_size: tuple[int, int]) -> Detections:
    """Return the objects of a tile in the coordinates of the picture that it was cut from at (left, top)."""

    def moved_points(objects: list[list[list[float]]] | None) -> list[list[list[float]]] | None:
        return objects and [[[x + left, y + top, *rest] for x, y, *rest in points] for points in objects]

    masks = detections.masks
    if masks is not None:
        masks = Masks((MaskPatch(one.left + left, one.top + top, one.pixels) for one in masks.patches), picture_size)
    return replace(
        detections,
        boxes=[[x1 + left, y1 + top, x2 + left, y2 + top] for x1, y1, x2, y2 in detections.boxes],
        masks=masks,
        keypoints=moved_points(detections.keypoints),
        corners=moved_points(detections.corners),
    )


def gathered(parts: Sequence[Detections], indexes: Sequence[int]) -> Detections:
    """Return some of the objects that several results for one picture have. The indexes count through all of them."""
    first = parts[0]
    changes: dict[str, Any] = {}
    for name in _LIST_FIELDS:
        if getattr(first, name) is not None:
            values = [value for part in parts for value in getattr(part, name)]
            changes[name] = [values[index] for index in indexes]
    if first.masks is not None:
        patches = [patch for part in parts if part.masks is not None for patch in part.masks.patches]
        _, height, width = first.masks.shape
        changes["masks"] = Masks((patches[index] for index in indexes), (width, height))
    return replace(first, **changes)
