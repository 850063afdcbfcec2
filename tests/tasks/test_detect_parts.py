"""Tracking, tiles and masks, on boxes whose right answers are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ultra_infer as ui
from support.pictures import planted, red_finder
from ultra_infer.media.tiles import cut_into_tiles
from ultra_infer.tasks.detect.masks import MaskPatch, Masks, decode_run_lengths
from ultra_infer.tasks.detect.result import Detections
from ultra_infer.tasks.detect.tiling import join_views
from ultra_infer.tasks.detect.tracking import Tracker


def found(*boxes, classes=None, **more):
    classes = classes or [0] * len(boxes)
    return Detections([list(box) for box in boxes], [0.9] * len(boxes), classes, list(map(str, classes)), **more)


def square(x, y=0, side=40):
    return (x, y, x + side, y + side)


def test_objects_that_cross_keep_their_ids_whatever_their_order():
    tracker = Tracker(patience=5)
    noise = np.random.default_rng(0)
    for step in range(40):
        boxes = [square(8 * step + noise.normal(), 0), square(310 - 8 * step + noise.normal(), 6)]
        order = -1 if step % 2 else 1
        assert tracker(found(*boxes[::order])).track_ids[::order] == [1, 2]


@pytest.mark.parametrize(("hidden_for", "expected"), [(5, 1), (6, 2)])
def test_a_hidden_object_keeps_its_id_for_as_long_as_the_patience(hidden_for, expected):
    tracker = Tracker(patience=5)
    for step in range(5):
        tracker(found(square(20 * step)))
    for _ in range(hidden_for):
        assert tracker(found()).track_ids == []
    assert tracker(found(square(20 * (5 + hidden_for)))).track_ids == [expected]


def test_a_fast_object_and_one_whose_class_flickers_keep_their_ids():
    tracker = Tracker(patience=5)
    for step in range(8):
        assert tracker(found(square(45 * step), square(0, 200), classes=[0, 1 + step % 2])).track_ids == [1, 2]


@given(st.tuples(st.integers(1, 300), st.integers(1, 300)), st.integers(32, 120), st.integers(0, 20))
def test_the_cores_of_tiles_cover_a_picture_once_and_keep_away_from_inner_edges(size, side, overlap):
    covered = np.zeros(size, int)
    for tile in cut_into_tiles(size, side, overlap):
        left, top, right, bottom = tile.core
        covered[left:right, top:bottom] += 1
        for edge, core_edge, border in zip(tile.box, tile.core, (0, 0, *size), strict=True):
            assert edge == border == core_edge or abs(edge - core_edge) >= overlap // 2
    assert (covered == 1).all()


def test_tiles_find_an_object_that_is_lost_in_the_whole_picture(tmp_path):
    box = (2051, 1101, 2054, 1104)  # It lies between the pixels that shrinking keeps, and where two tiles overlap.
    with ui.load(red_finder(tmp_path / "m.onnx", "yolov8"), task="detect") as model:
        picture = planted((6400, 1280), box)
        assert model.predict(picture).boxes == []
        assert model.predict(picture, tile_size=640).boxes == [pytest.approx(box, abs=0.5)]

        large = (300, 100, 1900, 900)
        assert model.batch_predict([planted((2560, 1280), large)], tile_size=640)[0].boxes == [
            pytest.approx(large, abs=4)
        ]
        with pytest.raises(ui.InputError, match="the limit is 1,024"):
            model.predict(picture, tile_size=32)


def test_a_tiles_masks_and_keypoints_move_with_its_boxes():
    def masks(*patches):
        return Masks(patches, (100, 100))

    in_tile = found(
        (10, 20, 12, 21), masks=masks(MaskPatch(10, 20, np.ones((1, 2), bool))), keypoints=[[[11, 20, 0.7]]]
    )
    nothing = found(masks=masks(), keypoints=[])
    joined = join_views([(0, 0, 300, 200), (200, 100, 300, 200)], [nothing, in_tile], (300, 200), 10)
    assert (joined.boxes, joined.keypoints) == ([[210, 120, 212, 121]], [[[211, 120, 0.7]]])
    assert joined.masks[0].shape == (200, 300) and np.argwhere(joined.masks[0]).tolist() == [[120, 210], [120, 211]]


def test_run_lengths_are_those_that_pycocotools_writes():
    masks = Masks([MaskPatch(1, 0, np.ones((40, 2), bool)), MaskPatch(3, 39, np.ones((1, 1), bool))], (4, 40))
    assert masks.run_lengths() == [{"size": [40, 4], "counts": "X1`2X1"}, {"size": [40, 4], "counts": "o41"}]


@given(
    arrays(bool, st.tuples(st.integers(1, 40), st.integers(1, 6))),
    st.integers(0, 2),
    st.integers(0, 2),
    st.integers(0, 1),
)
def test_a_mask_survives_its_run_lengths(pixels, left, top, margin):
    masks = Masks([MaskPatch(left, top, pixels)], (left + pixels.shape[1] + margin, top + len(pixels) + margin))
    assert (decode_run_lengths(masks.run_lengths()[0]) == masks[0]).all()
