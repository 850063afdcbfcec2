"""The rule that all JSON requests share: a field is implemented, changes nothing, or is refused."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import pydantic
from pydantic_core import ErrorDetails, from_json

from ultra_infer.serving.replies import Refusal, as_json

Neutral = Mapping[str, tuple[object, ...]]
Schema = TypeVar("Schema", bound=pydantic.BaseModel)


class Fields(pydantic.BaseModel):
    """A null is the same as an absent field."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    harmless: ClassVar[tuple[str, ...]] = ()
    """Fields that change no answer, whatever their value."""
    neutral: ClassVar[Neutral] = {}
    """Fields that are not implemented, with the values that ask for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None and name not in cls.harmless}
        return {name: value for name, value in given.items() if value not in cls.neutral.get(name, ())}

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        return parse_request(cls, values, cls.neutral)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        value = from_json(body, cache_strings="keys")
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, f"the body must be a JSON object, got {type(value).__name__}")
    return value


def parse_request(schema: type[Schema], values: dict[str, Any], neutral: Neutral | None = None) -> Schema:
    """Validate a request's fields, or raise a refusal that names the one at fault."""
    try:
        return schema.model_validate(values)
    except pydantic.ValidationError as invalid:
        # Of a union's complaints, the deepest is about the member that was meant.
        error = max(invalid.errors(), key=lambda error: (len(error["loc"]), error["type"] == "extra_forbidden"))
    raise _refusal(error, values, neutral or {})


def _refusal(error: ErrorDetails, values: Any, neutral: Neutral) -> Refusal:
    place = ""
    for depth, part in enumerate(error["loc"], 1):
        if isinstance(values, list) and isinstance(part, int):
            place, values = f"{place}[{part}]", values[part]
        elif isinstance(values, dict) and (
            part in values or (depth == len(error["loc"]) and error["type"] == "missing")
        ):
            place, values = f"{place}.{part}", values.get(part)
    place = place.removeprefix(".")[:200]
    if error["type"] == "extra_forbidden":
        but = f", so it can only be {as_json(neutral[place][0]).decode()}" if place in neutral else ""
        return Refusal(400, f"{place}: this server does not implement this field{but}", "unsupported_parameter", place)
    problem = "this field is required" if error["type"] == "missing" else f"{error['msg']}, got {error['input']!r:.80}"
    return Refusal(400, f"{place}: {problem.removeprefix('Input ')}", param=place)
