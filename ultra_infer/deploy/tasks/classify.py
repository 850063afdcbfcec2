"""A classifier, from the deployment's settings or else the checkpoint's own."""

from typing import Any

import numpy as np

from ultra_infer.core.settings import SettingError
from ultra_infer.core.tensor import Array
from ultra_infer.deploy.plan import Plan
from ultra_infer.models.config import labels_of
from ultra_infer.runtime.runtime import Runtime
from ultra_infer.runtime.task import MAIN
from ultra_infer.vision import hf_preprocess
from ultra_infer.vision.classify import Classifier, ClassifyOptions, example_image, image_input
from ultra_infer.vision.preprocess import Preprocessor

DEFAULT_BATCH_SIZE = 8


def build(plan: Plan) -> Classifier:
    plan.expect_roles(MAIN)
    config: dict[str, Any] = plan.folder.json("config.json") if plan.folder and "config.json" in plan.folder else {}
    multi_label = config.get("problem_type") == "multi_label_classification"
    options = plan.options(ClassifyOptions, {"activation": "sigmoid"} if multi_label else None)
    labels = plan.labels() if plan.settings.labels is not None else labels_of(config) if "id2label" in config else None
    preprocess = _preprocessor(plan)

    def trial(runtime: Runtime) -> list[Array]:
        info = image_input(runtime.inputs, preprocess)
        shapes = plan.graphs[MAIN].shapes.get(info.name)
        rows = shapes.opt[0] if shapes else max((info.shape or (1,))[0], 1)
        return runtime.infer({info.name: np.repeat(pixels[None], rows, axis=0)})

    pixels = preprocess(example_image())
    largest = min((shapes.max[0] for shapes in plan.graphs[MAIN].shapes.values()), default=DEFAULT_BATCH_SIZE)
    batch_size = plan.settings.batch_size or min(largest, DEFAULT_BATCH_SIZE)
    return Classifier(plan.open({MAIN: trial}), preprocess, labels, options, batch_size)


def _preprocessor(plan: Plan) -> Preprocessor:
    if plan.settings.preprocess is not None:
        return Preprocessor(plan.settings.preprocess)
    if plan.folder and hf_preprocess.FILE in plan.folder:
        return Preprocessor(hf_preprocess.read_steps(plan.folder))
    raise SettingError(
        ("preprocess",), f"the model has no {hf_preprocess.FILE}, so list the steps that it was trained with"
    )
