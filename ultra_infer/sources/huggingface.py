"""Reading a Hugging Face config strictly: what a builder does not implement is an error."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.sources.folder import ModelFolder

Config = TypeVar("Config", bound=StrictModel)

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"

_NOT_TEXT_ENCODERS = ("HeadModel", "CLIPModel", "SiglipModel", "DecoderModel")
_BOOKKEEPING = """
    architectures model_type transformers_version torch_dtype dtype id2label label2id num_labels problem_type
    name_or_path finetuning_task task_specific_params tokenizer_class prefix transformers.js_config
    return_dict output_attentions output_hidden_states torchscript use_bfloat16 tf_legacy_loss
    initializer_range gradient_checkpointing chunk_size_feed_forward use_cache
    bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id tie_word_embeddings
"""
# Old versions of transformers wrote their text generation defaults into the config of every model.
_GENERATION = """
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids num_return_sequences output_scores return_dict_in_generate forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens
"""
_INERT = frozenset((_BOOKKEEPING + _GENERATION).split())
_INERT_WHEN_OFF = frozenset(
    ("pruned_heads", "is_decoder", "is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"),
) | {"cross_attention_hidden_size"}


def parse_config(schema: type[Config], values: Mapping[str, Any], source: str) -> Config:
    """Keys that cannot change a result are dropped, unless `schema` has them. Any other must be in it."""
    kept = {key: value for key, value in values.items() if key in schema.model_fields or _matters(key, value)}
    try:
        return parse_settings(schema, kept)
    except SettingError as error:
        unknown = len(error.key) == 1 and error.key[0] not in schema.model_fields and error.key[0] in kept
        problem = f"{error.key[0]} = {kept[str(error.key[0])]!r:.80}" if unknown else str(error)
        raise UnsupportedError(f"{source} has a setting that is not implemented: {problem}") from None


def _matters(key: str, value: object) -> bool:
    if key in _INERT_WHEN_OFF:
        return bool(value)
    return not (key in _INERT or key.startswith("_") or "dropout" in key)


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """The class names, as transformers would have them."""
    names = config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(config.get("num_labels", 2))}
    if not isinstance(names, Mapping) or set(names) != {str(index) for index in range(len(names))}:
        raise UnsupportedError("id2label in config.json must name each class from 0 up, with no gaps")
    return [str(names[str(index)]) for index in range(len(names))]


def architecture_name(folder: ModelFolder) -> str | None:
    """Return the transformers class that a checkpoint was saved from, such as ViTForImageClassification."""
    names = folder.first_json(CONFIG_FILE).get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def has_head(folder: ModelFolder, *endings: str) -> bool:
    """Tell whether the name of a checkpoint's class ends in one of these, such as ForObjectDetection."""
    return (architecture_name(folder) or "").endswith(endings)


def is_text_encoder(folder: ModelFolder) -> bool:
    """Tell whether a checkpoint has a tokenizer and no head, as BertModel does."""
    has_tokenizer = TOKENIZER_FILE in folder or "vocab.txt" in folder
    return has_tokenizer and has_head(folder, "Model") and not has_head(folder, *_NOT_TEXT_ENCODERS)
