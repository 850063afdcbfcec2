"""What the tasks on a text encoder share: their options, their tokenizer, and the loop over their items."""

import itertools
import logging
from abc import abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from pydantic import Field

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.ir.tensor import Array
from ultra_infer.media.tokenizer import Tokenizer, checked_text
from ultra_infer.media.vocabularies import vocabulary_files
from ultra_infer.nn.weights import weight_files
from ultra_infer.sources import huggingface, sentence_transformers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.conventions import MAIN, Conventions, ModelSettings
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.task import ItemError, Task
from ultra_infer.tasks.text_encoder import EncoderRunner, TokenRow

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_CHARACTERS_PER_TOKEN = 100
"""A text is cut to this many characters for each token that the model reads, so that a huge one tokenises quickly."""
_BATCHES_SORTED_TOGETHER = 32


class EncoderOptions(Options):
    """The options that every task on a text encoder has."""

    max_length: int = Field(512, ge=3, le=2**20)
    """The most tokens that the model reads at once."""
    lower_case: bool = False
    """Whether a text is put in lower case before the tokenizer sees it."""


class TextConventions(Conventions):
    """A text model has a tokenizer beside it, and its configs say how long a text may be."""

    folder_marker = huggingface.TOKENIZER_FILE

    def model_settings(self, folders: Mapping[str, ModelFolder], cache: Cache) -> ModelSettings:
        return ModelSettings(options=self.model_options(folders[MAIN], cache) if MAIN in folders else {})

    def model_options(self, folder: ModelFolder, cache: Cache) -> dict[str, Any]:
        """Return the options that the model's own files give."""
        return {"max_length": huggingface.token_limit(folder)}

    def task_files(self, folder: ModelFolder) -> list[str]:
        return vocabulary_files(folder)


def is_checkpoint_with_head(folder: ModelFolder, head: str) -> bool:
    """Tell whether a folder has the weights of a model with this head. ONNX files alone load as a bare model."""
    has_head = huggingface.has_head(folder, head) and not sentence_transformers.is_model(folder)
    return has_head and bool(weight_files(folder))


def is_scorer_of_pairs(folder: ModelFolder) -> bool:
    """Tell whether a checkpoint with a head for whole texts is a cross-encoder that gives one score."""
    config = folder.first_json(huggingface.CONFIG_FILE)
    if len(huggingface.labels_of(config)) != 1:
        return False
    return config.get("problem_type") != "regression" or sentence_transformers.is_cross_encoder(folder)


@dataclass(frozen=True)
class EncodedItem:
    """One item as the model reads it."""

    rows: Sequence[TokenRow]
    context: Any = None
    """Whatever else the task needs to make its result."""


class TextTask(Task[Any, Result]):
    """Tokenises items, runs the rows of many items sorted by their length, and gives each item its own outputs."""

    takes = "text"
    fixed_options: ClassVar[tuple[str, ...]] = ("max_length", "lower_case")

    def __init__(self, plan: Plan, options: EncoderOptions, output_name: str = "logits") -> None:
        self._vocabulary = Tokenizer(plan.tokenizer_folder())
        self._encoder = EncoderRunner(plan, options.max_length, output_name)
        self._tokenizer = self._vocabulary.truncating(self._encoder.max_tokens, options.lower_case)
        super().__init__(plan.graphs, self._encoder.batch_size)

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        options: Any = plan.parse_options(cls.Options)
        task = cls(plan, options)
        task.load()
        return task

    def load(self) -> None:
        """Load the graph. `backend: fastest` times the backends on the example."""
        self._encoder.load(self._encode(self.example()).rows)

    def predict(self, item: Any, /, **options: Any) -> Result:
        """Return the result for one item. Keywords replace the deployment's options for this call."""
        with self.using_options(options):
            return self._predict_encoded(self._encode(item))

    def example(self) -> Any:
        return self.item_reader().example()

    def raw_outputs(self, item: Any, /) -> list[Array]:
        (outputs,) = self._run([self._encode(item)])
        if isinstance(outputs, Exception):
            raise outputs
        return outputs

    @property
    def items_at_once(self) -> int:
        """How many items are sorted together. With more of them, less of each batch is padding."""
        return self.batch_size * _BATCHES_SORTED_TOGETHER

    @abstractmethod
    def _encode(self, item: Any) -> EncodedItem:
        """Check an item, and return its rows."""

    def _reduce(self, item: EncodedItem, output: Array) -> Array:
        """Return what is kept of one row's output until its item is complete."""
        return output.copy()

    @abstractmethod
    def _finish(self, item: EncodedItem, outputs: list[Array]) -> Result:
        """Return an item's result, given what was kept of each of its rows."""

    def _predict_encoded(self, item: EncodedItem) -> Result:
        (outcome,) = self._finish_all([item])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _predict_all(self, items: Iterable[Any]) -> Generator[Result | Exception]:
        remaining = iter(items)
        while group := list(itertools.islice(remaining, self.items_at_once)):
            encoded: list[EncodedItem | Exception] = []
            for item in group:
                try:
                    encoded.append(self._encode(item))
                except ItemError as error:
                    encoded.append(error)
            results = iter(self._finish_all([item for item in encoded if isinstance(item, EncodedItem)]))
            for item in encoded:
                yield item if isinstance(item, Exception) else next(results)

    def _finish_all(self, items: Sequence[EncodedItem]) -> list[Result | Exception]:
        outcomes: list[Result | Exception] = []
        for item, outputs in zip(items, self._run(items), strict=True):
            try:
                outcomes.append(outputs if isinstance(outputs, Exception) else self._finish(item, outputs))
            except ItemError as error:
                outcomes.append(error)
        return outcomes

    def _run(self, items: Sequence[EncodedItem]) -> list[list[Array] | Exception]:
        """Return what is kept of each item's rows, or the first error among them."""
        rows = [row for item in items for row in item.rows]
        owners = [item for item in items for _ in item.rows]
        kept: list[Any] = [None] * len(rows)
        for index, output in self._encoder.run(rows):
            if isinstance(output, Exception):
                kept[index] = output
            elif not np.isfinite(output).all():
                kept[index] = InferenceError("the model gave NaN or infinity. Try a higher `precision`.")
            else:
                kept[index] = self._reduce(owners[index], output)

        remaining = iter(kept)
        by_item = [list(itertools.islice(remaining, len(item.rows))) for item in items]
        return [next((one for one in outputs if isinstance(one, Exception)), outputs) for outputs in by_item]

    def _row(self, *texts: str, prefix: str = "", warn: bool = True) -> TokenRow:
        """Return the tokens of a text or of a pair, truncated to the model's length. With `warn`, that is logged."""
        max_tokens = self._encoder.max_tokens
        max_characters = max_tokens * _MAX_CHARACTERS_PER_TOKEN
        first, *second = (checked_text(require_text(text)[:max_characters]) for text in texts)
        encoded = self._tokenizer.encode(prefix + first, *second)
        is_truncated = bool(encoded.overflowing) or max(map(len, texts)) > max_characters
        if is_truncated and warn:
            logger.warning("a text of %d characters is cut to the model's %d tokens", sum(map(len, texts)), max_tokens)
        if not encoded.ids:
            raise InputError("the text is empty")
        return TokenRow(encoded.ids, encoded.type_ids, is_truncated)


def require_text(value: object) -> str:
    """Return the value, or raise an InputError if it is not a text."""
    if not isinstance(value, str):
        raise InputError(f"this task takes a text, got {type(value).__name__}")
    return value
