"""The settings of a generation, and where their defaults come from."""

import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.ir.tensor import Array

_Probability = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-100, le=100)]
_LogitBias = Annotated[float, Field(allow_inf_nan=True, le=1e30)]
_StopString = Annotated[str, Field(min_length=1, max_length=1000)]

MAX_ALTERNATIVES = 100
ANSWER_FORMAT_FIELDS = ("json_schema", "regex", "grammar")
"""A config may have one of these."""

_BUILT_IN_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.0}
_CHECKPOINT_KEYS = (*_BUILT_IN_DEFAULTS, "max_new_tokens")
"""The keys that are taken from a checkpoint's generation_config.json."""


class GenerationFields(StrictModel):
    """The settings that both a `GenerationConfig` and a deployment's `options` have. None leaves one unset."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens to generate."""
    min_new_tokens: NonNegativeInt | None = None
    """The answer cannot end by an end-of-sequence token before it has this many."""
    seq_len: PositiveInt | None = None
    """The most tokens that the session may hold, the prompt included."""
    temperature: float | None = None
    """The logits are divided by this. At 0 or less, the best token is always taken."""
    top_k: NonNegativeInt | None = None
    """Only this many of the best tokens are candidates. 0 keeps all."""
    top_p: _Probability | None = None
    """Only the best tokens that together have this probability are candidates."""
    min_p: _Probability | None = None
    """A candidate must have at least this share of the best token's probability."""
    repetition_penalty: PositiveFloat | None = None
    """Above 1, this makes the tokens that have already occurred less likely."""
    no_repeat_ngram_size: Annotated[int, Field(ge=0, le=1000)] | None = None
    """No run of this many tokens may occur twice. 0 allows any."""
    presence_penalty: _Penalty | None = None
    """This is taken off the logit of each token that the answer has already."""
    frequency_penalty: _Penalty | None = None
    """This is taken off a token's logit once for each time that the answer has it."""
    logit_bias: dict[NonNegativeInt, _LogitBias] | None = None
    """What to add to the logits, by token id. Minus infinity forbids a token."""
    seed: int | None = None
    stop: Annotated[list[_StopString], Field(max_length=64)] | None = None
    """Texts that end the answer, and are left out of it."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema that the answer must match."""
    regex: str | None = None
    """A regular expression that the whole answer must match."""
    grammar: str | None = None
    """A grammar that the answer must follow, in Lark's syntax or in GBNF."""
    tools: list[dict[str, Any]] | None = None
    """The functions that the model may call, as OpenAI's API describes them."""
    tool_choice: str | dict[str, Any] | None = None
    """`auto`, `none`, `required`, or the tool that must be called."""
    parallel_tool_calls: bool | None = None
    """Whether an answer may have several calls."""
    template_options: dict[str, Any] | None = None
    """Further variables for the chat template, such as `enable_thinking`."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    """Asks for each token's log probability, with this many of the most likely tokens beside it."""
    ignore_eos: bool | None = None
    """Whether to go on after an end-of-sequence token."""
    echo: bool | None = None
    """Whether the answer starts with the prompt's last text."""
    warming: bool | None = None
    """Whether this is a warm-up, which streams nothing and leaves the session as it was."""
    sample_on: Literal["backend", "host"] | None = None
    """Where tokens are sampled: in a graph on the decoder's backend, or in NumPy."""
    speculate: bool | Annotated[int, Field(ge=0, le=64)] | None = None
    """Whether to draft tokens from repeats in the text so far, or the most to draft at once."""
    sampler: Callable[[Array, Array], int] | None = None
    """A function that replaces the random draw. It gets the candidates' ids and logits, best first, and picks an id."""

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _accept_a_single_stop_string(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @pydantic.field_validator("json_schema", mode="before")
    @classmethod
    def _accept_a_schema_as_text(cls, value: object) -> object:
        return json.loads(value) if isinstance(value, str) else value


class GenerationConfig(GenerationFields):
    """The settings of one generation.

    A field that is left unset comes from the deployment's `options`, or else from the checkpoint, or else from the
    built-in defaults.
    """

    def __init__(self, **fields: Any) -> None:
        try:
            # This gives a message that names the field and its near match, which pydantic's would not.
            checked = parse_settings(GenerationFields, fields)
            super().__init__(**dict(checked))
        except SettingError as error:
            raise ConfigError(str(error)) from None

    def over(self, below: GenerationFields) -> Self:
        """Return a copy in which each unset field has its value from `below`.

        The `template_options` of both are merged, and a format of the answer replaces any other.
        """
        inherited = {name: getattr(below, name) for name, value in self if value is None}
        if has_answer_format(self):
            inherited = {name: value for name, value in inherited.items() if name not in ANSWER_FORMAT_FIELDS}
        if self.template_options and below.template_options:
            inherited["template_options"] = below.template_options | self.template_options
        return self.model_copy(update=inherited)


def has_answer_format(config: GenerationFields) -> bool:
    """Return whether the config holds the answer to a schema, a regular expression or a grammar."""
    return any(getattr(config, name) is not None for name in ANSWER_FORMAT_FIELDS)


def with_defaults(config: GenerationConfig | None) -> GenerationConfig:
    """Return the config with the built-in defaults in the fields that it leaves unset."""
    defaults = GenerationConfig(**_BUILT_IN_DEFAULTS)
    return defaults if config is None else config.over(defaults)


def stated_config(options: GenerationFields, checkpoint: Mapping[str, Any]) -> GenerationConfig:
    """Return a deployment's options, filled in from a generation_config.json."""
    defaults = {}
    for key in _CHECKPOINT_KEYS:
        if checkpoint.get(key) is not None:
            defaults[key] = checkpoint[key]
    if checkpoint.get("do_sample") is False:
        defaults["temperature"] = 0.0

    # `options` may be of a subclass, whose further fields a GenerationConfig would refuse.
    deployed = {name: getattr(options, name) for name in GenerationFields.model_fields}
    return GenerationConfig(**deployed).over(GenerationConfig(**defaults))
