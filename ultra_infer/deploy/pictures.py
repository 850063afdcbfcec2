"""A picture task's labels and steps: the deployment's, or else the model's own."""

from typing import Any

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.deploy.plan import Plan
from ultra_infer.media.preprocess import Preprocessor
from ultra_infer.media.steps import Step
from ultra_infer.sources import image_processor as hf_preprocess
from ultra_infer.sources import paddlex
from ultra_infer.sources.huggingface import labels_of
from ultra_infer.tasks.image_task import Labels


def labels(plan: Plan, otherwise: list[str] | None = None) -> Labels:
    config = plan.config("config.json")
    if (given := plan.labels()) is not None:
        return Labels(given)
    return Labels(labels_of(config) if "id2label" in config else otherwise)


def preprocessor(plan: Plan, otherwise: paddlex.Steps | None = None) -> Preprocessor:
    if plan.settings.preprocess is not None:
        return Preprocessor(plan.settings.preprocess)
    if "preprocess" in plan.defaults:
        return _checked(plan.defaults["preprocess"], "the model folder")
    if plan.folder and hf_preprocess.FILE in plan.folder:
        return Preprocessor(hf_preprocess.read_steps(plan.folder))
    if plan.folder and paddlex.FILE in plan.folder:
        return _checked(paddlex.ModelFile(plan.folder.path(paddlex.FILE)).steps(), paddlex.FILE)
    if otherwise is not None:
        return _checked(otherwise, "the model's metadata")
    raise SettingError(
        ("preprocess",), f"the model has no {hf_preprocess.FILE}, so list the steps that it was trained with"
    )


def _checked(steps: list[dict[str, Any]], source: str) -> Preprocessor:
    try:
        return Preprocessor([parse_settings(Step, step) for step in steps])
    except SettingError as error:
        raise ModelError(f"the preprocessing in {source} cannot be used: {error}") from None
