"""How to generate."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.ir.tensor import Array

_Share = Annotated[float, Field(ge=0, le=1)]
_Bias = Annotated[float, Field(allow_inf_nan=True, le=1e30)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]

_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}
_FROM_CHECKPOINT = (*_DEFAULTS, "max_new_tokens")


class GenerationFields(StrictModel):
    max_new_tokens: PositiveInt | None = None
    seq_len: PositiveInt | None = None
    """The most positions that the session may reach."""
    temperature: float | None = None
    """0 or less is greedy."""
    top_k: NonNegativeInt | None = None
    """0 keeps all."""
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: PositiveFloat | None = None
    logit_bias: dict[NonNegativeInt, _Bias] | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=64)] | None = None
    json_schema: dict[str, Any] | None = None
    ignore_eos: bool | None = None
    echo: bool | None = None
    warming: bool | None = None
    sample_on: Literal["backend", "host"] | None = None
    speculate: bool | Annotated[int, Field(ge=0, le=64)] | None = None
    """How many tokens to draft at most from repeats in the text so far."""
    sampler: Callable[[Array, Array], int] | None = None
    """Gets the candidates' ids and logits, best first, in place of the draw, and returns an id."""

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _one_or_more(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @pydantic.field_validator("json_schema", mode="before")
    @classmethod
    def _text_or_mapping(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value


class GenerationConfig(GenerationFields):
    """A field left unset comes from the deployment's `options`, then from the checkpoint, then from the defaults."""

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**dict(parse_settings(GenerationFields, fields)))
        except SettingError as error:
            raise ConfigError(str(error)) from None

    def over(self, below: GenerationFields) -> Self:
        unset = {name: getattr(below, name) for name, value in self if value is None}
        return self.model_copy(update=unset)


def with_defaults(options: GenerationFields, checkpoint: Mapping[str, Any]) -> GenerationConfig:
    """`checkpoint` is a generation_config.json."""
    stated = {key: checkpoint[key] for key in _FROM_CHECKPOINT if checkpoint.get(key) is not None}
    if checkpoint.get("do_sample") is False:
        stated["temperature"] = 0.0
    given = {name: getattr(options, name) for name in GenerationFields.model_fields}
    return GenerationConfig(**given).over(GenerationConfig(**_DEFAULTS | stated))
