"""The special tokens with which a speech model is told what to do, and with which it marks times."""

from collections.abc import Mapping, Sequence
from typing import Any

from ultra_infer.base.errors import InputError, ModelError, suggest
from ultra_infer.media.tokenizer import Tokenizer
from ultra_infer.sources.folder import ModelFolder
from ultra_infer.sources.huggingface import CONFIG_FILE, GENERATION_CONFIG_FILE

_ENGLISH = "en"
_SMALLEST_MULTILINGUAL_VOCABULARY = 51865
_DEFAULT_LATEST_FIRST_TIMESTAMP = 50
_MAX_PROMPT_CHARACTERS = 10_000


class SpeechVocabulary:
    """A model's tokenizer and generation settings. Tokens from `first_timestamp` on are times within a window."""

    def __init__(self, folder: ModelFolder, size: int) -> None:
        self.tokenizer = Tokenizer(folder)
        self._folder_name = folder.name
        self._settings: Mapping[str, Any] = folder.first_json(GENERATION_CONFIG_FILE) or folder.first_json(CONFIG_FILE)

        self.start = self._special("<|startoftranscript|>")
        self.end = self._special("<|endoftext|>")
        self.no_timestamps = self._special("<|notimestamps|>")
        self.no_speech = self.no_timestamps - 1  # Its name differs between the model's versions.
        self.first_timestamp = self.no_timestamps + 1

        self.suppressed = [token for token in self._settings.get("suppress_tokens") or () if token < size]
        self.suppressed_at_start = [
            token for token in self._settings.get("begin_suppress_tokens") or () if token < size
        ]
        self.latest_first_timestamp: int | None = self._settings.get(
            "max_initial_timestamp_index", _DEFAULT_LATEST_FIRST_TIMESTAMP
        )

        self.is_multilingual: bool = self._settings.get("is_multilingual", size >= _SMALLEST_MULTILINGUAL_VOCABULARY)
        self.languages = self._language_tokens() if self.is_multilingual else {}
        """The token of each language, by its code."""

    def checked_language(self, language: object) -> str:
        """Return the code that the model has for a language. A region, as in pt-BR, is left out."""
        code = str(language).strip().lower().replace("_", "-").partition("-")[0]
        known = self.languages or [_ENGLISH]
        if code not in known:
            raise InputError(f"the model has no language with the code {language!r:.40}. {suggest(code, known)}")
        return code

    def only_language(self) -> str | None:
        """Return the language of a model that knows just one."""
        return None if self.is_multilingual else _ENGLISH

    def prompt_tokens(self, prompt: str, most: int) -> list[int]:
        """Return the tokens that present a text as what was said before. Of a long one, the end is kept."""
        text = prompt[-_MAX_PROMPT_CHARACTERS:].strip()
        if not text:
            return []
        tokens = self.tokenizer.encode(self.tokenizer.escape_controls(f" {text}"))
        return [self._special("<|startofprev|>"), *[token for token in tokens if token < self.end][-most:]]

    def task_tokens(self, language: str, translate: bool, timestamps: bool) -> list[int]:
        """Return the tokens that begin a window's text."""
        tokens = [self.start]
        if self.is_multilingual:
            tokens += [self.languages[language], self._special("<|translate|>" if translate else "<|transcribe|>")]
        return tokens if timestamps else [*tokens, self.no_timestamps]

    def text_of(self, tokens: Sequence[int]) -> str:
        """Return the words among these tokens."""
        return self.tokenizer.decode(token for token in tokens if token < self.end)

    def _special(self, text: str) -> int:
        token = self.tokenizer.id_of(text)
        if token is None:
            raise ModelError(f"the tokenizer of {self._folder_name} has no token {text}, which a speech model needs")
        return token

    def _language_tokens(self) -> dict[str, int]:
        """Return the languages that the settings list, or else those between the start token and the first task."""
        tokens: Mapping[str, int] | None = self._settings.get("lang_to_id")
        if not tokens:
            ids = range(self.start + 1, self._special("<|translate|>"))
            tokens = {text: token for text, token in self.tokenizer.control_tokens.items() if token in ids}
        return {text.strip("<|>"): token for text, token in tokens.items()}
