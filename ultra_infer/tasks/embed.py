"""A text as a vector."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import InputError, ModelError
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.media.tokenizer import Tokenizer, checked_text
from ultra_infer.models.recipes import TextEncoder
from ultra_infer.runtime.graph_set import GraphSet
from ultra_infer.sources import huggingface, sentence_transformers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.batching import run_or_isolate
from ultra_infer.tasks.conventions import MAIN, Conventions, ModelSettings
from ultra_infer.tasks.options import Options
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import as_text
from ultra_infer.tasks.task import Task
from ultra_infer.tasks.tuning import Metric, Tally, Tuning

logger = logging.getLogger(__name__)

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda rows: rows.mean(0),
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "last": lambda rows: rows[-1],
}
_DEFAULT_BATCH_SIZE = 32
_SORTED_BATCHES = 8
_CHARACTERS_A_TOKEN = 100
"""No more of a text than this for each token of `max_length` is looked at."""


class EmbedOptions(Options):
    pooling: Literal["mean", "cls", "max", "last"] = "mean"
    normalize: bool = True
    max_length: int = Field(512, ge=3, le=2**20)
    """In tokens. A longer text is cut, with a warning in the log."""
    prefix: str = ""
    """What some models want before each text, such as 'query: '."""


class EmbedderConventions(Conventions):
    export_recipe = TextEncoder()
    folder_marker = huggingface.TOKENIZER_FILE

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return sentence_transformers.is_model(folder) or huggingface.is_text_encoder(folder)

    def model_settings(self, folders: Mapping[str, ModelFolder], cache: Cache) -> ModelSettings:
        if MAIN not in folders:
            return ModelSettings()
        return ModelSettings(options=sentence_transformers.embed_options(folders[MAIN], cache))


def _cosine_distance(got: Array, expected: Array) -> Tally:
    got = got.astype(np.float64)
    expected = expected.astype(np.float64)
    lengths = np.linalg.norm(got) * np.linalg.norm(expected)
    cosine = got @ expected / (lengths or 1)
    return float(np.maximum(1 - cosine, 0)), 1


class EmbedderTuning(Tuning):
    metric = Metric(
        description="1 minus the lowest cosine",
        limit=0.002,
        unit="texts",
        compare=_cosine_distance,
        enough=16,
        aggregate="worst",
    )


class Embedder(Task[str, Array]):
    """Turns a text into a vector."""

    task = "embed"
    takes = "text"
    api = "embeddings"
    Options = EmbedOptions
    output_suffixes = (".npz",)
    conventions = EmbedderConventions()
    tuning = EmbedderTuning()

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

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        options = plan.parse_options(EmbedOptions)
        task = cls(plan.graphs, Tokenizer(plan.tokenizer_folder()), options, plan.batch_size or _DEFAULT_BATCH_SIZE)
        task.load()
        return task

    def load(self) -> None:
        self._graphs.load({MAIN: self._feed([self._encode(self.example())])})

    def predict(self, text: str, /) -> Array:
        return self._embed([self._encode(text)])[0]

    def count_tokens(self, text: str) -> int:
        """How many the model reads of it."""
        return len(self._encode(text, quietly=True))

    def example(self) -> str:
        return str(self.item_reader().example())

    def result_as_json(self, result: Array) -> Any:
        return {"embedding": result.tolist()}

    def result_as_text(self, result: Array) -> str:
        return as_text({"embedding": result})

    def save(self, result: Array, item: Any, path: Path) -> None:
        write_arrays(path, {"embedding": result})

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
                    for index, result in zip(
                        indexes, run_or_isolate(self._embed, [results[i] for i in indexes]), strict=True
                    ):
                        results[index] = result
            yield from results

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
