import logging

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw, ImageFont

import support
import ultra_infer as ui
from support.pictures import LINES, ocr_graphs, rendered
from support.videos import drawn_pdf

pytestmark = pytest.mark.live

PAGES = {
    "page": lambda: support.photo("page").convert("RGB"),
    "handwriting": lambda: support.photo("text").convert("RGB"),
    "rendered": rendered,
    "tilted": lambda: rendered().rotate(7, expand=True, fillcolor="white", resample=3),
    "large": lambda: rendered(size=(2400, 1000), type_size=70),
    "strip": lambda: rendered(LINES[:1], (900, 90)),
}


def reader(**settings):
    settings["graphs"] = {role: own | settings.get("graphs", {}).get(role, {}) for role, own in ocr_graphs().items()}
    return ui.load(support.ROOT / "configs" / "ocr.yaml", **settings)


@pytest.fixture(scope="module")
def theirs():
    from rapidocr import RapidOCR

    logging.getLogger("RapidOCR").disabled = True
    paths = {f"{role.title()}.model_path": str(own["model"]) for role, own in ocr_graphs().items()}
    return RapidOCR(params=paths)


@pytest.fixture(scope="module")
def ours():
    with reader(backend="ort") as one, reader(graphs={"cls": {"backend": "openvino"}}) as other:
        assert (one.backend_name, other.backend_name) == support.ENGINES
        yield one, other


@pytest.mark.parametrize("name", PAGES)
def test_the_text_and_the_boxes_are_rapidocrs(ours, theirs, name):
    expected = theirs(np.asarray(PAGES[name]())[..., ::-1].copy())
    for task in ours:
        result = task.predict(PAGES[name]())
        assert result.text == list(expected.txts or ())
        np.testing.assert_allclose(result.boxes, expected.boxes if result.text else [], atol=1)


@pytest.mark.parametrize("name", ["page", "rendered"])
def test_an_upside_down_page_has_rapidocrs_lines_in_the_order_that_they_are_read(ours, theirs, name):
    page = PAGES[name]().rotate(180)
    expected = theirs(np.asarray(page)[..., ::-1].copy()).txts
    for task in ours:
        text = task.predict(page).text
        assert sorted(text) == sorted(expected) and (name == "page" or text == LINES)


def test_the_characters_can_come_from_a_file_as_windows_saves_it(tmp_path):
    model = onnx.load(ocr_graphs()["rec"]["model"])
    characters = next(one.value for one in model.metadata_props if one.key == "character")
    del model.metadata_props[:]
    graphs = {"rec": {"model": support.save(model, tmp_path / "rec.onnx")}}
    (tmp_path / "keys.txt").write_text(characters + "\n\n", "utf-8-sig", newline="\r\n")
    with reader(graphs=graphs, labels=tmp_path / "keys.txt", residency="loop") as task:
        assert (task.predict(rendered()).text, task.backend_name) == (LINES, "openvino+ort")
    with pytest.raises(ui.ConfigError, match="no characters"):
        reader(graphs=graphs)
    with pytest.raises(ui.ConfigError, match="there are 2 characters"):
        reader(labels=["a", "b"])


def screenshot(size, type_size=16):
    """Return a picture that is filled with small numbered lines, and those."""
    picture = Image.new("RGB", size, "white")
    lines = [
        f"Order {number} leaves Harbour Road at {number % 12 + 1} today" for number in range((size[1] - 40) // 150)
    ]
    for number, line in enumerate(lines):
        left = 20 + number * 97 % (size[0] - 400)
        ImageDraw.Draw(picture).text((left, 30 + 150 * number), line, "black", ImageFont.load_default(type_size))
    return picture, lines


def without_spaces(lines):
    return ["".join(line.split()) for line in lines]


@pytest.mark.parametrize("size", [(720, 9000), (1900, 4000)])
def test_a_long_screenshot_is_read_at_its_full_size(ours, size):
    picture, lines = screenshot(size)
    result = ours[1].predict(picture)
    assert without_spaces(result.text) == without_spaces(lines)
    assert [box[0][1] for box in result.boxes] == pytest.approx([30 + 150 * n for n in range(len(lines))], abs=8)


def test_a_poster_keeps_its_headline_and_its_small_print(ours):
    poster = Image.new("RGB", (3000, 1500), "white")
    ImageDraw.Draw(poster).text((100, 50), "SALE", "black", ImageFont.load_default(900))
    ImageDraw.Draw(poster).text((1350, 1300), LINES[0], "black", ImageFont.load_default(22))
    assert without_spaces(ours[1].predict(poster, max_side=1000, tiles=True).text) == without_spaces(["SALE", LINES[0]])


def test_a_line_that_is_longer_than_a_tile_is_one_line(ours):
    line = " ".join(f"stop {number} is Harbour Road" for number in range(20))
    (text,) = ours[1].predict(rendered([line], (5200, 200), type_size=20)).text
    assert without_spaces([text]) == without_spaces([line])


def keeps_its_ink(picture, drawn):
    is_ink = np.asarray(picture.convert("L")) < 64
    return np.mean(np.asarray(drawn.crop((0, 0, *picture.size)))[is_ink] == np.asarray(picture)[is_ink]) > 0.98


def test_a_label_covers_no_line(ours):
    picture = rendered(size=(700, 400))
    drawn = ours[0].predict(picture).draw(picture)
    assert drawn.size == picture.size and keeps_its_ink(picture, drawn)
    assert sorted(without_spaces(ours[0].predict(drawn).text)) == sorted(without_spaces(LINES * 2))


def test_dense_text_is_drawn_on_a_page_beside_the_picture(ours):
    lines = [LINES[0], LINES[2]] * 3
    picture = Image.new("RGB", (480, 260), "white")
    ImageDraw.Draw(picture).multiline_text((10, 10), "\n".join(lines), "black", ImageFont.load_default(30), spacing=10)
    drawn = ours[0].predict(picture).draw(picture)
    assert drawn.size == (960, 260) and keeps_its_ink(picture, drawn)
    assert without_spaces(ours[0].predict(drawn.crop((480, 0, 960, 260))).text) == without_spaces(lines)


def test_a_pdf_is_read_page_by_page(ours):
    pdf = drawn_pdf([f"BT /F 10 Tf 20 100 Td ({line}) Tj ET" for line in LINES[:2]], size=(300, 200))
    pages = [
        (page.info["page"], *without_spaces(result.text)) for page, result in ours[0].predict_frames(ui.frames(pdf))
    ]
    assert pages == list(enumerate(without_spaces(LINES[:2]), 1))
