"""A preprocessing step of a user's own: a class or a function that turns one picture into another."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic
from PIL import Image

from ultra_infer.base.entry_points import EntryPointGroup
from ultra_infer.base.errors import ConfigError, InputError, suggest
from ultra_infer.base.importing import Code
from ultra_infer.base.settings import KeyPath, SettingError, parse_settings
from ultra_infer.base.user_code import UserCodeError, failing_the_item, failing_the_load
from ultra_infer.media.image import read_image

INSTALLED_STEPS = EntryPointGroup("ultra_infer.steps")


@dataclass(frozen=True)
class CustomStep:
    """A step that is imported but not yet made, with the settings that the deployment gives it."""

    code: Code
    settings: Mapping[str, Any]

    @property
    def schema(self) -> object:
        """The step's `Options`, or None."""
        return getattr(self.code.target, "Options", None)


class ImageFunction:
    """A custom step that is ready to run. `key` is its place in the deployment, for errors in its settings."""

    def __init__(self, step: CustomStep, key: KeyPath) -> None:
        self._name = step.code.name
        try:
            with failing_the_load(f"making the step {self._name}"):
                self._function = _bind_settings(step.code.target, step.settings)
        except ConfigError as error:
            raise SettingError(key, f"{self._name}: {error}") from error

    def __call__(self, image: Image.Image) -> Image.Image:
        with failing_the_item(f"the step {self._name}"):
            result = self._function(image.copy())  # The image may be the caller's own, and the step may draw on it.
        if not isinstance(result, Image.Image | np.ndarray):
            raise UserCodeError(f"the step {self._name} must return a PIL image, got {type(result).__name__}")
        try:
            return read_image(result, "rgb")
        except InputError as error:
            raise UserCodeError(f"the step {self._name} must return a PIL image or its pixels: {error}") from None


def _bind_settings(target: Any, settings: Mapping[str, Any]) -> Callable[[Image.Image], object]:
    """Return a function of the image alone.

    A class with `Options` gets them as `self.options`, as a task does. Any other class gets the settings as its
    constructor's keyword arguments, and a function gets them after the image.
    """
    if not isinstance(target, type):
        if not callable(target):
            raise ConfigError(f"a step is a class or a function, got {type(target).__name__}")
        _check_arguments(target, settings, "image")
        return functools.partial(target, **settings)

    schema = getattr(target, "Options", None)
    if isinstance(schema, type) and issubclass(schema, pydantic.BaseModel):
        options = parse_settings(schema, settings)
        step = target()
        step.options = options
    else:
        _check_arguments(target, settings)
        step = target(**settings)

    if not callable(step):
        raise ConfigError("a step's class needs a method __call__(self, image) that returns an image")
    function: Callable[[Image.Image], object] = step
    return function


def _check_arguments(target: Any, settings: Mapping[str, Any], *positional: object) -> None:
    """Report a misspelt or missing setting at load, and not at the first image."""
    signature = inspect.signature(target)
    try:
        signature.bind(*positional, **settings)
    except TypeError as error:
        known = list(signature.parameters)[len(positional) :]
        for name in settings:
            if name not in known:
                raise ConfigError(f"unknown setting {name!r}. {suggest(name, known)}") from None
        raise ConfigError(str(error)) from None
