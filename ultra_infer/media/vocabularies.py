"""Making a tokenizer from the vocabulary files of a checkpoint that is older than tokenizer.json."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from ultra_infer.base.errors import ModelError, UnsupportedError
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, VOCABULARY_FILE

_WORDPIECE_TOKENS = {
    "unk_token": "[UNK]",
    "cls_token": "[CLS]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "mask_token": "[MASK]",
}
_WORDPIECE_CLASSES = ("Bert", "DistilBert", "Electra")
"""The tokenizers of transformers that are plain WordPiece, without `Tokenizer` or `TokenizerFast` in their names."""


def vocabulary_files(folder: ModelFolder) -> list[str]:
    """Return the files that stand in for a missing tokenizer.json."""
    return [VOCABULARY_FILE] if TOKENIZER_FILE not in folder and VOCABULARY_FILE in folder else []


def definition_from_vocabulary(folder: ModelFolder) -> str:
    """Return the text of the tokenizer.json that transformers would make of a folder's vocab.txt."""
    config = folder.first_json("special_tokens_map.json") | folder.first_json(TOKENIZER_CONFIG_FILE)
    _check_is_wordpiece(folder, config)
    special = {name: _content(config.get(name) or default) for name, default in _WORDPIECE_TOKENS.items()}
    words = folder.path(VOCABULARY_FILE).read_text("utf-8-sig").removesuffix("\n").split("\n")
    ids = {word: index for index, word in enumerate(words)}
    first, separator = special["cls_token"], special["sep_token"]
    if first not in ids or separator not in ids:
        raise ModelError(f"{VOCABULARY_FILE} of {folder.name} lacks {first} or {separator}")

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=special["unk_token"]))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing((separator, ids[separator]), (first, ids[first]))
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in special.values() if token in ids])
    added_ids = folder.first_json("added_tokens.json")
    tokenizer.add_tokens(sorted(added_ids, key=added_ids.__getitem__))
    return str(tokenizer.to_str())


def _check_is_wordpiece(folder: ModelFolder, config: Mapping[str, Any]) -> None:
    """Refuse a tokenizer that has a vocab.txt too, but splits words in its own way."""
    name = config.get("tokenizer_class")
    if name and name.removesuffix("Fast").removesuffix("Tokenizer") not in _WORDPIECE_CLASSES:
        raise UnsupportedError(
            f"{folder.name} has a {name} and no {TOKENIZER_FILE}. Save one with AutoTokenizer's save_pretrained."
        )


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
