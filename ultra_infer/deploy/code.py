"""Importing the task and the steps that a deployment names, where the user has allowed that."""

from dataclasses import replace
from pathlib import Path

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.importing import Code, import_code, names_code
from ultra_infer.base.schema_paths import map_paths
from ultra_infer.base.settings import KeyPath
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.step_schema import StepReference
from ultra_infer.media.custom_steps import INSTALLED_STEPS, CustomStep
from ultra_infer.media.steps import Step
from ultra_infer.tasks.registry import TaskType, find_task


def check_trust(description: Description) -> None:
    """Refuse code that is named by a file which the user did not name, unless `trust_code` is set.

    An installed plugin's name is always allowed, since the user installed it.
    """
    settings = description.settings
    if settings.trust_code:
        return

    references: dict[KeyPath, object] = {("task",): settings.task}
    for index, step in enumerate(settings.preprocess or ()):
        if isinstance(step, StepReference):
            references["preprocess", index] = step.code

    for key, reference in references.items():
        if names_code(reference) and not description.origin.trusts(*key):
            with description.origin.locating_errors(*key):
                raise ConfigError(
                    f"this file came with the model, and it would run the Python code {reference}. "
                    "Read that code, and then allow it with --trust-code, or trust_code=True."
                )


def import_task(description: Description) -> TaskType | None:
    """Return the task that a deployment names, or None if it leaves that to its model."""
    if description.settings.task is None:
        return None
    with description.origin.locating_errors("task"):
        return find_task(description.settings.task, description.origin.base_folder("task"))


def import_steps(description: Description) -> list[Step | CustomStep] | None:
    """Return a deployment's `preprocess`, with each custom step imported."""
    if description.settings.preprocess is None:
        return None

    steps: list[Step | CustomStep] = []
    for index, step in enumerate(description.settings.preprocess):
        if isinstance(step, StepReference):
            with description.origin.locating_errors("preprocess", index):
                steps.append(_custom_step(step, description.origin.base_folder("preprocess")))
        else:
            steps.append(step)
    return steps


def _custom_step(reference: StepReference, base: Path) -> CustomStep:
    """Import a step, and make the paths in its settings independent of the working folder."""
    step = CustomStep(_import_step(reference.code, base), reference.settings)
    settings = map_paths(step.schema, step.settings, lambda key, path: str(base / path.expanduser()))
    return replace(step, settings=settings)


def _import_step(reference: object, base: Path) -> Code:
    if not isinstance(reference, str):
        return Code(reference, getattr(reference, "__name__", type(reference).__name__))
    if names_code(reference):
        return import_code(reference, base)
    return Code(INSTALLED_STEPS.load(reference.lower()), reference.lower())
