"""The installed tasks, found through the entry-point group `ultra_infer.tasks`. The built-in ones are there too."""

import inspect
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.entry_points import EntryPointGroup
from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.base.importing import Code, import_code, names_code
from ultra_infer.base.user_code import failing_the_load
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.task import Task

logger = logging.getLogger(__name__)

INSTALLED_TASKS = EntryPointGroup("ultra_infer.tasks")


@dataclass(frozen=True)
class TaskType:
    """A task's class, with the name that it goes by and the place that it came from."""

    name: str
    cls: type[Task[Any, Any]]
    code: Code

    def recognises(self, model: Path | ModelFolder) -> bool:
        """Tell whether a model file or folder is one for this task."""
        with failing_the_load(f"asking the task {self.name} whether it recognises a model"):
            if isinstance(model, Path):
                return self.cls.conventions.recognises_file(model)
            return self.cls.conventions.recognises_folder(model)


def installed_name(name: str) -> str:
    """Return an installed task's name, from any letter case."""
    word = name.strip().lower()
    if word in INSTALLED_TASKS:
        return word
    if word.endswith(".py"):
        raise ConfigError(f"name the class too, as in {name}:MyTask")
    mend = suggest(name, INSTALLED_TASKS.names())
    raise ConfigError(f"unknown task {name!r}. {mend} A task of your own is named as file.py:Class.")


def find_task(reference: str | type, base: Path) -> TaskType:
    """Return the task that a class, an installed name or `file.py:Class` stands for. A file is relative to `base`."""
    if isinstance(reference, type):
        return _checked(Code(reference, f"{reference.__module__}:{reference.__name__}"))
    if names_code(reference):
        return _checked(import_code(reference, base))
    name = installed_name(reference)
    return _checked(Code(INSTALLED_TASKS.load(name), name), name)


def recognise(model: Path | ModelFolder, named: TaskType | None) -> TaskType | None:
    """Return the task that a model is for, or None if no task knows it. `named` is the deployment's own choice."""
    if named and named.recognises(model):
        return named

    claims = [task for task in _importable_tasks() if task.recognises(model)]
    claims = [task for task in claims if not any(_inherits_its_claim(task, other) for other in claims)]
    if len(claims) > 1 and named is None:
        names = " and ".join(task.name for task in claims)
        raise ConfigError(f"the tasks {names} each recognise {model.name}. Choose one with the key `task`.")
    return claims[0] if claims else None


def _inherits_its_claim(task: TaskType, other: TaskType) -> bool:
    """Tell whether a task recognises a model only because it is a subclass of another that does."""
    is_subclass = task.cls is not other.cls and issubclass(task.cls, other.cls)
    return is_subclass and task.cls.conventions is other.cls.conventions


def _importable_tasks() -> Iterator[TaskType]:
    for name in INSTALLED_TASKS.names():
        try:
            yield find_task(name, Path())
        except ConfigError as error:  # One broken plugin must not stop other models from loading.
            logger.warning("the task %s is left out: %s", name, str(error).partition("\n")[0])


def _checked(code: Code, name: str | None = None) -> TaskType:
    cls = code.target
    if not (isinstance(cls, type) and issubclass(cls, Task)):
        raise ConfigError(f"{code.name} is not a task. It must be a subclass of ultra_infer.ModelTask or Pipeline.")
    if inspect.isabstract(cls):
        raise ConfigError(f"{code.name} must define {', '.join(sorted(cls.__abstractmethods__))}")
    if not hasattr(cls.Options, "model_fields"):
        raise ConfigError(f"{code.name}.Options must be a subclass of ultra_infer.Options")
    cls.item_reader()  # This checks `takes`.
    return TaskType(name or cls.task, cls, code)
