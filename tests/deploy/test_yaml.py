import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import support
import ultra_infer as ui
from ultra_infer.deploy.description import describe
from ultra_infer.deploy.schema import json_schema

COLOURS = "g (float[n, 3, 2, 2] x) => (float[n, 3] y) { p = GlobalAveragePool(x)  y = Flatten(p) }"
GOOD = """task: classify
model: colours.onnx
labels: names.txt
preprocess:
  - resize: {size: [2, 2]}
  - normalize: {}
"""
GREEN = Image.new("RGB", (5, 5), "lime")


@pytest.fixture
def deployment(tmp_path):
    support.save(COLOURS, tmp_path / "colours.onnx")
    (tmp_path / "names.txt").write_bytes("\ufeffrouge\r\nvert é\r\n\r\nbleu\r\n".encode())

    def write(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "mine.yaml"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_users_save_it_loads(deployment, encoding):
    text = (GOOD + "backend: OpenVINO\nprecision: FP32\ndevice: CPU\n").replace("\n", "\r\n")
    with ui.load(deployment(text, encoding)) as task:
        assert (task.predict(GREEN).labels[0], task.backend_name, task.precision) == ("vert é", "openvino", "fp32")


def test_overrides_win_and_labels_stay_as_they_are_spelt(deployment):
    text = GOOD.replace("names.txt", "[no, 007, null]") + "backend: openvino\noptions: {top_k: 1}"
    with ui.load(deployment(text), backend="ort", options={"top_k": 3}) as task:
        assert (task.predict(GREEN).labels, task.backend_name) == (["007", "no", "null"], "ort")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bakend: ort", "bakend: unknown key. Did you mean 'backend'?"),
        ("backend: openvion", "backend: unknown backend 'openvion'. Did you mean 'openvino'?"),
        ("model: other.onnx", "model: duplicate key, first given on line 2"),
        ("options: {topk: 1}", "options.topk: unknown key. Did you mean 'top_k'?"),
        ("threads: many", "threads: should be a valid integer"),
        ("backend_options: {ort: {spining: true}}", "backend_options.ort.spining: unknown key"),
        ("shapes: {x: [1, 3]}", "shapes.x: [1, 3] to [1, 3] does not fit"),
        ("version: 2", "version: this release reads version 1"),
        ("name: !!python/object/apply:os.getcwd []", "the tag !!python/object/apply:os.getcwd is not allowed"),
        ("\tname: x", "YAML is indented with spaces"),
        ("name: " + "[" * 99, "the limit is 32 levels"),
        ("options: {a: &a [1], b: [" + "*a," * 101 + "]}", "the limit is 100 aliases"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_the_file_the_line_and_the_key(deployment, line, message):
    with pytest.raises(ui.ConfigError, match=re.escape(f"mine.yaml, line 7: {message}")):
        ui.load(deployment(GOOD + line))


def test_aliases_cannot_multiply_and_size_is_bounded(deployment):
    levels = "".join(f"k{i + 1}: &k{i + 1} [{f'*k{i},' * 9}]\n" for i in range(9))
    for text, message in (("k0: &k0 [0]\n" + levels, "100,000 values"), ("#" * 2**21, "1,048,576 bytes")):
        with pytest.raises(ui.ConfigError, match=message):
            ui.load(deployment(text))


def test_the_wrong_number_of_labels_is_an_error(deployment):
    with pytest.raises(ui.ConfigError, match="line 3: labels: there are 2 labels for 3 classes"):
        ui.load(deployment(GOOD.replace("names.txt", "[a, b]")))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "min", "ort", "resize"]), inner),
    max_leaves=6,
)


@given(key=st.sampled_from(sorted(json.loads(json_schema())["properties"])), value=VALUES)
def test_any_value_is_accepted_or_is_a_config_error(deployment, key, value):
    try:
        assert describe(deployment(yaml.safe_dump({"model": "m", key: value})), {}).settings.version == 1
    except ui.ConfigError as error:
        assert "mine.yaml" in str(error)


def test_the_schema_for_editors_is_current():
    assert (support.ROOT / "configs" / "schema.json").read_text() == json_schema()


@pytest.mark.parametrize("path", sorted((support.ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_each_example_fits_the_schema(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), json.loads(json_schema()))


def test_a_file_of_too_many_values_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("ultra_infer.base.yaml_file._DataLoader", None)
    (tmp_path / "large.yaml").write_text(f"model: a.onnx\nlabels: [{'a,' * 400_000}]")
    with pytest.raises(ui.ConfigError, match="limit of 100,000 keys and values"):
        ui.load(tmp_path / "large.yaml")
