"""The requests of OpenAI's API, and what they mean to a task."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ultra_infer.generation.config import GenerationConfig
from ultra_infer.serving.fields import Fields, Neutral
from ultra_infer.serving.replies import Refusal

_Share = Annotated[float, Field(ge=0, le=1)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_SAME_NAME = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "ignore_eos", "stop"}
_MOST_CHOICES = 128


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImageUrl(Fields):
    neutral: ClassVar[Neutral] = {"detail": ("auto", "high")}
    url: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class Message(Fields):
    neutral: ClassVar[Neutral] = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]]
    name: str | None = None


class NamedSchema(Fields):
    harmless = ("name", "description", "strict")
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format has a json_schema if, and only if, its type is json_schema"
            raise Refusal(400, message, param="response_format")
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Fields):
    harmless = ("include_obfuscation",)
    include_usage: bool = False


class GenerationRequest(Fields):
    harmless = ("user", "safety_identifier", "prompt_cache_key", "metadata", "service_tier", "parallel_tool_calls")
    neutral: ClassVar[Neutral] = {"frequency_penalty": (0,), "presence_penalty": (0,), "store": (False,)}

    model: str
    max_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | list[str] | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Annotated[int, Field(ge=1, le=16)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[PositiveFloat, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None

    def configs(self, max_tokens: int | None, echo: bool = False) -> list[GenerationConfig]:
        """One for each choice. Their seeds count up from the request's, or they would all be the same."""
        shared = self.model_dump(include=_SAME_NAME)
        shared |= {
            "max_new_tokens": max_tokens,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()} or None,
            "json_schema": self.response_format.constraint(),
            "echo": echo,
        }
        return [GenerationConfig(**shared, seed=None if self.seed is None else self.seed + n) for n in range(self.n)]


class ChatRequest(GenerationRequest):
    neutral: ClassVar[Neutral] = {
        **GenerationRequest.neutral,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: PositiveInt | None = None

    def conversation(self) -> list[dict[str, Any]]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


class CompletionRequest(GenerationRequest):
    neutral: ClassVar[Neutral] = {**GenerationRequest.neutral, "best_of": (1,), "suffix": ("",)}
    prompt: str | list[str] | list[NonNegativeInt] | list[list[NonNegativeInt]]
    echo: bool = False

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > _MOST_CHOICES:
            raise Refusal(400, f"the prompts times n may be at most {_MOST_CHOICES}", param="prompt")
        if self.echo and not isinstance(prompts[0], str):
            raise Refusal(400, "echo needs a prompt that is text, and got token ids", param="echo")
        return prompts


class EmbeddingRequest(Fields):
    harmless = ("user",)
    model: str
    input: str | Annotated[list[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveInt | None = None
