"""Turning a caller's texts, images, token ids or chat messages into the tokens that a decoder reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ultra_infer.base.errors import ContextLengthError, InputError, ModelError, UnsupportedError
from ultra_infer.generation.answer_layout import AnswerLayout
from ultra_infer.generation.chat_template import ChatTemplate
from ultra_infer.generation.chat_text import render_chat
from ultra_infer.generation.config import GenerationConfig
from ultra_infer.generation.images import MARK, ImageEncoder, Tile
from ultra_infer.generation.messages import as_list, conversation, is_image
from ultra_infer.media.image import ImageLike
from ultra_infer.media.tokenizer import Tokenizer, checked_text

# Tokenizing takes time and memory, so a text that is far too long for the context is refused beforehand.
_MAX_CHARACTERS_PER_TOKEN = 64
_ALWAYS_TOKENIZED_CHARACTERS = 2**19


@dataclass(frozen=True)
class Prompt:
    """A prompt as tokens. A negative token stands for one row of an image tile's embeddings."""

    tokens: list[int]
    tiles: dict[int, Tile] = field(default_factory=dict)
    """The tile that each negative token belongs to."""
    last_text: str = ""
    """The last text that the caller gave, which `echo` repeats."""
    continues_text: bool = True
    """Whether the answer goes on from the prompt's text, rather than starting a turn of a chat."""
    layout: AnswerLayout = field(default_factory=AnswerLayout)
    """The parts that the answer may have."""
    source: list[int] = field(default_factory=list)
    """The tokens that an encoder reads. Only an encoder-decoder has them, and `tokens` then just start the answer."""


@dataclass(frozen=True)
class Prompter:
    """Makes the prompts of one model, and checks them against its vocabulary and its context."""

    tokenizer: Tokenizer
    template: ChatTemplate
    images: ImageEncoder | None
    """None if the model takes only text."""
    vocabulary_size: int
    context_length: int

    def of_inputs(self, inputs: Any, at_start: bool) -> Prompt:
        """Return the prompt of texts, lists of token ids and images, in order and without the chat template.

        `at_start` says that it begins a sequence, so that a first text gets the model's start token.
        """
        parts = as_list(inputs)
        is_one_list_of_ids = bool(parts) and isinstance(parts[0], int | np.integer)
        if is_one_list_of_ids:
            parts = [parts]
        texts = [checked_text(part) for part in parts if isinstance(part, str)]
        self._check_text_size(texts)

        tokens, tiles = self._tokenize(parts, at_start)
        if not tokens:
            raise InputError("the input is empty. Give at least one text, list of token ids, or image.")
        return Prompt(tokens, tiles, last_text=texts[-1] if texts else "")

    def of_chat(self, prompt: object, config: GenerationConfig | None = None) -> Prompt:
        """Return the prompt of chat messages, or of one user's texts and images, with the chat template applied.

        A model without a template, such as a base model, takes one user's content as it is.
        """
        messages = conversation(prompt)
        parts = [part for message in messages for part in message["content"]]
        if self.template.source is None:
            roles = [message["role"] for message in messages]
            if roles != ["user"]:
                raise UnsupportedError(
                    "this checkpoint has no chat template, so it takes a text and not a conversation"
                )
            return self.of_inputs(parts, at_start=True)

        texts = [part for part in parts if isinstance(part, str)]
        images = [part for part in parts if is_image(part)]
        self._check_text_size(texts)
        if images:
            self._require_image_encoder()
        chat = render_chat(messages, config or GenerationConfig(), self.template, self.tokenizer)
        self._check_text_size([chat.text])
        # The template writes the start token itself.
        tokens, tiles = self._tokenize(self._insert_images(chat.text, images), at_start=False)
        return Prompt(tokens, tiles, last_text=texts[-1] if texts else "", continues_text=False, layout=chat.layout)

    def checked_token_ids(self, token_ids: Any) -> list[int]:
        """Return a caller's token ids as a list, or raise an InputError if one is not in the vocabulary."""
        if not isinstance(token_ids, list | tuple | range | np.ndarray):
            raise InputError(f"an input is text, a list of token ids, or an image; got {type(token_ids).__name__}")
        for token in token_ids:
            is_integer = isinstance(token, int | np.integer) and not isinstance(token, bool)
            if not is_integer or not 0 <= token < self.vocabulary_size:
                raise InputError(f"a token id is an integer from 0 to {self.vocabulary_size - 1}, got {token!r:.60}")
        return [int(token) for token in token_ids]

    def _insert_images(self, rendered: str, images: Sequence[ImageLike]) -> list[str | ImageLike]:
        """Split the template's text at its image marks, and put the images in their places."""
        texts = rendered.split(MARK) if self.images else [rendered]
        mark_count = len(texts) - 1
        if mark_count != len(images):
            raise ModelError(f"the chat template makes room for {mark_count} images, and there are {len(images)}")
        parts: list[str | ImageLike] = [texts[0]]
        for image, text_after in zip(images, texts[1:], strict=True):
            parts += [image, text_after]
        return parts

    def _tokenize(self, parts: Iterable[Any], at_start: bool) -> tuple[list[int], dict[int, Tile]]:
        """Return the tokens of texts, lists of ids and images, and the tile of each negative token."""
        tokens: list[int] = []
        tiles: dict[int, Tile] = {}
        for part in parts:
            # An image becomes tiles, and the texts that the model expects around them.
            pieces = self._require_image_encoder().layout(part) if is_image(part) else [part]
            for piece in pieces:
                if isinstance(piece, Tile):
                    tiles.update(dict.fromkeys(piece.ids, piece))
                    tokens += piece.ids
                elif isinstance(piece, str):
                    tokens += self.tokenizer.encode(piece, at_start=at_start and not tokens)
                else:
                    tokens += self.checked_token_ids(piece)
            # This is checked after each image, so that the rest of too many are never decoded.
            if is_image(part) and len(tokens) > self.context_length:
                raise ContextLengthError(
                    f"the images take more than {len(tokens) - 1} tokens, and the context has {self.context_length}"
                )
        return tokens, tiles

    def _require_image_encoder(self) -> ImageEncoder:
        if self.images is None:
            raise InputError("this model takes only text, and got an image")
        return self.images

    def _check_text_size(self, texts: Sequence[str]) -> None:
        characters = sum(len(text) for text in texts)
        limit = max(self.context_length * _MAX_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENIZED_CHARACTERS)
        if characters > limit:
            raise ContextLengthError(
                f"the prompt has {characters} characters, far more than fit the context of {self.context_length} tokens"
            )
