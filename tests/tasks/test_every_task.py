"""Awkward pictures, through each task that takes one."""

import io

import numpy as np
import pytest
from PIL import ExifTags, Image

import ultra_infer as ui
from support.pictures import ocr_graphs, red_finder, rendered, segmenter


@pytest.fixture(scope="module", params=["detect", "segment", pytest.param("ocr", marks=pytest.mark.live)])
def task(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "ocr.yaml").write_text("task: ocr")
    makers = {
        "detect": lambda: ui.load(red_finder(folder / "m.onnx", "yolov8"), task="detect"),
        "segment": lambda: segmenter(folder),
        "ocr": lambda: ui.load(folder / "ocr.yaml", graphs=ocr_graphs(), options={"min_side": 128}),
    }
    with makers[request.param]() as loaded:
        yield loaded


def encoded(picture, **settings):
    file = io.BytesIO()
    picture.save(file, "PNG", **settings)
    return file.getvalue()


def test_each_form_of_a_picture_gives_the_same_result(task):
    clear = rendered(["Gate 12"], (200, 100), mode="RGBA", background=(0, 0, 0, 0))
    clear.paste("red", (160, 10, 190, 90))
    plain = Image.alpha_composite(Image.new("RGBA", clear.size, "white"), clear).convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    view = np.pad(np.asarray(plain), ((5, 5), (5, 5), (0, 0)))[5:-5, 5:-5, ::-1]
    expected = task.predict(plain).to_dict()
    assert all(expected.values())
    for form in (encoded(clear), encoded(plain.rotate(90, expand=True), exif=exif), view, plain.convert("CMYK")):
        assert task.predict(form).to_dict() == expected
    grey = plain.convert("L")
    deep = encoded(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))
    assert task.predict(deep).to_dict() == task.predict(grey.convert("RGB")).to_dict()


@pytest.mark.parametrize("size", [(1, 1), (4000, 8), (8, 4000)])
def test_any_size_gives_a_result_that_can_be_drawn(task, size):
    picture = Image.new("RGB", size, "white")
    assert task.predict(picture).draw(picture).size == size


def test_in_a_batch_only_the_bad_items_fail(task):
    good = encoded(rendered(["Gate 12"], (200, 100)))
    results = task.batch_predict([good[:200], good, b"P6 60000 60000 255 ", good], errors="return")
    assert [isinstance(result, ui.InputError) for result in results] == [True, False, True, False]
    assert results[1].to_dict() == task.predict(good).to_dict()
