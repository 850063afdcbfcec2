"""A run of tokens and its cache, which may lag behind: what it lacks is fed before the next step."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from ultra_infer.generation.decoder import Decoder
from ultra_infer.generation.images import ImageEncoder, Tile
from ultra_infer.generation.kv_cache import Cache
from ultra_infer.generation.prompts import Prompt
from ultra_infer.ir.tensor import Array

CHUNK = 256
"""Tokens in one step of a prefill. Attention's memory grows with it, and a stop is heard between steps."""
_SLOWER_AFTER_A_PAST = 3


class TokenSequence:
    def __init__(self, decoder: Decoder, images: ImageEncoder | None) -> None:
        self.tokens: list[int] = []
        self._decoder, self._images, self.cache = decoder, images, Cache(decoder)
        self._tiles: dict[int, Tile] = {}

    def extend(self, prompt: Prompt) -> None:
        self.cache.truncate(len(self.tokens))  # It may still hold a draft.
        self._tiles = prompt.tiles | self._tiles
        self.tokens += prompt.tokens

    def truncate(self, length: int) -> None:
        self.cache.truncate(length)
        gone = self.tokens[length:]
        del self.tokens[length:]
        if self._tiles and min(gone, default=0) < 0:
            self._tiles = {token: self._tiles[token] for token in self.tokens if token < 0}

    def shared_with(self, tokens: Sequence[int]) -> int:
        pairs = zip(self.tokens, tokens, strict=False)
        return next(
            (index for index, (one, other) in enumerate(pairs) if one != other), min(len(self.tokens), len(tokens))
        )

    def reusable(self, end: int) -> int:
        """Cuts the cache to what is worth keeping of the first `end` tokens, and returns its length."""
        kept = min(self.cache.open(), end)
        anew = end - kept > CHUNK and kept * _SLOWER_AFTER_A_PAST < min(end, self.cache.first_step)
        self.cache.truncate(0 if anew else kept)
        return self.cache.length()

    def catch_up(self, end: int, stop: threading.Event | None = None) -> bool:
        """Has the cache hold exactly the first `end` tokens. False if it was stopped first."""
        if not self._encode_tiles(self.tokens[self.reusable(end) : end], stop):
            return False
        while (start := self.cache.length()) < end:
            most = CHUNK if start else max(CHUNK, self.cache.first_step)
            tokens = self.tokens[start : min(start + most, end)]
            if stop and stop.is_set():
                return False
            self.cache.step(self.inputs(tokens, start, len(tokens) - 1), [])
        return True

    def step(
        self, tokens: Sequence[int], fetch: Sequence[str], settings: Mapping[str, Array] | None = None
    ) -> list[Array]:
        """Feeds tokens after those in the cache, with logits for each."""
        self._encode_tiles(tokens, None)
        return self.cache.step(self.inputs(tokens, self.cache.length(), 0), fetch, settings)

    def inputs(self, tokens: Sequence[int], past: int, first_logit: int) -> dict[str, Array]:
        rows = None
        for index, token in enumerate(tokens if self._images and min(tokens) < 0 else ()):
            if token < 0 and self._images:
                row = self._images.rows(tile := self._tiles[token])[tile.ids.index(token)]
                rows = np.zeros((len(tokens), len(row)), np.float32) if rows is None else rows
                rows[index] = row
        return self._decoder.feed(tokens, past, first_logit, rows)

    def close(self) -> None:
        self.tokens, self._tiles = [], {}
        self.cache.close()

    def _encode_tiles(self, tokens: Sequence[int], stop: threading.Event | None) -> bool:
        tiles = (self._tiles[token] for token in tokens if token < 0)
        return self._images is None or min(tokens, default=0) >= 0 or self._images.encode(tiles, stop)
