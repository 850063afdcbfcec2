"""A text as a vector."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.base.settings import StrictModel
from ultra_infer.ir.tensor import Array
from ultra_infer.media.tokenizer import Tokenizer, checked_text
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.tasks.task import MAIN, ItemError, Task

logger = logging.getLogger(__name__)

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda rows: rows.mean(0),
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "last": lambda rows: rows[-1],
}
_SORTED_BATCHES = 8
_CHARACTERS_A_TOKEN = 100
"""No more of a text than this for each token of `max_length` is looked at."""


class EmbedOptions(StrictModel):
    pooling: Literal["mean", "cls", "max", "last"] = "mean"
    normalize: bool = True
    max_length: int = Field(512, ge=3, le=2**20)
    """In tokens. A longer text is cut, with a warning in the log."""
    prefix: str = ""
    """What some models want before each text, such as 'query: '."""


class Embedder(Task[str, Array]):
    task = "embed"
    takes = "text"

    def __init__(self, graphs: GraphSet, tokenizer: Tokenizer, options: EmbedOptions, batch_size: int) -> None:
        signature = graphs.signature(MAIN)
        self._inputs = {info.name: info for info in signature.inputs}
        if "input_ids" not in self._inputs or not self._inputs.keys() <= set(_INPUTS):
            raise ModelError(f"an embedding model takes input_ids and some of {_INPUTS[1:]}, got {list(self._inputs)}")
        names = [info.name for info in signature.outputs]
        self._output = names.index("sentence_embedding") if "sentence_embedding" in names else 0
        self._rows, self._length = (max(size, 0) for size in self._inputs["input_ids"].shape or (0, 0))
        # Without a mask, padding would change the answer.
        super().__init__(graphs, self._rows or batch_size if "attention_mask" in self._inputs else 1)
        self._options, self._most = options, min(options.max_length, self._length or options.max_length)
        self._tokenizer = tokenizer.truncating(self._most)

    def load(self) -> None:
        self._graphs.load({MAIN: self._feed([self._encode(self.example())])})

    def predict(self, text: str, /) -> Array:
        return self._embed([self._encode(text)])[0]

    def count_tokens(self, text: str) -> int:
        """How many the model reads of it."""
        return len(self._encode(text, quietly=True))

    def example(self) -> str:
        return "A short sentence about rivers, railways and the town that lies between them."

    def raw_outputs(self, text: str, /) -> list[Array]:
        return [self.predict(text)]

    def _predict_all(self, items: Iterable[str]) -> Generator[Array | Exception]:
        """Texts of like length go together, so that little of a batch is padding."""
        remaining = iter(items)
        while window := list(itertools.islice(remaining, self.batch_size * _SORTED_BATCHES)):
            results: list[Any] = []
            for text in window:
                try:
                    results.append(self._encode(text))
                except InputError as error:
                    results.append(error)
            order = sorted((i for i, ids in enumerate(results) if isinstance(ids, list)), key=lambda i: len(results[i]))
            with self._graphs.loop(MAIN):
                while order:
                    longest = 1.5 * len(results[order[0]]) + 8
                    indexes = [index for index in order[: self.batch_size] if len(results[index]) <= longest]
                    del order[: len(indexes)]
                    for index, result in zip(indexes, self._each([results[i] for i in indexes]), strict=True):
                        results[index] = result
            yield from results

    def _each(self, texts: Sequence[list[int]]) -> Sequence[Array | Exception]:
        try:
            return self._embed(texts)
        except ItemError as error:
            return [error] if len(texts) == 1 else [self._each([ids])[0] for ids in texts]

    def _encode(self, text: str, quietly: bool = False) -> list[int]:
        if not isinstance(text, str):
            raise InputError(f"this task takes a text, got {type(text).__name__}")
        encoded = self._tokenizer.encode(self._options.prefix + checked_text(text[: self._most * _CHARACTERS_A_TOKEN]))
        if encoded.overflowing and not quietly:
            logger.warning("a text of %d characters is cut to the model's %d tokens", len(text), self._most)
        if not encoded.ids:
            raise InputError("the text is empty")
        return list(encoded.ids)

    def _feed(self, texts: Sequence[list[int]]) -> dict[str, Array]:
        texts = [*texts, *[texts[-1]] * (self._rows - len(texts))]
        places = np.arange(self._length or max(map(len, texts)))
        mask = places < np.array([len(ids) for ids in texts])[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(texts)
        values = dict(zip(_INPUTS, (ids, mask, np.zeros_like(ids), places * mask), strict=True))
        return {name: values[name].astype(info.dtype) for name, info in self._inputs.items()}

    def _embed(self, texts: Sequence[list[int]]) -> list[Array]:
        output = self._graphs.run(MAIN, self._feed(texts))[self._output].astype(np.float32, copy=False)
        pool = _POOLINGS[self._options.pooling]
        vectors = [pool(row[: len(ids)]) if row.ndim == 2 else row for row, ids in zip(output, texts, strict=False)]
        return [
            one / (max(np.linalg.norm(one), np.float32(1e-12)) if self._options.normalize else 1) for one in vectors
        ]
