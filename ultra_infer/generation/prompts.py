"""From what a caller gives to the tokens that a decoder reads."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultra_infer.base.errors import InputError, ModelError, UnsupportedError
from ultra_infer.generation.chat import ChatTemplate, conversation, is_image
from ultra_infer.generation.images import MARK, ImageEncoder, Tile
from ultra_infer.media.tokenizer import Tokenizer, checked_text

_CHARACTERS_A_TOKEN = 64
"""Text of more than this for each position of the context is refused before it is tokenized."""


@dataclass
class Prompt:
    tokens: list[int] = field(default_factory=list)
    tiles: dict[int, Tile] = field(default_factory=dict)
    """By each of their negative tokens."""
    last_text: str = ""
    continues: bool = True
    """Whether the answer goes on from this text, rather than starting a turn."""


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    template: ChatTemplate
    images: ImageEncoder | None
    vocabulary: int
    context: int

    def of_inputs(self, inputs: Any, at_start: bool) -> Prompt:
        """Text as it is, lists of token ids, and images, in order."""
        parts = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        parts = [parts] if parts and isinstance(parts[0], int | np.integer) else parts
        texts = [checked_text(part) for part in parts if isinstance(part, str)]
        self._check_size(texts)
        prompt = Prompt(last_text="".join(texts[-1:]))
        self._extend(prompt, parts, at_start)
        if not prompt.tokens:
            raise InputError("the input is empty. Give at least one text, list of token ids, or image.")
        return prompt

    def of_chat(self, given: object) -> Prompt:
        """Without a template, as for a base model, one user's content is taken as it is."""
        messages = conversation(given)
        parts = [part for message in messages for part in message["content"]]
        if self.template.source is None:
            if [message["role"] for message in messages] != ["user"]:
                raise UnsupportedError(
                    "this checkpoint has no chat template, so it takes a text and not a conversation"
                )
            return self.of_inputs(parts, at_start=True)
        texts, pictures = [part for part in parts if isinstance(part, str)], [part for part in parts if is_image(part)]
        self._check_size(texts)
        if pictures:
            self._encoder()
        text = self.template.render(messages, self.tokenizer.escape_controls)
        pieces = text.split(MARK) if self.images else [text]
        if len(pieces) != len(pictures) + 1:
            raise ModelError(
                f"the chat template makes room for {len(pieces) - 1} images, and there are {len(pictures)}"
            )
        prompt = Prompt(last_text="".join(texts[-1:]), continues=False)
        self._extend(prompt, [*itertools.chain(*zip(pieces, pictures, strict=False)), pieces[-1]], at_start=False)
        return prompt

    def token_ids(self, given: Any) -> list[int]:
        if not isinstance(given, list | tuple | range | np.ndarray):
            raise InputError(f"an input is text, a list of token ids, or an image; got {type(given).__name__}")
        for token in given:
            if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < self.vocabulary:
                raise InputError(f"a token id is an integer from 0 to {self.vocabulary - 1}, got {token!r:.60}")
        return [int(token) for token in given]

    def _extend(self, prompt: Prompt, parts: Iterable[Any], at_start: bool) -> None:
        for part in parts:
            for piece in self._encoder().layout(part) if is_image(part) else [part]:
                if isinstance(piece, Tile):
                    prompt.tiles.update(dict.fromkeys(piece.ids, piece))
                    prompt.tokens += piece.ids
                elif isinstance(piece, str):
                    prompt.tokens += self.tokenizer.encode(piece, at_start and not prompt.tokens)
                else:
                    prompt.tokens += self.token_ids(piece)
            if len(prompt.tokens) > self.context and is_image(part):
                raise InputError(
                    f"the images take more than {len(prompt.tokens) - 1} tokens, and the context has {self.context}"
                )

    def _encoder(self) -> ImageEncoder:
        if self.images is None:
            raise InputError("this model takes only text, and got an image")
        return self.images

    def _check_size(self, texts: Sequence[str]) -> None:
        if (size := sum(map(len, texts))) > max(self.context * _CHARACTERS_A_TOKEN, 2**19):
            raise InputError(
                f"the prompt has {size} characters, far more than fit the context of {self.context} tokens"
            )
