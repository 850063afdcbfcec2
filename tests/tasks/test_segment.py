import numpy as np
import pytest
import yaml

import support
import ultra_infer as ui
from support.pictures import planted, segmenter


def test_the_map_has_the_photos_size_and_its_classes_lie_where_they_are(tmp_path, engine):
    picture = planted((640, 320), (0, 0, 200, 320), "blue")
    picture.paste("lime", (200, 0, 640, 320))
    with segmenter(tmp_path, backend=engine, labels=["red", "green", "blue"]) as task:
        result = task.predict(picture)
    assert (result.label_map[:, :199] == 2).all() and (result.label_map[:, 201:] == 1).all()
    assert result.score_map[160, 400] == pytest.approx(np.e**2 / (np.e**2 + 2))
    assert list(result.labels.values()) == ["green", "blue"] and result.draw(picture).size == (640, 320)


def test_what_a_crop_hid_has_no_label(tmp_path):
    with segmenter(tmp_path, preprocess=[{"center_crop": {"size": [4, 4]}}]) as task:
        result = task.predict(planted((8, 4), (0, 0, 8, 4), "blue"))
    assert result.label_map[0].tolist() == [-1, -1, 2, 2, 2, 2, -1, -1]


def test_a_paddlex_folder_whose_model_gives_labels_loads(tmp_path):
    model = "g (float[n, 3, 32, 64] x) => (int64[n, 32, 64] y) { y = ArgMax<axis = 1, keepdims = 0>(x) }"
    support.save(model, tmp_path / "inference.onnx")
    steps = [{"type": "Resize", "target_size": [64, 32], "keep_ratio": False}, {"type": "Normalize"}]
    (tmp_path / "inference.yml").write_text(yaml.safe_dump({"Deploy": {"transforms": steps}}))
    result = ui.load(tmp_path).predict(planted((128, 128), (64, 0, 128, 64), "blue"))
    assert result.label_map.sum() == 2 * 64 * 64 == result.label_map[:64, 64:].sum()


def test_a_model_that_takes_bytes_with_channels_last_gets_them(tmp_path):
    path = support.save("g (uint8[1, 2, 2, 3] x) => (float[1, 2, 2, 3] y) { y = Cast<to = 1>(x) }", tmp_path / "m.onnx")
    steps = [{"resize": {"size": [2, 2]}}, {"layout": {"axes": "NHWC", "channels": "bgr"}}]
    assert (ui.load(path, task="segment", preprocess=steps).predict(planted((4, 4), (0, 0, 4, 4))).label_map == 2).all()
    with pytest.raises(ui.ModelError, match="layout: {axes: nhwc}"):
        ui.load(path, task="segment", preprocess=steps[:1])
