"""The config files of Hugging Face checkpoints: what kind of model they describe, and how to parse them strictly.

A setting that we do not implement could change a model's answers, so it is an error and is never ignored.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from ultra_infer.base.errors import UnsupportedError
from ultra_infer.base.settings import SettingError, StrictModel, parse_settings
from ultra_infer.sources import timm
from ultra_infer.sources.folder import ModelFolder

_Schema = TypeVar("_Schema", bound=StrictModel)

CONFIG_FILE = "config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
VOCABULARY_FILE = "vocab.txt"

_USUAL_LABEL_COUNT = 2
_USUAL_TOKEN_LIMIT = 512
_LONGEST_REAL_LIMIT = 2**20
"""A tokenizer that has no limit saves a huge number as its `model_max_length`."""
_NOT_TEXT_ENCODERS = ("HeadModel", "CLIPModel", "SiglipModel", "DecoderModel")
"""The endings of class names that end in Model, as a plain text encoder's does, but belong to something else."""

_BOOKKEEPING_KEYS = """
    architectures model_type transformers_version torch_dtype dtype id2label label2id num_labels problem_type
    name_or_path finetuning_task task_specific_params tokenizer_class prefix transformers.js_config
    return_dict output_attentions output_hidden_states torchscript use_bfloat16 tf_legacy_loss
    initializer_range gradient_checkpointing chunk_size_feed_forward use_cache
    bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id tie_word_embeddings
"""
# Old versions of transformers wrote their text generation defaults into the config of every model.
_GENERATION_KEYS = """
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    bad_words_ids num_return_sequences output_scores return_dict_in_generate forced_bos_token_id
    forced_eos_token_id remove_invalid_values exponential_decay_length_penalty suppress_tokens
    begin_suppress_tokens
"""
_HARMLESS_KEYS = frozenset(_BOOKKEEPING_KEYS.split() + _GENERATION_KEYS.split())
"""The keys that cannot change what a graph computes, whatever their values."""
_HARMLESS_WHEN_OFF = (
    "pruned_heads",
    "is_decoder",
    "is_encoder_decoder",
    "add_cross_attention",
    "tie_encoder_decoder",
    "cross_attention_hidden_size",
)
"""The keys that change nothing as long as they are false, empty or null."""
_OLDER_SPELLINGS = ("rope_theta", "rope_scaling")
"""The keys that no schema has as fields, because it turns them into `rope_parameters`."""


def parse_config(schema: type[_Schema], values: Mapping[str, Any], source: str) -> _Schema:
    """Check a config's values against a schema. Raise `UnsupportedError`, naming `source`, if they do not fit.

    A key that the schema lacks is dropped if it cannot change a result, and is an error otherwise.
    """
    unimplemented = vars(schema).get("unimplemented_keys")
    relevant = {}
    for key, value in values.items():
        may_be_read = unimplemented is None or key in (*unimplemented, *_HARMLESS_WHEN_OFF, *_OLDER_SPELLINGS)
        if key in schema.model_fields or (may_be_read and _may_change_results(key, value)):
            relevant[key] = value
    try:
        return parse_settings(schema, relevant)
    except SettingError as error:
        problem = _describe_problem(error, schema, relevant)
        raise UnsupportedError(f"{source} has a setting that is not implemented: {problem}") from None


def _may_change_results(key: str, value: object) -> bool:
    if key in _HARMLESS_WHEN_OFF:
        return bool(value)
    is_private = key.startswith("_")
    is_for_training = "dropout" in key
    return not (key in _HARMLESS_KEYS or is_private or is_for_training)


def _describe_problem(error: SettingError, schema: type[StrictModel], values: Mapping[str, Any]) -> str:
    """Return what is wrong with a config. An unknown key is shown with its value, since it is no misspelling."""
    if len(error.key) == 1:
        key = error.key[0]
        if key in values and key not in schema.model_fields:
            return f"{key} = {values[str(key)]!r:.80}"
    return str(error)


def labels_of(config: Mapping[str, Any]) -> list[str]:
    """Return the class names in order. If the config has none, they are LABEL_0 and so on, as in transformers."""
    name_by_id = config.get("id2label")
    if not name_by_id:
        return [f"LABEL_{index}" for index in range(config.get("num_labels", _USUAL_LABEL_COUNT))]
    if isinstance(name_by_id, Mapping):
        ids = [str(index) for index in range(len(name_by_id))]
        if set(name_by_id) == set(ids):
            return [str(name_by_id[class_id]) for class_id in ids]
    raise UnsupportedError(f"id2label in {CONFIG_FILE} must name each class from 0 up, with no gaps")


def architecture_in(config: Mapping[str, Any]) -> str | None:
    """Return the transformers class that a config was saved from, such as ViTForImageClassification, if it says."""
    names = config.get("architectures")
    if isinstance(names, list) and names:
        return str(names[0])
    return timm.ARCHITECTURE_PREFIX + config["architecture"] if timm.is_checkpoint(config) else None


def architecture_name(folder: ModelFolder) -> str | None:
    """Return the transformers class that a folder's config.json names, or None if there is no such file or name."""
    return architecture_in(folder.first_json(CONFIG_FILE))


def has_head(folder: ModelFolder, *endings: str) -> bool:
    """Tell whether the name of a checkpoint's class ends in one of these, such as ForObjectDetection."""
    name = architecture_name(folder) or ""
    return name.endswith(endings)


def is_text_encoder(folder: ModelFolder) -> bool:
    """Tell whether a checkpoint has a tokenizer and no head, as BertModel does."""
    has_tokenizer = TOKENIZER_FILE in folder or VOCABULARY_FILE in folder
    return has_tokenizer and has_head(folder, "Model") and not has_head(folder, *_NOT_TEXT_ENCODERS)


def token_limit(folder: ModelFolder) -> int:
    """Return the most tokens that both a text encoder and its tokenizer take."""
    model_limit = folder.first_json(CONFIG_FILE).get("max_position_embeddings")
    tokenizer_limit = folder.first_json(TOKENIZER_CONFIG_FILE).get("model_max_length")
    limits: list[int] = [limit for limit in (model_limit, tokenizer_limit) if limit and limit <= _LONGEST_REAL_LIMIT]
    return min(limits, default=_USUAL_TOKEN_LIMIT)
