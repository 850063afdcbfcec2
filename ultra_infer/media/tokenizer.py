"""Converting between text and token ids, with a model's tokenizer.json.

A control token, such as `<|im_end|>`, marks the structure of a chat. A user's text may contain the same characters,
and must not be read as that token. So a user's text is escaped before a chat template is put around it.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.sources.folder import ModelFolder

FILE = "tokenizer.json"

_ESCAPE_MARK = "\udfff"
"""This is put inside a control token's text to escape it. It is a lone surrogate, which no valid text holds."""
_NEVER_MATCHES = "(?!)"


class IncrementalDecoder:
    """Turns tokens into text one at a time. The bytes of a character are held back until it is complete."""

    def __init__(self, library_tokenizer: Any, preceding: Sequence[int]) -> None:
        self._tokenizer = library_tokenizer
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in preceding:
            self.add(token)

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be empty."""
        return str(self._stream.step(self._tokenizer, token) or "")


class Tokenizer:
    """A tokenizer of the `tokenizers` library that neither pads nor truncates, and that can escape control tokens."""

    def __init__(self, folder: ModelFolder, name: str = FILE) -> None:
        try:
            self.definition = folder.path(name).read_text("utf-8-sig")
            """The JSON text of the tokenizer's file."""
            self._tokenizer = self._parse()
        except ModelError:
            raise
        except Exception as error:  # The library raises a bare Exception.
            raise ModelError(f"{name} of {folder.name} cannot be read: {error}") from error

        added_tokens = self._tokenizer.get_added_tokens_decoder()
        self._control_ids = {token.content: token_id for token_id, token in added_tokens.items() if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        any_control = "|".join(re.escape(text) for text in longest_first) or _NEVER_MATCHES
        self._control_token = re.compile(f"({any_control})")
        self._first_character_of_control = re.compile(f"(?=(?:{any_control}))(.)", re.DOTALL)

    def encode(self, text: str, at_start: bool = False) -> list[int]:
        """Return the text's token ids. The text of a control token becomes that token, unless it was escaped.

        With `at_start`, text without escapes also gets the tokens that the model puts around a sequence, such as BOS.
        """
        if _ESCAPE_MARK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=at_start).ids)

        ids: list[int] = []
        for index, part in enumerate(self._control_token.split(text)):
            is_control = index % 2 == 1  # `split` puts each match between the texts around it.
            if is_control:
                ids.append(self._control_ids[part])
            else:
                unescaped = part.replace(_ESCAPE_MARK, "")
                ids += self._literal_tokenizer.encode(unescaped, add_special_tokens=False).ids
        return ids

    def escape_controls(self, text: str) -> str:
        """Return the text in a form in which `encode` finds no control token, whatever is put around it."""
        return self._first_character_of_control.sub(rf"\1{_ESCAPE_MARK}", checked_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of these tokens, without the control tokens."""
        return str(self._tokenizer.decode(list(ids)))

    def incremental_decoder(self, preceding: Sequence[int] = ()) -> IncrementalDecoder:
        """Return a decoder for tokens that come one by one.

        `preceding` is the end of the text that they continue, which decides whether a first space is kept.
        """
        return IncrementalDecoder(self._tokenizer, preceding)

    def id_of(self, token: str) -> int | None:
        """Return the id of the token that has exactly this text, or None if there is none."""
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def truncating(self, length: int) -> Any:
        """Return a tokenizer of the library that truncates each text to `length` tokens, special tokens included."""
        tokenizer = self._parse()
        tokenizer.enable_truncation(length)
        return tokenizer

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """A second tokenizer of the library, which reads a control token's text as ordinary text."""
        tokenizer = self._parse()
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _parse(self) -> Any:
        """Return a new tokenizer of the library, without the padding and truncation that the file may set."""
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def checked_text(text: str) -> str:
    """Return the text, or raise an InputError if it is not valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: it has {text[error.start]!a} at {error.start}") from None
    return text
