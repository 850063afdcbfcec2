"""Each kind of export against Ultralytics' own predictions on the same file."""

import json

import numpy as np
import pytest
from PIL import Image

import support
import ultra_infer as ui
from support import yolos

pytestmark = [
    pytest.mark.vision,
    pytest.mark.filterwarnings(support.TIES_ON_OPENVINO, "ignore:openvino may differ.*integers in 32 bits"),
]

AS_ULTRALYTICS = {"iou_threshold": 0.7}
WITH_NMS = {"nms": True}
WITHOUT_NMS = {"nms": False}
"""A model that has a head which needs none gets that head."""
DYNAMIC = {"dynamic": True}
EXPORTS = {
    "boxes": ("yolo11n", {}),
    "boxes-of-two-classes-dynamic": ("yolov8n", DYNAMIC | {"names": {0: "nut", 1: "bolt"}}),
    "boxes-nms-static-batch": ("yolov8n", WITH_NMS | {"batch": 2, "size": (128, 192)}),
    "boxes-nms-dynamic-batch": ("yolov8n", WITH_NMS | DYNAMIC | {"batch": 4}),
    "boxes-end-to-end": ("yolo26n", WITHOUT_NMS),
    "boxes-grey": ("yolov8n", {"channels": 1}),
    "masks": ("yolo11n-seg", {}),
    "masks-nms-dynamic": ("yolov8n-seg", WITH_NMS | DYNAMIC | {"batch": 2}),
    "masks-end-to-end": ("yolo26n-seg", WITHOUT_NMS),
    "pose-dynamic": ("yolo11n-pose", DYNAMIC | {"names": {0: "person"}}),
    "pose-nms": ("yolov8n-pose", WITH_NMS),
    "pose-end-to-end": ("yolo26n-pose", WITHOUT_NMS),
    "oriented": ("yolo11n-obb", {}),
    "oriented-nms-dynamic": ("yolov8n-obb", WITH_NMS | DYNAMIC | {"batch": 2}),
    "oriented-end-to-end": ("yolo26n-obb", WITHOUT_NMS),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A wide, a tall and a square photo, and one that is smaller than the model's input."""
    folder = tmp_path_factory.mktemp("photos")
    support.photo("coffee").save(folder / "1.png")
    support.photo("chelsea").crop((100, 0, 301, 300)).save(folder / "2.png")
    support.photo("astronaut").save(folder / "3.png")
    support.photo("rocket").resize((131, 87)).save(folder / "4.png")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    made = {}

    def export(name):
        if name not in made:
            design, arguments = EXPORTS[name]
            made[name] = yolos.exported(tmp_path_factory.mktemp(name), design, **arguments)
        return made[name]

    return export


def theirs(path, photo, **arguments):
    model = yolos.import_ultralytics().YOLO(path)
    if "dynamic" in str(path):  # It would take 640, whatever size the model was exported for.
        arguments["imgsz"] = 160
    return model.predict([str(photo)] * (2 if "static-batch" in str(path) else 1), retina_masks=True, **arguments)[0]


def tolerance_in_pixels(expected):
    """Rounding scales a picture's two sides a little differently. Ultralytics then ignores a box's angle."""
    return 0.1 if expected.obb is None else 0.003 * float(expected.obb.xywhr[:, 2:4].max())


def paired(got, expected):
    """Return, for each object that Ultralytics shows in the picture, its index there and in our result."""
    their_objects = expected.boxes if expected.obb is None else expected.obb
    height, width = expected.orig_shape
    boxes = their_objects.xyxy.numpy().clip(0, [width, height] * 2)
    visible = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(1))

    our_rows = np.column_stack([np.reshape(got.boxes, (-1, 4)), np.multiply(got.scores, 100), got.label_ids])
    their_rows = np.column_stack([boxes, their_objects.conf.numpy() * 100, their_objects.cls.numpy()])
    pairs = [(index, int(np.abs(our_rows - their_rows[index]).sum(1).argmin())) for index in visible]
    assert len(got.boxes) == len({ours for _, ours in pairs}) == len(pairs)
    for index, ours in pairs:
        assert got.boxes[ours] == pytest.approx(boxes[index].tolist(), abs=tolerance_in_pixels(expected))
        assert got.scores[ours] == pytest.approx(float(their_objects.conf[index]), abs=1e-3)
        assert got.labels[ours] == expected.names[int(their_objects.cls[index])]
    return pairs


@pytest.mark.parametrize("name", EXPORTS)
def test_objects_are_those_of_ultralytics(name, export, photos, tmp_path):
    if "grey" in name:  # Libraries differ in how they make a colour grey.
        for photo in photos:
            Image.open(photo).convert("L").save(tmp_path / photo.name)
        photos = sorted(tmp_path.iterdir())
    expected_results = [theirs(export(name), photo) for photo in photos]
    for engine in support.ENGINES:
        with ui.load(export(name), backend=engine, options=AS_ULTRALYTICS) as model:
            results = model.batch_predict(photos)
        assert sum(len(result.boxes) for result in results) >= 8
        for got, expected in zip(results, expected_results, strict=True):
            check_objects(name, got, expected)


def check_objects(name, got, expected):
    pairs = paired(got, expected)
    for index, ours in pairs:
        if "pose" in name:
            np.testing.assert_allclose(got.keypoints[ours], expected.keypoints.data[index], atol=0.2)
        if "oriented" in name:
            np.testing.assert_allclose(
                got.corners[ours], expected.obb.xyxyxyxy[index], atol=tolerance_in_pixels(expected)
            )
    if "masks" in name and pairs:
        our_masks = np.asarray(got.masks)[[ours for _, ours in pairs]]
        their_masks = expected.masks.data.numpy().astype(bool)[[index for index, _ in pairs]]
        assert (our_masks & their_masks).sum() / (our_masks | their_masks).sum() > 0.999
    kinds = {"masks": got.masks, "pose": got.keypoints, "oriented": got.corners}
    assert [kind for kind, value in kinds.items() if value is not None] == [kind for kind in kinds if kind in name]


def test_a_graph_with_nms_for_four_pictures_takes_eight(export, photos):
    with ui.load(export("boxes-nms-dynamic-batch"), batch_size=8) as model:
        alone = model.predict(photos[0])
        assert alone.boxes
        for result in model.batch_predict([photos[0]] * 8):
            np.testing.assert_allclose(result.boxes, alone.boxes, atol=0.01)


def test_an_openvino_folder_gives_the_objects_of_the_onnx_file(export, photos, tmp_path):
    design, arguments = EXPORTS["pose-dynamic"]
    folder = yolos.exported(tmp_path, design, **arguments | {"format": "openvino"})
    with ui.load(folder, precision="fp32") as model, ui.load(export("pose-dynamic")) as reference:
        got, expected = model.predict(photos[0]), reference.predict(photos[0])
    assert got.labels == expected.labels != []
    np.testing.assert_allclose(got.keypoints, expected.keypoints, atol=0.2)


def test_a_classifier_gives_the_scores_of_ultralytics(tmp_path, photos):
    path = yolos.exported(tmp_path, "yolo11n-cls", size=64)
    with ui.load(path) as model:
        for photo in photos:
            got = model.predict(photo)
            expected = theirs(path, photo)
            assert got.labels == [expected.names[index] for index in expected.probs.top5]
            assert got.scores == pytest.approx(expected.probs.top5conf.tolist(), abs=1e-4)


def test_a_semantic_model_gives_the_map_of_ultralytics(tmp_path, photos):
    path = yolos.exported(tmp_path, "yolo26n-sem")
    with ui.load(path) as model:
        got = model.predict(photos[0])
    expected = theirs(path, photos[0]).semantic_mask.data.numpy()
    assert len(np.unique(expected)) > 1
    assert np.mean(got.label_map == expected) > 0.95  # It takes the nearest label from another side.


def test_a_detr_gives_the_boxes_of_ultralytics(tmp_path, photos):
    path = yolos.exported(tmp_path, "yolov8n-rtdetr", size=256)
    expected = yolos.import_ultralytics().RTDETR(path).predict(photos[0], conf=0.0, max_det=5)[0].boxes
    with ui.load(path, verify="off") as model:
        got = model.predict(photos[0], score_threshold=0, max_detections=5)
    np.testing.assert_allclose(got.boxes, expected.xyxy, atol=0.2)
    assert got.label_ids == expected.cls.tolist()


@pytest.mark.parametrize("task", ["segment", "classify"])
def test_the_wrong_task_is_told_what_the_model_is(export, task):
    with pytest.raises(ui.UnsupportedError, match="finds objects, each with a mask. Leave out `task`"):
        ui.load(export("masks"), task=task)


@pytest.mark.parametrize("name", ["boxes", "masks", "pose-dynamic", "oriented"])
def test_a_batch_job_writes_what_other_tools_read(name, export, photos, tmp_path):
    import cv2
    from pycocotools.coco import COCO

    also = ["--also", f"coco={tmp_path / 'coco.json'}", "--also", f"yolo={tmp_path / 'labels'}"]
    settings = ["--option", "iou_threshold=0.7", "--backend", "ort"]
    done = support.cli("batch", export(name), photos[2].parent, "--output", tmp_path / "out.jsonl", *settings, *also)
    assert done.returncode == 0, done.stderr
    expected = theirs(export(name), photos[2])
    with ui.load(export(name), backend="ort", options=AS_ULTRALYTICS) as model:
        result = model.predict(photos[2])

    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": number} for number in (1, 2, 3, 4)], "categories": []}
    truth.createIndex()
    entries = truth.loadRes(str(tmp_path / "coco.json")).imgToAnns[3]
    assert [entry["category_id"] for entry in entries] == result.label_ids
    corners = [[x, y, x + width, y + height] for x, y, width, height in (entry["bbox"] for entry in entries)]
    np.testing.assert_allclose(corners, result.boxes, atol=0.01)

    lines = [np.array(line.split(), float) for line in (tmp_path / "labels" / "3.txt").read_text().splitlines()]
    if name != "masks":
        expected.save_txt(tmp_path / "theirs.txt")
        np.testing.assert_allclose(lines, np.loadtxt(tmp_path / "theirs.txt", ndmin=2), atol=2e-3)
        return
    from pycocotools.mask import decode, encode

    for entry, line, mask in zip(entries, lines, result.masks, strict=True):
        assert (decode(entry["segmentation"]) == mask).all()
        assert entry["segmentation"]["counts"] == encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
        filled = cv2.fillPoly(
            np.zeros(mask.shape, np.uint8), [np.rint(line[1:].reshape(-1, 2) * 512).astype(np.int32)], 1
        )
        assert filled[mask].all()
    assert len(json.dumps(result.to_dict())) < np.asarray(result.masks).size / 50
