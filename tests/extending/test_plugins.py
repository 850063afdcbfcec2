"""Steps of one's own, and tasks and steps that a package installs."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import support
import ultra_infer as ui
from support.pictures import planted, red_finder
from support.projects import MEAN_COLOUR, write

RESIZE = {"resize": {"size": [8, 8]}}
YELLOW = Image.new("RGB", (9, 9), (255, 250, 0))
PLUGIN = """
from PIL import ImageOps

import ultra_infer as ui
from ultra_infer.tasks import Conventions


class MarkedFolders(Conventions):
    def recognises_folder(self, folder):
        return "light.json" in folder


class Light(ui.ModelTask):
    takes = "image"
    conventions = MarkedFolders()

    def postprocess(self, outputs, item):
        return outputs["mean"].sum()


class Posterize:
    class Options(ui.Options):
        bits: int = 8

    def __call__(self, image):
        return ImageOps.posterize(image, self.options.bits)
"""
BEST = "[ultra_infer.tasks]\nbest = MODULE:Best"
ENTRY_POINTS = """
[ultra_infer.tasks]
light = MODULE:Light
broken = MODULE_absent:Task
[ultra_infer.steps]
posterize = MODULE:Posterize
"""


def classifier(project, *steps):
    return ui.load(project / "mean.onnx", task="classify", labels=["red", "green", "blue"], preprocess=[*steps, RESIZE])


def test_a_step_is_a_class_a_function_or_an_object(project):
    reference = f"{project}/steps.py:Invert"
    for step, label in (
        (reference, "blue"),
        ({reference: {"times": 2}}, "red"),
        (ImageOps.invert, "blue"),
        ("PIL.ImageOps:invert", "blue"),
        (lambda image: np.asarray(image)[..., [1, 0, 2]], "green"),
    ):
        assert classifier(project, step).predict(YELLOW).labels[0] == label


def test_a_step_that_raises_fails_its_item_and_cannot_change_the_callers_image(project):
    def fussy(image):
        assert image.width == 9, "not nine"
        image.paste("blue", (0, 0, 9, 9))
        return image

    bad, good = classifier(project, fussy).batch_predict([YELLOW.resize((5, 5)), YELLOW], errors="return")
    assert "the step fussy raised AssertionError: not nine" in str(bad) and "in fussy" in str(bad)
    assert good.labels[0] == "blue" and YELLOW.getpixel((0, 0)) == (255, 250, 0)
    with pytest.raises(ui.InferenceError, match="must return a PIL image, got NoneType"):
        classifier(project, lambda image: None).predict(YELLOW)


def test_a_misspelt_setting_of_a_step_is_reported_with_its_line(project):
    file = write(project, "d.yaml", "task: classify\nmodel: mean.onnx\npreprocess:\n  - steps.py:Invert: {tims: 2}")
    with pytest.raises(ui.ConfigError, match=r"line 4: preprocess\[0\]: Invert: unknown setting 'tims'. Did you mean"):
        ui.load(file)


def test_boxes_are_in_the_original_pixels_after_a_step_that_scales(tmp_path):
    steps = [lambda image: image.resize((640, 320)), {"letterbox": {}}, {"normalize": {}}]
    with ui.load(red_finder(tmp_path / "m.onnx", "yolov8"), task="detect", preprocess=steps) as task:
        (box,) = task.predict(planted((320, 320), (40, 60, 200, 160))).boxes
    assert box == pytest.approx([40, 60, 200, 160], abs=1)


def test_installed_tasks_and_steps_go_by_their_names_and_need_no_trust(install_plugin, tmp_path, caplog):
    module = install_plugin(PLUGIN, ENTRY_POINTS)
    support.save(MEAN_COLOUR, write(tmp_path, "folder/model.onnx", ""))
    steps = [{"posterize": {"bits": 1}}, RESIZE]

    write(tmp_path, "folder/light.json", "{}")
    with ui.load(tmp_path / "folder", preprocess=steps) as recognised:
        assert (recognised.task, recognised.predict(YELLOW)) == ("light", 256)
    assert "the task broken is left out" in caplog.text

    write(tmp_path, "folder/deploy.yaml", f"task: Light\nmodel: model.onnx\npreprocess: {steps}")
    assert ui.load(tmp_path / "folder").predict(YELLOW) == 256
    assert ui.load(tmp_path / "folder", task=f"{module}:Light").predict(YELLOW) == 256
    with pytest.raises(ui.ConfigError, match="raised ModuleNotFoundError"):
        ui.load(tmp_path / "folder", task="broken")


def test_two_tasks_that_recognise_one_model_make_the_user_choose(install_plugin, tmp_path):
    install_plugin(PLUGIN, "[ultra_infer.tasks]\nlight = MODULE:Light\nlamp = MODULE:Light")
    support.save(MEAN_COLOUR, write(tmp_path, "folder/model.onnx", ""))
    write(tmp_path, "folder/light.json", "{}")
    with pytest.raises(ui.ConfigError, match="lamp and light each recognise"):
        ui.load(tmp_path / "folder")
    assert ui.load(tmp_path / "folder", task="lamp", preprocess=[RESIZE]).task == "lamp"


def test_a_subclass_of_a_built_in_task_runs_its_own_predict_and_takes_no_model_away(install_plugin, tmp_path):
    code = "from ultra_infer.tasks.classify import Classifier\nclass Best(Classifier):\n"
    install_plugin(code + "    def predict(self, image): return super().predict(image).labels[0]", BEST)
    support.save(MEAN_COLOUR, write(tmp_path, "folder/model.onnx", ""))
    write(tmp_path, "folder/config.json", '{"architectures": ["ToyForImageClassification"]}')
    assert ui.load(tmp_path / "folder", preprocess=[RESIZE]).task == "classify"
    assert ui.load(tmp_path / "folder", preprocess=[RESIZE], task="best").batch_predict([YELLOW]) == ["0"]
