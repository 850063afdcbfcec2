"""The library's errors and its warning, and two helpers for messages about unknown words.

A good message names the thing that is wrong, what was expected, what came instead, and how to fix it.
"""

import difflib
from collections.abc import Iterable


class UltraInferError(Exception):
    """The base of every error that this library raises on purpose."""


class ConfigError(UltraInferError, ValueError):
    """An option, a flag or a deployment file is wrong."""


class InputError(UltraInferError, ValueError):
    """An input that was given to a model is wrong. The model stays usable."""


class ContextLengthError(InputError):
    """A prompt is too long for a language model."""


class ModelError(UltraInferError, RuntimeError):
    """The model is missing, damaged or not a model."""


class BackendUnavailableError(UltraInferError, RuntimeError):
    """The engine or the device is not on this machine."""


class UnsupportedError(UltraInferError, RuntimeError):
    """The request is valid, but this backend or model builder cannot honour it."""


class InferenceError(UltraInferError, RuntimeError):
    """A run failed inside the engine, or the runtime can no longer run."""


class RejectedInputError(InferenceError):
    """A run failed on the inputs' own values or shapes, such as an index that is out of range."""


class AccuracyWarning(UserWarning):
    """The engine is known to deviate from the ONNX specification on this model."""


def suggest(word: object, known: Iterable[str]) -> str:
    """Return a sentence that ends a message about an unknown word.

    The sentence offers the closest of the `known` words, or lists them all if none is close. Letter case is ignored.
    """
    spellings = {choice.lower(): choice for choice in known}
    if not spellings:
        return "There are none."
    close_matches = difflib.get_close_matches(str(word).lower(), spellings, n=1)
    if close_matches:
        return f"Did you mean {spellings[close_matches[0]]!r}?"
    return f"Choose from: {', '.join(spellings.values())}."


def choose(what: str, value: object, known: Iterable[str]) -> str:
    """Return the lower-case word in `known` that `value` spells, in any letter case.

    If there is none, raise a `ConfigError` that calls the setting `what`, as in "unknown precision 'fp61'".
    """
    choices = list(known)
    word = str(value).strip().lower()
    if word not in choices:
        raise ConfigError(f"unknown {what} {value!r}. {suggest(value, choices)}")
    return word
