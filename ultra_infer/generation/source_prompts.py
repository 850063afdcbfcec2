"""The prompts and the default settings of an encoder-decoder, whose encoder reads the prompt."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ultra_infer.base.errors import ContextLengthError, ModelError
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.messages import as_list
from ultra_infer.generation.prompts import Prompt, Prompter
from ultra_infer.generation.token_picker import ForcedTokens

logger = logging.getLogger(__name__)

_UNAPPLIED_SETTINGS = ("bad_words_ids", "encoder_no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens")


@dataclass(frozen=True)
class SourcePrompter(Prompter):
    """Makes a caller's input the source, and gives the decoder only its start token."""

    start_token: int
    max_source_tokens: int

    def of_inputs(self, inputs: Any, at_start: bool) -> Prompt:
        """Return the prompt of texts or token ids. Texts are joined first, since each would get an end token."""
        parts = as_list(inputs)
        if parts and all(isinstance(part, str) for part in parts):
            parts = ["".join(parts)]
        return self._as_source(super().of_inputs(parts, at_start=True))

    def of_chat(self, prompt: object, config: GenerationConfig | None = None) -> Prompt:
        """Return the prompt of one user's texts, or of a conversation if the checkpoint has a chat template."""
        made = super().of_chat(prompt, config)
        return made if made.source else self._as_source(made)

    def _as_source(self, prompt: Prompt) -> Prompt:
        if len(prompt.tokens) > self.max_source_tokens:
            raise ContextLengthError(
                f"the prompt comes to {len(prompt.tokens)} tokens, and the encoder reads {self.max_source_tokens}"
            )
        return Prompt([self.start_token], last_text=prompt.last_text, continues_text=False, source=prompt.tokens)


def start_token(settings: Mapping[str, Any]) -> int:
    """Return the token that the decoder reads first. `settings` are the checkpoint's for generation."""
    for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
        token = settings.get(key)
        if isinstance(token, int):
            return token
    raise ModelError("the checkpoint's configs have no decoder_start_token_id")


def forced_tokens(settings: Mapping[str, Any]) -> ForcedTokens:
    """Return the tokens with which the checkpoint's answers start and end."""
    last = settings.get("forced_eos_token_id")
    return ForcedTokens(settings.get("forced_bos_token_id"), min(last) if isinstance(last, list) else last)


def checkpoint_defaults(settings: Mapping[str, Any], model_name: str) -> GenerationConfig:
    """Return the checkpoint's limits and rules. These models were made to be decoded without sampling."""
    unapplied = [key for key in _UNAPPLIED_SETTINGS if settings.get(key)]
    if (settings.get("num_beams") or 1) > 1:
        unapplied.insert(0, "num_beams")
    if unapplied:
        logger.warning("%s is decoded token by token, without its %s", model_name, " and ".join(unapplied))

    # The lengths of transformers count the start token.
    max_length = settings.get("max_length") or 0
    min_length = settings.get("min_length") or 0
    return GenerationConfig(
        max_new_tokens=max_length - 1 if max_length > 1 else None,
        min_new_tokens=settings.get("min_new_tokens") or (min_length - 1 if min_length > 1 else None),
        no_repeat_ngram_size=settings.get("no_repeat_ngram_size") or None,
        temperature=None if settings.get("do_sample") else 0.0,
    )
