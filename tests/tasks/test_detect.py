import threading

import pytest
import yaml
from PIL import Image

import ultra_infer as ui
from support.pictures import planted, red_finder

NAMES = {"names": "{0: 'nut', 1: 'bolt', 2: 'gear'}", "imgsz": "[640, 640]", "task": "detect"}
WIDE, TALL = ((1000, 400), (700, 50, 900, 300)), ((300, 900), (20, 600, 250, 880))
PADDLE = {
    "draw_threshold": 0.5,
    "Preprocess": [
        {"type": "Resize", "target_size": [640, 640], "keep_ratio": False, "interp": 2},
        {"type": "NormalizeImage", "mean": [0, 0, 0], "std": [1, 1, 1], "norm_type": "none"},
        {"type": "Permute"},
    ],
    "label_list": ["nut", "bolt", "gear"],
}


def detector(folder, layout, **settings):
    if layout != "paddle":
        return ui.load(red_finder(folder / "best.onnx", layout, NAMES), **settings)
    red_finder(folder / "inference.onnx", layout)
    (folder / "inference.yml").write_text(yaml.safe_dump(PADDLE))
    return ui.load(folder, **settings)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end_to_end", "paddle"])
def test_planted_boxes_come_back_in_the_photos_pixels(tmp_path, engine, layout):
    with detector(tmp_path, layout, backend=engine) as task:
        wide, nothing, tall = task.batch_predict([planted(*WIDE), planted(*WIDE, "blue"), planted(*TALL)])
    for result, (_, box) in ((wide, WIDE), (tall, TALL)):
        assert (result.labels, result.label_ids, result.scores) == (["bolt"], [1], [pytest.approx(0.9)])
        assert result.boxes[0] == pytest.approx(box, abs=1)
    assert nothing.to_dict() == {"boxes": [], "scores": [], "label_ids": [], "labels": []}


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "end_to_end"])
def test_a_model_without_metadata_needs_only_its_task(tmp_path, layout):
    with ui.load(red_finder(tmp_path / "m.onnx", layout), task="detect") as task:
        assert task.predict(planted(*WIDE)).labels == ["1"]


def test_the_thresholds_are_the_users(tmp_path):
    with detector(tmp_path, "yolov8", options={"iou_threshold": 1}) as task:
        assert len(task.predict(planted(*WIDE)).boxes) == 3
    with detector(tmp_path, "yolov8", options={"score_threshold": 0.95}) as task:
        assert task.predict(planted(*WIDE)).boxes == []


@pytest.mark.parametrize("reduce_jpeg", [False, True])
def test_a_rotated_phone_photo_has_upright_boxes(tmp_path, reduce_jpeg):
    exif, box = Image.Exif(), (2000, 200, 3600, 1400)
    exif[0x0112] = 6
    planted((4000, 2000), box).rotate(90, expand=True).save(tmp_path / "phone.jpg", exif=exif)
    with detector(tmp_path, "yolov8", options={"reduce_jpeg": reduce_jpeg}) as task:
        result = task.predict(tmp_path / "phone.jpg")
    assert result.boxes[0] == pytest.approx(box, abs=4000 / 640)
    drawn = result.draw(tmp_path / "phone.jpg")
    assert drawn.size == (4000, 2000) and drawn.getpixel((2800, 1400))[2] == 255


def test_labels_that_fit_no_layout_are_refused(tmp_path):
    with (
        detector(tmp_path, "yolov8", labels=["a", "b"]) as task,
        pytest.raises(ui.ConfigError, match="2 labels fits no"),
    ):
        task.predict(planted(*WIDE))


def test_a_pose_model_is_not_read_as_boxes(tmp_path):
    path = red_finder(tmp_path / "m.onnx", "yolov8", NAMES | {"task": "pose"})
    assert ui.load(path, task="tensor").task == "tensor"
    with pytest.raises(ui.UnsupportedError, match="pose model's metadata has no kpt_shape"):
        ui.load(path)


def test_a_batch_runs_as_one_while_the_next_is_decoded(tmp_path):
    rows, third = [], threading.Event()

    class Late(type(tmp_path)):
        def __fspath__(self):
            third.set()
            return str(tmp_path / "wide.png")

    def observe(role, inputs, outputs):
        rows.append((len(inputs["image"]), third.wait(20)))

    planted(*WIDE).save(tmp_path / "wide.png")
    with detector(tmp_path, "yolov8", batch_size=2) as task, task._graphs.observing(observe):
        task.batch_predict([planted(*WIDE), planted(*TALL), Late(tmp_path / "wide.png")])
    assert rows == [(2, True), (1, True)]
