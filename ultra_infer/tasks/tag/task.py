"""The `tag` task: label each token of a text, and join the tokens into entities.

A text that is too long for the model is read in overlapping windows. Each token takes its label from the window in
which it is furthest from an edge, so an entity that crosses an edge stays whole.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt

from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.tokenizer import checked_text
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.image_settings import Labels, find_labels
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.tag.entities import Aggregation, TaggedText, TextToken, find_entities, tokens_of
from ultra_infer.tasks.text_encoder import TokenRow
from ultra_infer.tasks.text_task import (
    EncodedItem,
    EncoderOptions,
    TextConventions,
    TextTask,
    is_checkpoint_with_head,
    require_text,
)
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

MAX_CHARACTERS = 2**21
_DEFAULT_OVERLAP_SHARE = 1 / 4


class TagOptions(EncoderOptions):
    """The `options` of a token classifier."""

    aggregation: Aggregation = "first"
    """Which of a word's tokens decides its label. With `simple`, each token keeps its own, and may split the word."""
    overlap: NonNegativeInt | None = None
    """How many tokens neighbouring windows of a long text share. By default, a quarter of a window."""
    threshold: float = Field(0.0, ge=0, le=1)
    """An entity with a lower score is left out."""


class TaggerConventions(TextConventions):
    """Recognises a checkpoint with a head for each token."""

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return is_checkpoint_with_head(folder, "ForTokenClassification")


def _changed_entities(got: TaggedText, expected: TaggedText) -> Tally:
    got_spans, expected_spans = (
        {(entity.label, entity.start, entity.end) for entity in result.entities} for result in (got, expected)
    )
    return max(len(got_spans - expected_spans), len(expected_spans - got_spans)), len(expected_spans)


class TaggerTuning(Tuning):
    """`tune` counts the entities whose label or span changes."""

    metric = Metric(description="the share of changed entities", limit=0.02, unit="entities", compare=_changed_entities)

    def answer(self, task: Any, item: Any, hint: Any) -> Any:
        return task.predict(item)


@dataclass(frozen=True)
class _WindowedText:
    """A text's tokens, and where its windows are."""

    text: str
    tokens: list[TextToken]
    starts: list[int]
    """The index of each window's first token."""
    leading_specials: int
    """How many special tokens come before those of the text in each row."""


class Tagger(TextTask[TaggedText]):
    """Finds the entities in a text."""

    task = "tag"
    Options = TagOptions
    fixed_options = (*TextTask.fixed_options, "overlap")
    deployment_keys = ("options", "labels")
    conventions = TaggerConventions()
    tuning = TaggerTuning()

    def __init__(self, plan: Plan, options: TagOptions) -> None:
        super().__init__(plan, options)
        self.options = options
        self._tokenizer = self._vocabulary.truncating(None, options.lower_case)
        self._labels = Labels(find_labels(plan))
        shape = self._encoder.output.shape
        if shape and len(shape) != 3:
            raise ModelError(f"a tagger gives [batch, tokens, labels], and this model gives {self._encoder.output}")
        if shape and shape[2] > 0:
            self._labels.check(shape[2])

        self._window = self._encoder.max_tokens - self._tokenizer.num_special_tokens_to_add(False)
        self._overlap = int(self._window * _DEFAULT_OVERLAP_SHARE) if options.overlap is None else options.overlap
        if self._overlap >= self._window:
            raise SettingError(("options", "overlap"), f"must be less than a window, which has {self._window} tokens")

    def _encode(self, item: Any) -> EncodedItem:
        text = require_text(item)
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
        encoding = self._tokenizer.encode(checked_text(text))
        tokens = tokens_of(text, encoding)
        if not tokens:
            return EncodedItem([], _WindowedText(text, [], [], 0))

        ids = encoding.ids
        first = encoding.sequence_ids.index(0)
        end = first + len(tokens)
        last_start = max(len(tokens) - self._window, 0)
        starts = [*range(0, last_start, self._window - self._overlap), last_start]
        rows = []
        for start in starts:
            row = ids[:first] + ids[first + start : min(first + start + self._window, end)] + ids[end:]
            rows.append(TokenRow(row, [0] * len(row)))
        return EncodedItem(rows, _WindowedText(text, tokens, starts, first))

    def _finish(self, item: EncodedItem, outputs: list[Array]) -> TaggedText:
        windowed: _WindowedText = item.context
        if not outputs:
            return TaggedText([])
        logits = self._join_windows(windowed, outputs).astype(np.float64)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores = exponentials / exponentials.sum(axis=1, keepdims=True)

        labels = self._labels.names_of(range(scores.shape[1]))
        entities = find_entities(windowed.text, windowed.tokens, scores, labels, self.options.aggregation)
        return TaggedText([entity for entity in entities if entity.score >= self.options.threshold])

    def _join_windows(self, windowed: _WindowedText, outputs: list[Array]) -> Array:
        """Return the logits of each token of the text. Two windows share their overlap half and half."""
        starts = windowed.starts
        handovers = [(start + self._window + following) // 2 for start, following in itertools.pairwise(starts)]
        spans = itertools.pairwise([0, *handovers, len(windowed.tokens)])
        parts = []
        for output, start, (first, end) in zip(outputs, starts, spans, strict=True):
            offset = windowed.leading_specials - start
            parts.append(output[first + offset : end + offset])
        return np.concatenate(parts)
