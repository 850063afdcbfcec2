"""Following objects through a video, so that each keeps one number.

Each track predicts its next box from its speed, as in SORT (Bewley et al., 2016). Boxes are paired with tracks by
their overlap, and those left over by the overlap of enlarged boxes, as in C-BIoU (Yang et al., 2023). The looks of an
object play no part.
"""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np

from ultra_infer.ir.tensor import Array
from ultra_infer.tasks.detect.boxes import intersection_over_union
from ultra_infer.tasks.detect.result import Detections

_SPEED_GAIN = 0.3
"""How far one frame moves a settled track's speed towards what that frame has shown."""


@dataclass(frozen=True)
class _Round:
    """One attempt at pairing the tracks and the boxes that are still unpaired."""

    margin: float
    """Both boxes are enlarged on each side by this share of their size."""
    min_overlap: float
    same_class: bool


_ROUNDS = (
    _Round(margin=0.0, min_overlap=0.3, same_class=True),
    _Round(margin=0.0, min_overlap=0.6, same_class=False),  # A detector may call a van a car in one frame.
    _Round(margin=0.5, min_overlap=0.15, same_class=True),
)


@dataclass
class _Track:
    id: int
    box: Array
    """Where it was last seen."""
    class_id: int
    speed: Array = field(default_factory=lambda: np.zeros(2))
    """How far its centre moves in a frame."""
    sightings: int = 1
    frames_since_seen: int = 0

    def expected_box(self) -> Array:
        return np.asarray(self.box + np.tile(self.speed, 2) * self.frames_since_seen)

    def see(self, box: Array, class_id: int) -> None:
        """Move the track to a box of the present frame."""
        shift = (box - self.box).reshape(2, 2).mean(0)
        gain = max(_SPEED_GAIN, 1 / self.sightings)
        self.speed = self.speed + gain * (shift / self.frames_since_seen - self.speed)
        self.box = box
        self.class_id = class_id
        self.sightings += 1
        self.frames_since_seen = 0


class Tracker:
    """Numbers the objects of one video from 1. A track that is unseen for more than `patience` frames ends."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._tracks: list[_Track] = []
        self._new_ids = itertools.count(1)

    def __call__(self, detections: Detections) -> Detections:
        """Return the next frame's objects with their `track_ids`."""
        boxes = np.reshape(detections.boxes, (-1, 4)).astype(np.float64)
        classes = np.array(detections.label_ids)
        self._tracks = [track for track in self._tracks if track.frames_since_seen <= self._patience]
        for track in self._tracks:
            track.frames_since_seen += 1

        track_by_box: dict[int, _Track] = {}
        for pairing_round in _ROUNDS:
            self._pair(boxes, classes, pairing_round, track_by_box)
        for index, class_id in enumerate(detections.label_ids):
            if index not in track_by_box:
                track_by_box[index] = _Track(next(self._new_ids), boxes[index], class_id)
                self._tracks.append(track_by_box[index])
        return replace(detections, track_ids=[track_by_box[index].id for index in range(len(boxes))])

    def _pair(self, boxes: Array, classes: Array, pairing_round: _Round, track_by_box: dict[int, _Track]) -> None:
        """Pair unpaired tracks and boxes, from the pair with the most overlap on, and add them to `track_by_box`."""
        if len(track_by_box) == len(boxes):
            return
        enlarged_boxes = _enlarged(boxes, pairing_round.margin)
        pairs = []
        for track in self._tracks:
            if track.frames_since_seen:
                overlaps = intersection_over_union(
                    _enlarged(track.expected_box(), pairing_round.margin), enlarged_boxes
                )
                if pairing_round.same_class:
                    overlaps = overlaps * (classes == track.class_id)
                pairs += [(overlaps[at], int(at), track) for at in np.flatnonzero(overlaps > pairing_round.min_overlap)]

        for _, index, track in sorted(pairs, key=lambda pair: -pair[0]):
            if track.frames_since_seen and index not in track_by_box:
                track.see(boxes[index], int(classes[index]))
                track_by_box[index] = track


def _enlarged(boxes: Array, margin: float) -> Array:
    growth = (boxes[..., 2:] - boxes[..., :2]) * margin
    return np.concatenate([boxes[..., :2] - growth, boxes[..., 2:] + growth], -1)
