"""Converting between text and token ids, with a model's tokenizer.json.

A control token, such as `<|im_end|>`, marks the structure of a chat. A user's text may contain the same characters,
and must not be read as that token. So a user's text is escaped before a chat template is put around it.
"""

import codecs
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from ultra_infer.base.errors import InputError, ModelError, UltraInferError
from ultra_infer.media.vocabularies import definition_from_vocabulary, vocabulary_files
from ultra_infer.sources.folder import ModelFolder

FILE = "tokenizer.json"

_ESCAPE_MARK = "\udfff"
"""This is put inside a control token's text to escape it. It is a lone surrogate, which no valid text holds."""
_SPLIT_MARK = "\udffd"
"""This is put inside the text of any other marker, whose two parts are then encoded one by one."""
_NEVER_MATCHES = "(?!)"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SOME_WORD = "a"
_HIDDEN_MARK = "\uffff"
"""Unicode sets this aside for a program's own use, so no text has it."""

_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(0x100) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}
"""Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on."""


class IncrementalDecoder:
    """Turns tokens into text one at a time. The bytes of a character are held back until it is complete.

    A tokenizer with byte fallback spells a rare character as one token for each byte. Those are decoded here, because
    the library turns a whole run of them into replacement characters if any part of it is no valid text.
    """

    def __init__(self, library_tokenizer: Any, preceding: Sequence[int]) -> None:
        self._tokenizer = library_tokenizer
        self._bytes = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)

        if any(self._tokenizer.decode([token, token]) for token in preceding):  # A lone space decodes to nothing.
            self._start_after_some_word()

    def add(self, token: int) -> str:
        """Return the text that this token completes, which may be empty."""
        byte = self._byte_of(token)
        if byte is None:
            unfinished_character = self._bytes.decode(b"", final=True)
            return unfinished_character + str(self._stream.step(self._tokenizer, token) or "")
        self._start_after_some_word()
        return self._bytes.decode(byte)

    def _byte_of(self, token: int) -> bytes | None:
        """Return the byte that a token such as <0xE6> stands for, or None for any other token."""
        spelling = _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        if spelling is None or self._tokenizer.decode([token]) == spelling[0]:
            return None
        return bytes.fromhex(spelling[1])

    def _start_after_some_word(self) -> None:
        """Have the library decode what follows as the middle of a text, where a token's first space is kept."""
        self._stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in self._tokenizer.encode(_SOME_WORD, add_special_tokens=False).ids:
            self._stream.step(self._tokenizer, token)


class Tokenizer:
    """A tokenizer of the `tokenizers` library that neither pads nor truncates, and that can escape control tokens."""

    def __init__(self, folder: ModelFolder, name: str = FILE) -> None:
        try:
            self.definition = _read_definition(folder, name)
            """The JSON text of the tokenizer's file."""
            self._tokenizer = self._parse()
        except UltraInferError:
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
        if _ESCAPE_MARK not in text and _SPLIT_MARK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=at_start).ids)

        ids: list[int] = []
        for index, part in enumerate(self._control_token.split(text)):
            is_control = index % 2 == 1  # `split` puts each match between the texts around it.
            if is_control:
                ids.append(self._control_ids[part])
            else:
                for piece in part.replace(_ESCAPE_MARK, "").split(_SPLIT_MARK):
                    ids += self._literal_tokenizer.encode(piece, add_special_tokens=False).ids
        return ids

    def escape_controls(self, text: str) -> str:
        """Return the text in a form in which `encode` finds no control token, whatever is put around it."""
        return self._first_character_of_control.sub(rf"\1{_ESCAPE_MARK}", checked_text(text))

    def escape_markers(self, text: str, markers: Iterable[str]) -> str:
        """Do as `escape_controls` does, and also keep these markers from getting the tokens that they usually have."""
        escaped = self.escape_controls(text)
        for marker in markers:
            escaped = escaped.replace(marker, marker[0] + _SPLIT_MARK + marker[1:])
        return escaped

    def vocabulary(self) -> dict[str, int]:
        """Return the id of each token, by its spelling."""
        return dict(self._tokenizer.get_vocab())

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of these tokens, without the control tokens."""
        return str(self._tokenizer.decode(list(ids)))

    def incremental_decoder(self, preceding: Sequence[int] = ()) -> IncrementalDecoder:
        """Return a decoder for tokens that come one by one.

        `preceding` is the end of the text that they continue, which decides whether a first space is kept.
        """
        return IncrementalDecoder(self._tokenizer, preceding)

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes in the middle of a text, which may be part of a character, or a control's text."""
        spelling: str = self._tokenizer.id_to_token(token) or ""
        if spelling in self._control_ids:
            return spelling.encode()
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        text = self.incremental_decoder(self.encode(_SOME_WORD)).add(token)
        is_part_of_a_character = not text or "\N{REPLACEMENT CHARACTER}" in text
        if is_part_of_a_character and all(letter in _BYTE_OF_LETTER for letter in spelling):
            return bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """The id of each control token, by its text."""
        return self._control_ids

    def definition_with_hidden_controls(self) -> str:
        """Return `definition` with the control tokens renamed, so that no text is ever read as one of them.

        Any other added token in angle brackets, such as `<think>`, counts as one here.
        """
        definition = json.loads(self.definition)
        new_names = {}
        for added in definition["added_tokens"]:
            if added["special"] or (added["content"].startswith("<") and added["content"].endswith(">")):
                new_names[added["content"]] = f"<{_HIDDEN_MARK}{added['id']}>"
                added["special"] = True
            added["content"] = new_names.get(added["content"], added["content"])

        model = definition["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {new_names.get(text, text): token for text, token in model["vocab"].items()}
        else:
            model["vocab"] = [[new_names.get(text, text), score] for text, score in model["vocab"]]
        if model.get("unk_token") in new_names:
            model["unk_token"] = new_names[model["unk_token"]]
        if "merges" in model:
            pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
            model["merges"] = [pair for pair in pairs if new_names.keys().isdisjoint([*pair, "".join(pair)])]
        decoder = definition.get("decoder") or {}
        if decoder.get("type") == "Metaspace":  # The grammar library knows this decoder only in its spelt-out form.
            as_space = {"type": "Replace", "pattern": {"String": decoder["replacement"]}, "content": " "}
            definition["decoder"] = {"type": "Sequence", "decoders": [as_space, {"type": "ByteFallback"}]}
        return json.dumps(definition)

    def id_of(self, token: str) -> int | None:
        """Return the id of the token that has exactly this text, or None if there is none."""
        token_id: int | None = self._tokenizer.token_to_id(token)
        return token_id

    def truncating(self, length: int | None, lower_case: bool = False) -> Any:
        """Return a tokenizer of the library that truncates each text to `length` tokens, special tokens included.

        With None it truncates nothing. With `lower_case`, it first puts each text in lower case.
        """
        tokenizer = self._parse()
        if length is not None:
            tokenizer.enable_truncation(length)
        if lower_case:
            steps = [tokenizers.normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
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


def _read_definition(folder: ModelFolder, name: str) -> str:
    if name == FILE and vocabulary_files(folder):
        return definition_from_vocabulary(folder)
    return folder.path(name).read_text("utf-8-sig")


def checked_text(text: str) -> str:
    """Return the text, or raise an InputError if it is not valid Unicode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the text is not valid Unicode: it has {text[error.start]!a} at {error.start}") from None
    return text
