"""The schema of a request to /v1/completions, and its translation into what a task takes."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeInt

from ultra_infer.serving.errors import RequestError
from ultra_infer.serving.fields import NeutralValues
from ultra_infer.serving.openai_api.answer_format import AnswerFormatFields
from ultra_infer.serving.openai_api.generation_request import AlternativeCount, GenerationRequest

_MAX_CHOICES = 128

_Texts = Annotated[list[str], Field(fail_fast=True)]
_TokenIds = Annotated[list[NonNegativeInt], Field(fail_fast=True)]


class CompletionRequest(GenerationRequest, AnswerFormatFields):
    """A request to continue one or more prompts, each of which is a text or a list of token ids."""

    ignored_fields = (*GenerationRequest.ignored_fields, "metadata", "parallel_tool_calls")
    neutral_values: ClassVar[NeutralValues] = {"best_of": (1,), "suffix": ("",)}

    prompt: str | _Texts | _TokenIds | Annotated[list[_TokenIds], Field(fail_fast=True)]
    max_tokens: NonNegativeInt | None = None
    n: Annotated[int, Field(ge=1, le=16)] = 1
    echo: bool = False
    logprobs: AlternativeCount | None = None

    def prompts(self) -> list[Any]:
        """Return the prompts as a list, even if the request has only one."""
        is_one_prompt = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: list[Any] = [self.prompt] if is_one_prompt else list(self.prompt)

        if len(prompts) * self.n > _MAX_CHOICES:
            raise RequestError(400, f"the prompts times n may be at most {_MAX_CHOICES}", param="prompt")
        if self.echo and not isinstance(prompts[0], str):
            raise RequestError(400, "echo needs a prompt that is text, and got token ids", param="echo")
        return prompts

    def config_settings(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            message = "echo with logprobs asks for the prompt's log probabilities, which this server does not implement"
            raise RequestError(400, message, "unsupported_parameter", "echo")

        settings = super().config_settings() | self.constraint_settings()
        settings["max_new_tokens"] = 1 if self.max_tokens == 0 else self.max_tokens  # That one token is dropped.
        settings["echo"] = self.echo
        settings["logprobs"] = self.logprobs
        return settings
