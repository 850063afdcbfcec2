"""Image classification."""

import math
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic

from ultra_infer.ir.tensor import Array
from ultra_infer.media.preprocess import Placement
from ultra_infer.models.recipes import ImageModel
from ultra_infer.nn.weights import weight_files
from ultra_infer.sources import huggingface, paddlex, timm, ultralytics
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.classification import Classification, changed_labels, scores_of
from ultra_infer.tasks.conventions import MAIN
from ultra_infer.tasks.image_settings import Labels, find_labels, find_preprocessor
from ultra_infer.tasks.image_task import ImageConventions, ImageOptions, ImageTask, ImageTuning
from ultra_infer.tasks.plan import Plan


class ClassifyOptions(ImageOptions):
    top_k: pydantic.PositiveInt = 5
    reduce_jpeg: bool = True
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    """What turns the model's output into scores. auto is softmax, unless the output is probabilities already."""


class ClassifierConventions(ImageConventions):
    export_recipe = ImageModel("AutoModelForImageClassification", ("logits",), dynamic_size="never")

    def recognises_folder(self, folder: ModelFolder) -> bool:
        if ultralytics.metadata_in(folder).get("task") == ultralytics.CLASSES:
            return True
        if timm.is_checkpoint(folder.first_json(huggingface.CONFIG_FILE)):
            return bool(weight_files(folder))
        return huggingface.has_head(folder, "ForImageClassification") or paddlex.kind_of(folder) == "classifier"

    def recognises_file(self, path: Path) -> bool:
        return ultralytics.kind_of(path) == ultralytics.CLASSES


class ClassifierTuning(ImageTuning):
    metric = changed_labels("pictures")
    judging_options = {"top_k": 2}  # noqa: RUF012 - One score alone would look like a model with one output.


class Classifier(ImageTask[Classification]):
    """Names what a picture shows."""

    task = "classify"
    Options = ClassifyOptions
    conventions = ClassifierConventions()
    tuning = ClassifierTuning()

    def __init__(self, plan: Plan) -> None:
        problem_type = plan.config(huggingface.CONFIG_FILE).get("problem_type")
        defaults = {"activation": "sigmoid"} if problem_type == "multi_label_classification" else {}
        options = plan.parse_options(ClassifyOptions, defaults)
        signature = plan.graphs.signature(MAIN)
        export = ultralytics.read_export_if_any(ultralytics.metadata_in(plan.folder) or signature.metadata)
        if export:
            export.require_kind([ultralytics.CLASSES])
        steps = export.crop_steps(signature.inputs[0].shape or ()) if export else None
        super().__init__(plan, find_preprocessor(plan, steps), options)

        self._labels = Labels(find_labels(plan, export.labels if export else None))
        shape = self._outputs[0].shape
        if shape and -1 not in shape[1:]:
            self._labels.check(math.prod(shape[1:]))

    def _postprocess(self, outputs: list[Array], placement: Placement) -> Classification:
        values = outputs[0].ravel()
        self._labels.check(len(values))
        self._refuse_nan(values)

        scores = scores_of(values.astype(np.float64), self.options.activation)
        ids = np.argsort(-scores, kind="stable")[: self.options.top_k].tolist()
        return Classification(ids, scores[ids].tolist(), self._labels.names_of(ids), self.options.channel_order)
