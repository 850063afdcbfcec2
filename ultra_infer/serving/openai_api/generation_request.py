"""The fields that the requests of all three routes share, and their translation into a GenerationConfig."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PositiveFloat

from ultra_infer.generation.config import GenerationConfig
from ultra_infer.serving.fields import RequestFields

AlternativeCount = Annotated[int, Field(ge=0, le=20)]
"""How many of the most likely tokens to report at each position."""
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")
"""Clients mark with these where a prompt should be cached. Every prompt is cached here, so they are ignored."""

_Probability = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_RepetitionPenalty = Annotated[PositiveFloat, Field(ge=0.01, le=100)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
"""A token's id as the key of a JSON object, which must be a string."""

_CONFIG_FIELDS = {
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "ignore_eos",
    "seed",
}
"""The fields that GenerationConfig has under the same name, with the same meaning."""


class StreamOptions(RequestFields):
    """What a streamed answer holds beside its text."""

    ignored_fields = ("include_obfuscation",)

    include_usage: bool = False


class GenerationRequest(RequestFields):
    """The fields that chat completions, text completions and responses share."""

    ignored_fields: ClassVar[tuple[str, ...]] = (
        "user",
        "safety_identifier",
        "service_tier",
        "store",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "cache_prompt",
        "guided_decoding_backend",
    )

    model: str
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | Annotated[list[str], Field(max_length=64)] | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # These go beyond OpenAI's API.
    top_k: Annotated[int, Field(ge=-1, lt=2**31, description="0 and -1 keep all tokens.")] | None = None
    min_p: _Probability | None = None
    repetition_penalty: _RepetitionPenalty | None = None
    repeat_penalty: _RepetitionPenalty | None = Field(None, description="llama.cpp's name for repetition_penalty.")
    ignore_eos: bool | None = None

    def config_settings(self) -> dict[str, Any]:
        """Return the request's settings under GenerationConfig's names. Each route's request adds its own."""
        settings = self.model_dump(include=_CONFIG_FIELDS)
        settings["stop"] = [text for text in self.stop if text] if isinstance(self.stop, list) else self.stop or None
        settings["top_k"] = 0 if self.top_k == -1 else self.top_k
        settings["repetition_penalty"] = self.repetition_penalty or self.repeat_penalty
        settings["echo"] = False
        if self.logit_bias:
            settings["logit_bias"] = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        return settings

    def generation_configs(self, count: int) -> list[GenerationConfig]:
        """Return a config for each of `count` answers to a prompt.

        Their seeds count up from the request's, since with one seed all answers would be the same.
        """
        settings = self.config_settings()
        configs = []
        for index in range(count):
            settings["seed"] = None if self.seed is None else self.seed + index
            configs.append(GenerationConfig(**settings))
        return configs


def template_options(chat_template_kwargs: dict[str, Any], effort: ReasoningEffort | None) -> dict[str, Any] | None:
    """Return the variables for the chat template, or None if the request has none.

    A model's reasoning is switched by its template, and most templates know only `enable_thinking`.
    """
    options: dict[str, Any] = {}
    if effort is not None:
        options = {"enable_thinking": effort != "none", "reasoning_effort": effort}
    options.update(chat_template_kwargs)
    return options or None
