import logging

import numpy as np
import onnx
import pytest

import support
import ultra_infer as ui
from support.pictures import LINES, ocr_graphs, rendered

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
