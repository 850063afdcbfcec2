"""What the front end knows of a loaded task, as plain values."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import pydantic

from ultra_infer.base.errors import InputError
from ultra_infer.deploy.description import Description
from ultra_infer.ir.tensor import TensorInfo
from ultra_infer.runtime.verifying.verdict import Verification
from ultra_infer.serving.worker.bare_models import stackable_rows
from ultra_infer.tasks.call_options import may_be_requested
from ultra_infer.tasks.items import ItemReader
from ultra_infer.tasks.readers import ImageReader
from ultra_infer.tasks.task import Task

SCHEMA_REFERENCE = "#/components/schemas/{model}"
"""Where the OpenAPI document keeps the schemas that others refer to."""

_APIS_WITH_PREDICT = ("ranking", "transcription")
"""A task of one of these also answers at the predict route."""
_APIS_WITH_A_THREAD_EACH = ("chat", "transcription")
"""Each request has a thread, so that a short one need not wait for a long one. The task lets them share its steps."""


@dataclass(frozen=True)
class EngineStatus:
    """What a task runs on. Verifying may change that at any call."""

    backend: str
    device: str
    precision: str
    verification: Verification | None

    @classmethod
    def of(cls, task: Task[Any, Any]) -> Self:
        return cls(task.backend_name, task.device, task.precision, task.verification)


@dataclass(frozen=True)
class TaskFacts:
    """What a task takes and gives, and how its requests are batched."""

    task: str
    api: str
    batch_size: int
    """The most items in a batch. A request that has more than that runs alone."""
    threads: int
    """How many batches may run at once."""
    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    request_schema: dict[str, Any] | None
    """The JSON schema of a request to the predict route, if the task has one."""
    takes_any_json: bool
    interface: dict[str, Any]
    """What the page makes its form from."""
    warm_up_error: str | None

    def speaks(self, api: str) -> bool:
        """Return whether the routes of an API take this task."""
        return self.api == api or (api == "predict" and self.api in _APIS_WITH_PREDICT)


def facts_about(task: Any, description: Description) -> TaskFacts:
    """Return the facts about a task that is warmed up."""
    batch_size, threads = task.batch_size, description.settings.serve.concurrency
    if task.api == "tensors":
        batch_size = stackable_rows(task, description)
    elif task.api in _APIS_WITH_A_THREAD_EACH:
        batch_size, threads = 1, task.batch_size

    reader = task.item_reader() if task.api in ("predict", *_APIS_WITH_PREDICT) else ItemReader()
    schema = reader.request_schema.model_json_schema(ref_template=SCHEMA_REFERENCE) if reader.request_schema else None
    interface = {
        "takes": getattr(task, "takes", None),
        "gives": task.gives,
        "suffixes": reader.suffixes,
        "fields": schema["properties"] if schema else None,
        "options": _request_options(task),
        "example": _example_as_json(task),
        "sees_images": task.api == "chat" and _sees_images(task),
    }
    return TaskFacts(
        task=task.task,
        api=task.api,
        batch_size=batch_size,
        threads=threads,
        inputs=list(task.inputs) if task.api == "tensors" else [],
        outputs=list(task.outputs) if task.api == "tensors" else [],
        request_schema=schema,
        # The default reader takes the body for a file.
        takes_any_json=schema is None and type(reader).from_body is not ItemReader.from_body,
        interface=interface,
        warm_up_error=str(task.warm_up_error).partition("\n")[0] if task.warm_up_error else None,
    )


def _request_options(task: Task[Any, Any]) -> dict[str, Any]:
    """Return the JSON schema of each option that a request may set, with the deployment's value as its default."""
    options = getattr(task, "options", None)
    if not isinstance(options, pydantic.BaseModel):
        return {}
    schemas = {}
    for name, field in task.Options.model_fields.items():
        if name not in task.fixed_options and may_be_requested(name, field, task.request_text_options):
            with contextlib.suppress(pydantic.PydanticUserError):  # A user's type need not have a schema.
                annotation: Any = field.annotation
                adapter = pydantic.TypeAdapter(annotation)
                value = adapter.dump_python(getattr(options, name, None), mode="json", warnings=False)
                schemas[name] = adapter.json_schema() | {"default": value, "description": field.description}
    return schemas


def _example_as_json(task: Task[Any, Any]) -> Any:
    """Return the task's example if it is a text or JSON, and else None."""
    if getattr(task, "takes", None) in ("text", "json"):
        with contextlib.suppress(InputError, TypeError, ValueError):
            return json.loads(json.dumps(task.example()))
    return None


def _sees_images(task: Any) -> bool:
    try:
        task.check_image(ImageReader().example())
    except (InputError, AttributeError):
        return False
    return True
