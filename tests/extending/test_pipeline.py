"""`ui.Pipeline` and `uses` in the library."""

import pickle
import re

import pytest

import support
import ultra_infer as ui
from support.projects import two_colours, write


def test_a_pipeline_calls_the_deployments_that_it_uses_and_closes_them(project, tmp_path):
    two_colours("red", "blue").save(photo := tmp_path / "photo.png")
    with ui.load(project / "halves.yaml") as task:
        assert task.predict(photo)["colours"] == ["red", "blue"]
        assert pickle.loads(pickle.dumps(task)).predict(photo)["levels"].tolist() == [510, 0, 0]
    for used in task.uses.values():
        with pytest.raises(ui.InferenceError):
            used.predict(photo)


def test_an_exception_fails_only_its_item(project):
    items = [two_colours("red", "blue", size) for size in ((40, 13), (26, 20), (40, 20))]
    with ui.load(project / "halves.yaml") as task:
        own, of_a_use, good = task.batch_predict(items, errors="return")
    assert "Halves.predict raised AssertionError: unlucky" in str(own) and 'halves.py", line' in str(own)
    assert "Brightness.preprocess raised ZeroDivisionError" in str(of_a_use)
    assert good["colours"] == ["red", "blue"]


def test_the_pipelines_runtime_settings_are_defaults_and_overrides_reach_a_use(project):
    with ui.load(project / "halves.yaml", backend="openvino") as task:
        assert task.backend_name == "openvino"

    changes = {"left": {"options": {"scale": 1}}, "right": {"backend": "ort"}}
    with ui.load(project / "halves.yaml", backend="openvino", uses=changes) as task:
        assert task.backend_name == "openvino+ort"
        assert task.predict(two_colours("red", "blue"))["levels"].tolist() == [255, 0, 0]


def test_a_pipeline_can_use_a_pipeline_and_a_language_model(project, tiny):
    class Teller(ui.Pipeline):
        takes = "image"

        def setup(self):
            self.writers = [self.uses["writer"]]

        def predict(self, image):
            return self.writers[0].predict(" ".join(self.uses["halves"].predict(image)["colours"])).text

    greedy = {"temperature": 0, "max_new_tokens": 4}
    file = write(
        project, "teller.yaml", f"uses:\n  halves: halves.yaml\n  writer: {{model: {tiny}, options: {greedy}}}"
    )
    with ui.load(file, task=Teller) as task, ui.load(tiny, options=greedy) as alone:
        assert task.predict(two_colours("red", "blue")) == alone.predict("red blue").text
        roles = list(task.graph_inputs(two_colours("red", "blue")))
    assert roles == ["halves/left/model", "halves/right/model", "writer/decoder"]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("absent.yaml", r"line 3: uses.left: cannot read .*absent.yaml"),
        ("absent.onnx", r"line 3: uses.left: .*absent.onnx does not exist"),
        ("{model: mean.onnx, bakend: ort}", r"line 3: uses.left.bakend: unknown key. Did you mean 'backend'"),
        ("\n    model: mean.onnx\n    task: clasify", r"line 5: uses.left.task: unknown task"),
        ("\n    task: classify\n    model: absent.onnx", r"line 5: uses.left.model: .*does not exist"),
        ("\n    model: mean.onnx\n    labels: [a]", r"line 5: uses.left.labels: the tensor task does not use this"),
        ("faulty.yaml", r"line 3: uses.left: .*faulty.yaml, line 2: threads"),
        ("wrong.yaml", r"line 3: uses.left: .*wrong.yaml uses itself"),
        ("7", r"line 3: uses.left: give a YAML file"),
        ("brightness.yaml\nmodel: mean.onnx", r"line 1: task: Halves is a pipeline, which has no model of its own"),
        ("brightness.yaml\nshapes: {x: [1]}", r"line 4: shapes: a pipeline has no graphs of its own"),
    ],
)
def test_a_mistake_under_uses_is_reported_with_its_line(project, use, message):
    write(project, "faulty.yaml", "model: mean.onnx\nthreads: many")
    with pytest.raises(ui.UltraInferError, match=f"wrong.yaml, {message}"):
        ui.load(write(project, "wrong.yaml", f"task: halves.py:Halves\nuses:\n  left: {use}"))


def test_uses_needs_a_pipeline_and_a_pipeline_names_the_use_that_it_lacks(project):
    with pytest.raises(ui.ConfigError, match="line 1: uses: only a pipeline"):
        ui.load(write(project, "wrong.yaml", "uses: {left: brightness.yaml}"))
    with pytest.raises(ui.ConfigError, match="uses: the Brightness task does not use this"):
        ui.load(project / "brightness.yaml", uses={"left": project / "mean.onnx"})

    file = write(project, "wrong.yaml", "task: halves.py:Halves\nuses: {lefft: brightness.yaml}")
    with ui.load(file) as task, pytest.raises(ui.InferenceError, match=re.escape("no 'left'. Did you mean 'lefft'?")):
        task.predict(support.photo("coffee"))
