"""The `classify_text` task: name what a text says, or how a pair of texts relate."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.ir.tensor import Array
from ultra_infer.sources import huggingface
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.classification import Classification, changed_labels, scores_of
from ultra_infer.tasks.image_settings import Labels, find_labels
from ultra_infer.tasks.items import Body, Item, ItemReader
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.readers import TextColumns, TextReader, parse_json
from ultra_infer.tasks.results import write_result
from ultra_infer.tasks.text_task import (
    EncodedItem,
    EncoderOptions,
    TextConventions,
    TextTask,
    is_checkpoint_with_head,
    is_scorer_of_pairs,
)
from ultra_infer.tasks.tuning import Tuning

_PAIR_KEYS = ("text", "text_pair")
_ACTIVATION_BY_PROBLEM = {"regression": "none", "multi_label_classification": "sigmoid"}


class ClassifyTextOptions(EncoderOptions):
    """The `options` of a text classifier."""

    top_k: PositiveInt = 5
    activation: Literal["auto", "softmax", "sigmoid", "none"] = "auto"
    """What turns the logits into scores. auto is softmax, or sigmoid for a model with one output."""


class TextClassifierConventions(TextConventions):
    """Recognises a checkpoint with a head for whole texts, unless that scores documents for a query."""

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return is_checkpoint_with_head(folder, "ForSequenceClassification") and not is_scorer_of_pairs(folder)

    def model_options(self, folder: ModelFolder, cache: Cache) -> dict[str, Any]:
        options = super().model_options(folder, cache)
        problem_type = folder.first_json(huggingface.CONFIG_FILE).get("problem_type")
        if problem_type in _ACTIVATION_BY_PROBLEM:
            options["activation"] = _ACTIVATION_BY_PROBLEM[problem_type]
        return options


class TextClassifierTuning(Tuning):
    """`tune` counts the texts whose best label changes."""

    metric = changed_labels("texts")
    judging_options = {"top_k": 2}  # noqa: RUF012 - One score alone would look like a model with one output.

    def answer(self, task: Any, item: Any, hint: Any) -> Any:
        return task.predict(item)


class PairColumns(TextColumns):
    text_pair: str | None = None


class TextPairReader(TextReader):
    """An item is a text. A row or a JSON request may add a second one, as `text_pair`."""

    columns = PairColumns
    text_columns = (*TextReader.text_columns, "text_pair")

    def from_row(self, row: Mapping[str, Any], base: Path) -> Item:
        first = super().from_row(row, base)
        return Item((first.value, row["text_pair"])) if "text_pair" in row else first

    def from_body(self, body: Body) -> Item:
        value = parse_json(body.data, "the body") if body.is_json else None
        is_pair = isinstance(value, list) or (isinstance(value, dict) and "text_pair" in value)
        return Item(value) if is_pair else super().from_body(body)

    def decode(self, value: Any, options: object) -> Any:
        return value


class TextClassifier(TextTask[Classification]):
    """Names the classes of a text, or of a pair: `(first, second)` or `{"text": first, "text_pair": second}`."""

    task = "classify_text"
    Options = ClassifyTextOptions
    deployment_keys = ("options", "labels")
    output_suffixes = (".json", ".txt")
    conventions = TextClassifierConventions()
    tuning = TextClassifierTuning()

    def __init__(self, plan: Plan, options: ClassifyTextOptions) -> None:
        super().__init__(plan, options)
        self.options = options
        self._labels = Labels(find_labels(plan))
        shape = self._encoder.output.shape
        if shape and len(shape) > 2:
            raise ModelError(f"a text classifier gives [batch, classes], and this model gives {self._encoder.output}")
        if shape and len(shape) == 2 and shape[1] > 0:
            self._labels.check(shape[1])

    @classmethod
    def item_reader(cls) -> ItemReader:
        return TextPairReader()

    def save(self, result: Classification, item: Any, path: Path) -> None:
        write_result(result, path)

    def _encode(self, item: Any) -> EncodedItem:
        return EncodedItem([self._row(*_texts_of(item))])

    def _finish(self, item: EncodedItem, outputs: list[Array]) -> Classification:
        (logits,) = outputs
        activation = self.options.activation
        if activation == "auto":
            activation = "sigmoid" if len(logits) == 1 else "softmax"
        scores = scores_of(logits.astype(np.float64), activation)
        ids = np.argsort(-scores, kind="stable")[: self.options.top_k].tolist()
        return Classification(ids, scores[ids].tolist(), self._labels.names_of(ids))


def _texts_of(item: Any) -> list[Any]:
    """Return an item's one text, or the two of its pair."""
    if isinstance(item, Mapping):
        if "text" not in item or not set(item) <= set(_PAIR_KEYS):
            raise InputError(f"a pair has the keys text and text_pair, got {list(item)!r:.100}")
        return [item["text"]] if item.get("text_pair") is None else [item["text"], item["text_pair"]]
    if isinstance(item, list | tuple):
        if len(item) != 2:
            raise InputError(f"a pair has two texts, got {len(item)}. For several items, use batch_predict.")
        return list(item)
    return [item]
