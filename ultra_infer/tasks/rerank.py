"""The `rerank` task: a cross-encoder reads a query with each document, and the documents are sorted by its score."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import InputError, ModelError, suggest
from ultra_infer.ir.tensor import Array
from ultra_infer.sources import sentence_transformers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.classification import scores_of
from ultra_infer.tasks.items import Item, ItemReader, is_folder
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.readers import JsonReader, TextReader, parse_json
from ultra_infer.tasks.text_task import (
    EncodedItem,
    EncoderOptions,
    TextConventions,
    TextTask,
    is_checkpoint_with_head,
    is_scorer_of_pairs,
)
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

MAX_DOCUMENTS = 10_000
_KEYS = ("query", "documents", "top_k")
_REQUESTS_AT_ONCE = 16


class RerankOptions(EncoderOptions):
    """The `options` of a cross-encoder."""

    top_k: PositiveInt | None = None
    """How many of the best documents are returned. By default, all are."""
    activation: Literal["sigmoid", "none"] = "sigmoid"
    """What turns the model's logit into the score."""
    prefix: str = ""
    """What some models want before each query."""


@dataclass(frozen=True)
class Ranking:
    """The documents' places in the list that was given, and their scores, best first."""

    indices: list[int]
    scores: list[float]
    _token_count: int = field(default=0, repr=False, compare=False)

    @property
    def token_count(self) -> int:
        """How many tokens the model has read for all documents."""
        return self._token_count

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, ready for JSON."""
        return {"indices": self.indices, "scores": self.scores}

    def __str__(self) -> str:
        return "\n".join(f"{score:.4f}  {index}" for score, index in zip(self.scores, self.indices, strict=True))


class RerankerConventions(TextConventions):
    """Recognises a checkpoint whose head gives one score for a text."""

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return is_checkpoint_with_head(folder, "ForSequenceClassification") and is_scorer_of_pairs(folder)

    def model_options(self, folder: ModelFolder, cache: Cache) -> dict[str, Any]:
        return sentence_transformers.rerank_options(folder)


def _largest_shift(got: Array, expected: Array) -> Tally:
    """Return the largest change of a score, measured against the range of the scores, or 1 if that is less."""
    if not len(expected):
        return 0.0, 0
    return float(np.abs(got - expected).max() / max(np.ptp(expected), 1)), len(expected)


class RerankerTuning(Tuning):
    """`tune` compares the logits, since any rounding swaps the documents whose scores are nearly the same."""

    metric = Metric(
        description="the largest change of a logit, over the range of its query's logits",
        limit=0.02,
        unit="documents",
        compare=_largest_shift,
        min_units=16,
        aggregate="worst",
    )

    def answer(self, task: Any, item: Any, hint: Any) -> Array:
        return np.array(task.raw_outputs(item)).ravel()


class QueryReader(JsonReader):
    """An item is a query with its documents: as JSON, or as a command's arguments with the query first."""

    def from_arguments(self, arguments: Sequence[str]) -> list[Item]:
        first = arguments[0] if arguments else "{"
        if first.lstrip().startswith("{") or first.lower().endswith(self.suffixes) or is_folder(first):
            return super().from_arguments(arguments)
        if len(arguments) == 1:
            raise InputError('give the query and then its documents, or JSON: {"query": "...", "documents": [...]}')
        query, *documents = (TextReader().decode(item.value, None) for item in TextReader().from_arguments(arguments))
        return [Item({"query": query, "documents": documents}, first, "ranking")]

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        """Read the columns in any letter case. In a table, the cell `documents` holds a JSON list."""
        fields = {name.lower(): value for name, value in row.items()}
        if isinstance(fields.get("documents"), str):
            fields["documents"] = parse_json(fields["documents"], 'the column documents, such as ["one", "two"],')
        if isinstance(fields.get("top_k"), str) and fields["top_k"].strip().isdecimal():
            fields["top_k"] = int(fields["top_k"])
        return super().from_row(fields, base)

    def example(self) -> dict[str, Any]:
        documents = [TextReader().example(), "The bridge was built of stone and iron.", "Salt went up in the autumn."]
        return {"query": "What lies between the rivers?", "documents": documents}


class Reranker(TextTask[Ranking]):
    """Sorts documents by how well they answer a query. An item is `{"query": ..., "documents": [...]}`."""

    task = "rerank"
    takes = "json"
    api = "ranking"
    Options = RerankOptions
    conventions = RerankerConventions()
    tuning = RerankerTuning()

    def __init__(self, plan: Plan, options: RerankOptions) -> None:
        super().__init__(plan, options)
        self.options = options
        shape = self._encoder.output.shape or ()
        if any(size > 1 for size in shape[1:]):
            raise ModelError(f"a cross-encoder gives one score for a pair, and this model gives {self._encoder.output}")

    @classmethod
    def item_reader(cls) -> ItemReader:
        return QueryReader()

    @property
    def items_at_once(self) -> int:
        """Each item has many rows, so a few of them fill the batches."""
        return _REQUESTS_AT_ONCE

    def _encode(self, item: Any) -> EncodedItem:
        query, documents, top_k = _parts_of(item)
        rows = [self._row(query, document, prefix=self.options.prefix) for document in documents]
        return EncodedItem(rows, context=top_k or self.options.top_k)

    def _finish(self, item: EncodedItem, outputs: list[Array]) -> Ranking:
        logits = np.array(list(itertools.chain.from_iterable(outputs)), np.float64)
        best_first = np.argsort(-logits, kind="stable")[: item.context]
        scores = scores_of(logits[best_first], self.options.activation)
        return Ranking(best_first.tolist(), scores.tolist(), sum(len(row.ids) for row in item.rows))


def _parts_of(item: Any) -> tuple[str, Sequence[str], int | None]:
    """Check an item, and return its query, its documents and its `top_k`."""
    if not isinstance(item, Mapping):
        raise InputError(f'this task takes {{"query": "...", "documents": [...]}}, got {type(item).__name__}')
    for key in item:
        if key not in _KEYS:
            raise InputError(f"there is no key {key!r:.60}. {suggest(str(key)[:60], _KEYS)}")

    query, documents, top_k = (item.get(key) for key in _KEYS)
    if not isinstance(query, str):
        raise InputError(f"query must be a text, got {query!r:.60}")
    if not isinstance(documents, list | tuple):
        raise InputError(f"documents must be a list of texts, got {documents!r:.60}")
    if len(documents) > MAX_DOCUMENTS:
        raise InputError(f"there are {len(documents):,} documents, and the limit is {MAX_DOCUMENTS:,}")
    for index, document in enumerate(documents):
        if not isinstance(document, str):
            raise InputError(f"documents[{index}] must be a text, got {type(document).__name__}")
    if top_k is not None and (type(top_k) is not int or top_k < 1):
        raise InputError(f"top_k must be a whole number from 1 on, got {top_k!r:.60}")
    return query, documents, top_k
