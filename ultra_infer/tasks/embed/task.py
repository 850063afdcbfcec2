"""The `embed` task: tokenise a text, run an encoder, and pool its tokens' states into one vector."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ContextLengthError, InputError, UnsupportedError, suggest
from ultra_infer.base.settings import SettingError
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.ir.tensor import Array
from ultra_infer.models.recipes import TextEncoder
from ultra_infer.sources import huggingface, sentence_transformers
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.tasks.embed.token_ids import row_from_ids
from ultra_infer.tasks.embed.vectors import Pooling, normalize, pool, read_layers
from ultra_infer.tasks.plan import Plan
from ultra_infer.tasks.results import as_text
from ultra_infer.tasks.similarity import lowest_cosine
from ultra_infer.tasks.text_encoder import TokenRow
from ultra_infer.tasks.text_task import EncodedItem, EncoderOptions, TextConventions, TextTask
from ultra_infer.tasks.tuning import Tuning

_POOLED_OUTPUT = "sentence_embedding"
"""The output of a model that pools by itself. Of any other model, the first output is used."""
_CLASSIFIER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


class EmbedOptions(EncoderOptions):
    """The `options` of an embedding model."""

    pooling: Pooling | Annotated[list[Pooling], Field(min_length=1)] = "mean"
    """How the states of a text's tokens become one vector. The vectors of several poolings are joined."""
    normalize: bool = True
    """Whether the vector is scaled to a length of 1."""
    dimensions: PositiveInt | None = None
    """Only this many of the vector's first values are kept, before it is normalised."""
    prefix: str | None = None
    """What some models want before each text, such as 'query: '. It wins over `prompt_name`."""
    prompts: dict[str, str] = Field(default_factory=dict)
    """Prefixes by name."""
    prompt_name: str | None = None
    """Which of `prompts` goes before a text, unless a call names another."""
    pool_prompt: bool = True
    """Whether the tokens of the prefix count in the pooling."""
    truncate: bool = True
    """Whether a text that is longer than `max_length` is cut. If not, it is refused."""


class EmbedderConventions(TextConventions):
    """Recognises sentence-transformers models and plain text encoders, and reads the former's options."""

    export_recipe = TextEncoder()

    def recognises_folder(self, folder: ModelFolder) -> bool:
        return sentence_transformers.is_model(folder) or huggingface.is_text_encoder(folder)

    def model_options(self, folder: ModelFolder, cache: Cache) -> dict[str, Any]:
        options = sentence_transformers.embed_options(folder, cache)
        if huggingface.has_head(folder, "ForCausalLM"):  # Only its last token has seen the whole text.
            options.setdefault("pooling", "last")
        return options

    def task_files(self, folder: ModelFolder) -> list[str]:
        files = [module.weights_file for module in sentence_transformers.modules_after_pooling(folder)]
        model_config = folder.first_json(sentence_transformers.MODEL_CONFIG_FILE)
        if model_config.get("default_prompt_name") or model_config.get("truncate_dim"):
            files.append(sentence_transformers.MODEL_CONFIG_FILE)
        return [*super().task_files(folder), *(name for name in files if name in folder)]


class EmbedderTuning(Tuning):
    """`tune` judges a configuration by the text whose vector it turns the furthest."""

    metric = lowest_cosine("texts")


@dataclass(frozen=True)
class _TextWithSettings:
    """A text, with what its call says in place of the options."""

    text: str | TokenRow
    prompt_name: str | None
    dimensions: int | None


@dataclass(frozen=True)
class _VectorSettings:
    first_pooled_token: int
    dimensions: int | None


class Embedder(TextTask[Array]):
    """Turns a text into a vector."""

    task = "embed"
    api = "embeddings"
    Options = EmbedOptions
    fixed_options = (*TextTask.fixed_options, "pooling")
    output_suffixes = (".npz",)
    conventions = EmbedderConventions()
    tuning = EmbedderTuning()
    options: EmbedOptions

    def __init__(self, plan: Plan, options: EmbedOptions) -> None:
        super().__init__(plan, options, _POOLED_OUTPUT)
        folder = plan.tokenizer_folder()
        _refuse_classifier(folder, self._encoder.output.name)
        self.options = options
        self._poolings = [options.pooling] if isinstance(options.pooling, str) else options.pooling
        self._layers = read_layers(folder)
        self._saved_truncation = sentence_transformers.saved_truncation(folder)
        if options.prompt_name is not None and options.prompt_name not in options.prompts:
            raise SettingError(("options", "prompt_name"), _no_such_prompt(options.prompt_name, options.prompts))
        self._check_dimensions()

    def predict(
        self, text: str, /, *, prompt_name: str | None = None, dimensions: int | None = None, **options: Any
    ) -> Array:
        """Return a text's vector, in float32. `prompt_name` and `dimensions` replace the options of those names."""
        return super().predict(_TextWithSettings(text, prompt_name, dimensions), **options)

    def batch_predict(
        self,
        items: Iterable[str],
        *,
        errors: str = "raise",
        prompt_name: str | None = None,
        dimensions: int | None = None,
        **options: Any,
    ) -> list[Any]:
        """Return each text's vector. With `errors="return"`, a bad text's error stands in its place."""
        if type(self).predict is not Embedder.predict:  # A subclass's `predict` gets each text as it is.
            return super().batch_predict(items, errors=errors, **options)
        texts = (_TextWithSettings(text, prompt_name, dimensions) for text in self._checked(items, errors))
        with self.using_options(options):
            return self._collect(self._predict_all(texts), errors)

    def raw_outputs(self, text: str, /) -> list[Array]:
        return [self.predict(text)]

    def count_tokens(self, text: str, prompt_name: str | None = None) -> int:
        """Return how many tokens the model reads for a text, with the prefix and after truncation."""
        return self.measure(text, prompt_name)[0]

    def measure(self, text: str | TokenRow, prompt_name: str | None = None) -> tuple[int, bool]:
        """Return how many tokens the model reads for a text, and whether the text is truncated."""
        row = self._row_of(text, self._prefix(prompt_name), warn=False)
        return len(row.ids), row.is_truncated

    def item_from_tokens(self, ids: Sequence[int]) -> TokenRow:
        """Check a text's token ids, and return an item that `batch_predict` takes in its place. It gets no prefix."""
        return row_from_ids(ids, self._tokenizer, self._encoder.max_tokens)

    def result_as_json(self, result: Array) -> Any:
        return {"embedding": result.tolist()}

    def result_as_text(self, result: Array) -> str:
        return as_text({"embedding": result})

    def save(self, result: Array, item: Any, path: Path) -> None:
        write_arrays(path, {"embedding": result})

    def _encode(self, item: str | _TextWithSettings) -> EncodedItem:
        if not isinstance(item, _TextWithSettings):
            item = _TextWithSettings(item, None, None)
        dimensions = self.options.dimensions if item.dimensions is None else item.dimensions
        if dimensions is not None and (not isinstance(dimensions, int | np.integer) or dimensions < 1):
            raise InputError(f"dimensions must be a whole number from 1 on, got {dimensions!r:.40}")
        prefix = self._prefix(item.prompt_name)
        row = self._row_of(item.text, prefix, warn=self.options.truncate)
        if row.is_truncated and not self.options.truncate:
            raise ContextLengthError(f"the text is longer than the model's {self._encoder.max_tokens} tokens")
        pools_every_token = self.options.pool_prompt or not prefix or isinstance(item.text, TokenRow)
        first_pooled_token = 0 if pools_every_token else self._prompt_length(prefix)
        return EncodedItem([row], _VectorSettings(first_pooled_token, dimensions))

    def _row_of(self, text: str | TokenRow, prefix: str, warn: bool) -> TokenRow:
        return text if isinstance(text, TokenRow) else self._row(text, prefix=prefix, warn=warn)

    def _prefix(self, prompt_name: str | None) -> str:
        options = self.options
        if prompt_name is None:
            return options.prompts.get(options.prompt_name or "", "") if options.prefix is None else options.prefix
        if prompt_name not in options.prompts:
            raise InputError(_no_such_prompt(prompt_name, options.prompts))
        return options.prompts[prompt_name]

    def _prompt_length(self, prefix: str) -> int:
        """Return how many tokens come before a text's own: the prefix, and any special token before that."""
        encoded = self._tokenizer.encode(prefix)
        ends_in_special_token = encoded.special_tokens_mask[-1:] == [1]
        return len(encoded.ids) - 1 if ends_in_special_token else len(encoded.ids)

    def _reduce(self, item: EncodedItem, output: Array) -> Array:
        """Return a text's whole vector from its output, which is [tokens, width] or is pooled already."""
        if output.ndim == 1:
            return output.copy()  # A view would keep the whole batch's output alive.
        vector = pool(output, self._poolings, item.context.first_pooled_token)
        for layer in self._layers:
            vector = layer(vector)
        return vector

    def _finish(self, item: EncodedItem, outputs: list[Array]) -> Array:
        (vector,) = outputs
        dimensions = item.context.dimensions
        if dimensions is not None and dimensions > len(vector):
            raise InputError(f"the model gives {len(vector)} dimensions, and cannot give {dimensions}")
        vector = vector[:dimensions]
        if self.options.normalize:
            vector = normalize(vector)
        # sentence-transformers does not normalise again after the cut that a model was saved with.
        return vector if dimensions else vector[: self._saved_truncation]

    def _check_dimensions(self) -> None:
        """Refuse at load what would fail every text, where the graph states its width."""
        *leading_sizes, width = self._encoder.output.shape or (-1,)
        if width < 1:
            return
        states = np.ones((1, width) if len(leading_sizes) == 2 else width, np.float32)
        available = len(self._reduce(EncodedItem([], _VectorSettings(0, None)), states))
        if (self.options.dimensions or 0) > available:
            raise SettingError(("options", "dimensions"), f"the model gives only {available}")


def _no_such_prompt(name: str, prompts: Mapping[str, str]) -> str:
    mend = suggest(name, prompts) if prompts else "The model has none. Name some in the option `prompts`."
    return f"there is no prompt {name!r:.60}. {mend}"


def _refuse_classifier(folder: ModelFolder, output_name: str) -> None:
    """Raise an UnsupportedError for a model that was made to give scores, since those are no embedding."""
    has_head = huggingface.has_head(folder, *_CLASSIFIER_HEADS) and not sentence_transformers.is_model(folder)
    if has_head or output_name == "logits":
        raise UnsupportedError(
            f"{folder.name} has a classifier head, so it gives logits and no embedding. "
            "Leave out `task`, or use an embedding model."
        )
