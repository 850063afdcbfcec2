"""The errors and the warning. A message names the thing, what was expected, what came, and the mend."""

import difflib
from collections.abc import Iterable


class UltraInferError(Exception):
    """The base of every error that this library raises on purpose."""


class ConfigError(UltraInferError, ValueError):
    """An option, a flag or a deployment file is wrong."""


class InputError(UltraInferError, ValueError):
    """What was given to a model is wrong. The model stays usable."""


class ModelError(UltraInferError, RuntimeError):
    """The model is missing, damaged or not a model."""


class BackendUnavailableError(UltraInferError, RuntimeError):
    """The engine or the device is not on this machine."""


class UnsupportedError(UltraInferError, RuntimeError):
    """The request is valid, but this backend or builder cannot honour it."""


class InferenceError(UltraInferError, RuntimeError):
    """A run failed inside the engine, or the runtime can no longer run."""


class AccuracyWarning(UserWarning):
    """The engine is known to deviate from the ONNX specification on this model."""


def suggest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: its near match, or else all the choices."""
    choices = {choice.lower(): choice for choice in known}
    if near := difflib.get_close_matches(str(word).lower(), choices, n=1):
        return f"Did you mean {choices[near[0]]!r}?"
    return f"Choose from: {', '.join(choices.values())}." if choices else "There are none."


def choose(what: str, value: object, known: Iterable[str]) -> str:
    """One of `known`, whatever the letter case of `value`."""
    choices = list(known)
    word = str(value).strip().lower()
    if word not in choices:
        raise ConfigError(f"unknown {what} {value!r}. {suggest(value, choices)}")
    return word
