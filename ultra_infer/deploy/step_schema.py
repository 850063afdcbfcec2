"""One item of a deployment's `preprocess`: a built-in step, or the name of a custom one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import (
    GetJsonSchemaHandler,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapSerializer,
    WrapValidator,
)

from ultra_infer.base.errors import suggest
from ultra_infer.base.importing import names_code
from ultra_infer.media.custom_steps import INSTALLED_STEPS
from ultra_infer.media.steps import Step


@dataclass(frozen=True)
class StepReference:
    """A custom step that is not imported yet."""

    code: Any
    """An installed step's name, `file.py:Name` or `package.module:Name`. In Python, also the class or function."""
    settings: Mapping[str, Any]


def step_as_yaml(name: str, settings: Mapping[str, Any]) -> str | dict[str, Any]:
    """Return a custom step as a deployment file lists it."""
    return {name: dict(settings)} if settings else name


def _parse(value: Any, parse_built_in: ValidatorFunctionWrapHandler) -> Any:
    """Read `NAME` or `NAME: {settings}` as a custom step, where the name is not that of a built-in one."""
    if isinstance(value, StepReference):
        return value
    if isinstance(value, str) or callable(value):
        name, settings = value, None
    elif isinstance(value, Mapping) and len(value) == 1:
        ((name, settings),) = value.items()
    else:
        return parse_built_in(value)

    if not _is_custom(name):
        if not isinstance(value, str):
            return parse_built_in(value)
        if value in Step.model_fields:
            raise ValueError(f"this step needs its settings, as in `{value}: {{}}`")
        mend = suggest(value, [*Step.model_fields, *INSTALLED_STEPS.names()])
        raise ValueError(f"unknown step {value!r}. {mend} A step of your own is named as file.py:Class.")

    if not isinstance(settings, Mapping | None):
        raise ValueError(f"a step's settings are a mapping of keys, got {settings!r:.60}")
    return StepReference(name, settings or {})


def _is_custom(name: object) -> bool:
    if not isinstance(name, str):
        return callable(name)
    return name not in Step.model_fields and (names_code(name) or name.lower() in INSTALLED_STEPS)


def _serialise(step: Step | StepReference, serialise_built_in: SerializerFunctionWrapHandler) -> Any:
    if isinstance(step, StepReference):
        return step_as_yaml(str(step.code), step.settings)
    return serialise_built_in(step)


class _OrCustomStep:
    """Adds the forms of a custom step to the JSON Schema of a built-in one."""

    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        with_settings = {
            "type": "object",
            "maxProperties": 1,
            "propertyNames": {"not": {"enum": list(Step.model_fields)}},
        }
        return {"anyOf": [handler(schema), {"type": "string"}, with_settings]}


ListedStep = Annotated[Step, WrapValidator(_parse), WrapSerializer(_serialise), _OrCustomStep()]
"""Its values are a `Step` or a `StepReference`."""
