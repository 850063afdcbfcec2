"""An image task's labels and preprocessing: those of the deployment, or else the model's own."""

from collections.abc import Sequence
from typing import Any

from ultra_infer.base.errors import ModelError
from ultra_infer.base.settings import SettingError, parse_settings
from ultra_infer.media.preprocess import Preprocessor
from ultra_infer.media.steps import Step
from ultra_infer.models.conversion import default_image_processor
from ultra_infer.sources import huggingface, image_processor, paddlex, timm
from ultra_infer.tasks.plan import Plan


class Labels:
    """A model's class names. Without them, a class is called by its number."""

    def __init__(self, names: Sequence[str] | None) -> None:
        self.names = names

    def check(self, classes: int) -> None:
        """Raise a SettingError unless there is a name for each of the model's classes."""
        if self.names is not None and len(self.names) != classes:
            raise SettingError(("labels",), f"there are {len(self.names)} labels for {classes} classes")

    def names_of(self, ids: Sequence[int]) -> list[str]:
        """Return the name of each class in `ids`."""
        if self.names is None:
            return [str(class_id) for class_id in ids]
        if max(ids, default=0) >= len(self.names):
            raise SettingError(("labels",), f"there are {len(self.names)} labels, and the model gave class {max(ids)}")
        return [self.names[class_id] for class_id in ids]


def find_labels(plan: Plan, fallback: list[str] | None = None) -> list[str] | None:
    """Return the deployment's class names, or else those in the model's config, or else the task's `fallback`."""
    if plan.labels is not None:
        return plan.labels
    config = plan.config(huggingface.CONFIG_FILE)
    if "id2label" in config:
        return huggingface.labels_of(config)
    return timm.labels_of(config) if timm.is_checkpoint(config) else fallback


def find_preprocessor(plan: Plan, fallback: list[dict[str, Any]] | None = None) -> Preprocessor:
    """Return the deployment's steps, or else those in the model's config, or else the task's `fallback`."""
    if plan.preprocess is not None:
        return Preprocessor(plan.preprocess)

    if plan.folder and image_processor.FILE in plan.folder:
        usual_processor = default_image_processor(plan.config(huggingface.CONFIG_FILE))
        return _from_model(image_processor.read_steps(plan.folder, usual_processor), image_processor.FILE)

    if timm.is_checkpoint(plan.config(huggingface.CONFIG_FILE)):
        return _from_model(timm.read_steps(plan.config(huggingface.CONFIG_FILE)), huggingface.CONFIG_FILE)

    paddlex_file = paddlex.read_inference_config(plan.folder)
    if paddlex_file:
        return _from_model(paddlex_file.steps(), paddlex.FILE)

    if fallback is not None:
        return _from_model(fallback, "the model's metadata")
    raise SettingError(
        ("preprocess",), f"the model has no {image_processor.FILE}, so list the steps that it was trained with"
    )


def _from_model(steps: list[dict[str, Any]], source: str) -> Preprocessor:
    """Check steps that the user did not write, so that an error in them blames the model."""
    try:
        return Preprocessor([parse_settings(Step, step) for step in steps])
    except SettingError as error:
        raise ModelError(f"the preprocessing in {source} cannot be used: {error}") from None
