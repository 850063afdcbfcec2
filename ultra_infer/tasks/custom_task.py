"""What `ModelTask` and `Pipeline` share: the hooks of a task that a user writes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Self

from ultra_infer.base.user_code import failing_the_item
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.task import Task

_GUARD_MARK = "_ultra_infer_guarded"


def guarded(predict: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a user's `predict`, so that it gets a decoded item and an exception in it fails only that item.

    A keyword that it does not take itself replaces the option of that name for the call.
    """
    parameters = inspect.signature(predict).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    @functools.wraps(predict)
    def guarded_predict(self: Task[Any, Any], item: Any, /, *arguments: Any, **keywords: Any) -> Any:
        own = {name: value for name, value in keywords.items() if takes_any_keyword or name in parameters}
        with self.using_options({name: value for name, value in keywords.items() if name not in own}):
            decoded = self.decode_item(item)
            with failing_the_item(f"{type(self).__name__}.predict"):
                return predict(self, decoded, *arguments, **own)

    return needs_no_guard(guarded_predict)


def needs_no_guard(predict: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a `predict` that decodes its item and reports user code's exceptions by itself."""
    setattr(predict, _GUARD_MARK, True)
    return predict


class CustomTask(Task[Any, Any]):
    """A task whose methods are a user's code."""

    labels: list[str] | None
    """The deployment's `labels`, or else the model's own."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if not getattr(cls.predict, _GUARD_MARK, False):
            cls.predict = guarded(cls.predict)  # type: ignore[method-assign]

    def __init__(self, plan: Plan) -> None:
        self.options = plan.parse_options(self.Options)
        self.labels = plan.labels
        self.batch_size = plan.batch_size or 1

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        task = cls(plan)
        task.setup()
        return task

    def setup(self) -> None:
        """Prepare whatever the task needs beside its models. This runs once, after `options` are set."""

    def example(self) -> Any:
        """Return a made-up item, for warming up and timing. Override it if the usual one does not suit the task."""
        return self.item_reader().example()
