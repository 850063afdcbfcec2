"""`ultra_infer.load`."""

import importlib
import os
from typing import Any

from ultra_infer.deploy.description import Description, describe
from ultra_infer.deploy.plan import make_plan
from ultra_infer.tasks.task import Task


def load(source: str | os.PathLike[str], /, **overrides: Any) -> Any:
    """The `Task` that a YAML file, a hub id, a folder or a model file describes.

    `overrides` are the YAML's keys, and win over the file's. Which task comes back is known only at
    run time, so the result is not typed.
    """
    return open_task(describe(source, overrides))


def open_task(description: Description, refresh: bool = False) -> Task[Any, Any]:
    plan = make_plan(description, refresh)
    with description.blaming(), plan.opened:
        task: Task[Any, Any] = importlib.import_module(f"ultra_infer.deploy.tasks.{plan.task}").build(plan)
        plan.opened.pop_all()
    task._recipe = (open_task, (description,))
    return task
