"""Holding the text to a JSON Schema."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from ultra_infer.base.errors import ConfigError, InferenceError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.tokenizer import Tokenizer


class Grammars:
    """What the constraints of one model share."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._ends = tokenizer, vocabulary, ends

    @cached_property
    def _tokens(self) -> Any:
        import llguidance

        return llguidance.LLTokenizer(self._tokenizer.definition, self._vocabulary, min(self._ends, default=None))

    def for_schema(self, schema: Mapping[str, Any]) -> "Constraint":
        import llguidance

        try:
            # Given leave to write whitespace, a small model may write nothing else.
            spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=spacing)
            matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        except (ValueError, TypeError) as error:
            raise ConfigError(f"json_schema: {error}") from error
        if matcher.is_error():
            raise ConfigError(f"json_schema: {matcher.get_error().splitlines()[0]}")
        return Constraint(matcher, self._vocabulary)


class Constraint:
    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary

    def allowed(self) -> Array:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary, bitorder="little").view(bool)

    def accept(self, token: int) -> bool:
        """Whether the text is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InferenceError(f"the text cannot be held to json_schema: {self._matcher.get_error().splitlines()[0]}")
