"""Between text and token ids."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.sources.folder import ModelFolder

FILE = "tokenizer.json"
_BREAK = "\udfff"
"""Put inside a control token's spelling to disarm it. No valid text holds a lone surrogate."""


class Tokenizer:
    def __init__(self, folder: ModelFolder, name: str = FILE) -> None:
        try:
            self.definition = folder.path(name).read_text("utf-8-sig")
            self._inner = self._parse()
        except ModelError:
            raise
        except Exception as error:  # The library raises a bare Exception.
            raise ModelError(f"{name} of {folder.name} cannot be read: {error}") from error
        added = self._inner.get_added_tokens_decoder()
        self._controls = {token.content: number for number, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(self._controls, key=len, reverse=True))) or "(?!)"
        self._control, self._before_control = (
            re.compile(f"({spellings})"),
            re.compile(f"(?=(?:{spellings}))(.)", re.DOTALL),
        )

    def encode(self, text: str, at_start: bool = False) -> list[int]:
        """A control token's spelling is that token, unless `disarm` has been at it."""
        if _BREAK not in text:
            return list(self._inner.encode(text, add_special_tokens=at_start).ids)
        ids: list[int] = []
        for index, part in enumerate(self._control.split(text)):
            plain = part.replace(_BREAK, "")
            ids += [self._controls[part]] if index % 2 else self._plain.encode(plain, add_special_tokens=False).ids
        return ids

    def disarm(self, text: str) -> str:
        """Text that stays text when it is encoded, whatever is put around it."""
        return self._before_control.sub(rf"\1{_BREAK}", checked_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._inner.decode(list(ids)))

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)  # type: ignore[no-any-return]

    def truncating(self, length: int) -> Any:
        """The library's own tokenizer, which cuts a text to this many tokens, its markers included."""
        (parsed := self._parse()).enable_truncation(length)
        return parsed

    def decoding(self, after: Sequence[int] = ()) -> "Pieces":
        """`after` is the end of a text that the tokens continue, which decides whether a first space is kept."""
        return Pieces(self._inner, after)

    @cached_property
    def _plain(self) -> Any:
        plain = self._parse()
        plain.encode_special_tokens = True
        return plain

    def _parse(self) -> Any:
        parsed = tokenizers.Tokenizer.from_str(self.definition)
        parsed.no_truncation()
        parsed.no_padding()
        return parsed


class Pieces:
    """Text token by token. The bytes of a character wait until it is whole."""

    def __init__(self, tokenizer: Any, after: Sequence[int]) -> None:
        self._tokenizer, self._stream = tokenizer, tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in after:
            self(token)

    def __call__(self, token: int) -> str:
        return str(self._stream.step(self._tokenizer, token) or "")


def checked_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: it has {text[error.start]!a} at {error.start}") from None
    return text
