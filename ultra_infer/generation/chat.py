"""From a conversation to the text that the checkpoint's template makes of it."""

import base64
import binascii
import itertools
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError, ModelError, UltraInferError
from ultra_infer.media.image import ImageLike
from ultra_infer.sources.folder import ModelFolder

_ROLE = re.compile(r"[A-Za-z_]{1,32}")
_DATA_URL = re.compile(r"data:[^,]*;base64,")
Part = str | ImageLike


def is_image(part: object) -> bool:
    """A str never is: it is text, whatever it looks like."""
    return isinstance(part, os.PathLike | bytes | Image.Image) or (isinstance(part, np.ndarray) and part.ndim > 1)


def conversation(prompt: object) -> list[dict[str, Any]]:
    """Messages whose content is a list of texts and images. Anything but a list of messages is one user's content."""
    items = list(prompt) if isinstance(prompt, list | tuple) else [prompt]
    if not items:
        raise InputError("the prompt is an empty list")
    if not any(isinstance(item, Mapping) and "role" in item for item in items):
        items = [{"role": "user", "content": items}]
    messages = []
    for index, message in enumerate(items):
        if not (
            isinstance(message, Mapping) and "content" in message and _ROLE.fullmatch(str(message.get("role", "")))
        ):
            raise InputError(f"message {index} needs a `role`, which is one word, and a `content`; got {message!r:.80}")
        content = message["content"] if isinstance(message["content"], list | tuple) else [message["content"]]
        messages.append({**message, "content": [_part(part) for part in content if part is not None]})
    return messages


def _part(part: Any) -> Part:
    if isinstance(part, str) or is_image(part):
        return part  # type: ignore[no-any-return]
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if kind == "image" and is_image(part.get("image")):
        return part["image"]  # type: ignore[no-any-return]
    if kind == "image_url":
        url = str(given.get("url") if isinstance(given := part.get("image_url"), Mapping) else given)
        if not (start := _DATA_URL.match(url)):
            raise InputError(f"an image_url must be a base64 data URL, as nothing is fetched; got {url!r:.60}")
        try:
            return base64.b64decode(url[start.end() :])
        except (binascii.Error, ValueError) as error:
            raise InputError(f"an image_url is not valid base64: {error}") from error
    raise InputError(
        f"content is text, an image (a Path, bytes, a PIL image or an array) or a typed part; got {part!r:.80}"
    )


class ChatTemplate:
    """It comes with the checkpoint, so it runs in a sandbox."""

    def __init__(self, folder: ModelFolder, takes_images: bool) -> None:
        settings = folder.json("tokenizer_config.json") if "tokenizer_config.json" in folder else {}
        own = folder.json("chat_template.json") if "chat_template.json" in folder else settings
        source = own.get("chat_template")
        if isinstance(source, list):
            source = next((one["template"] for one in source if one.get("name") == "default"), None)
        if "chat_template.jinja" in folder:
            source = folder.path("chat_template.jinja").read_text("utf-8-sig")
        self.source: str | None = source
        self.tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._name, self._takes_images = folder.name, takes_images

    def render(self, messages: list[dict[str, Any]], disarm: Callable[[str], str]) -> str:
        prepared = [
            _disarmed({**message, "content": self._content(message["content"])}, disarm) for message in messages
        ]
        try:
            return self._template.render(messages=prepared, add_generation_prompt=True, **self.tokens)
        except UltraInferError:
            raise
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"the chat template of {self._name} failed: {error}") from error

    @cached_property
    def _template(self) -> jinja2.Template:
        extensions = ["jinja2.ext.loopcontrols"]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = lambda value, **style: json.dumps(value, **{"ensure_ascii": False} | style)
        sandbox.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        # These two tags only mark the assistant's words for training.
        return sandbox.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", self.source or ""))

    def _content(self, parts: list[Part]) -> str | list[dict[str, str]]:
        """Neighbouring texts are joined first, or a control token could be put together from its halves."""
        typed: list[dict[str, str]] = []
        for is_text, group in itertools.groupby(parts, lambda part: isinstance(part, str)):
            same = list(group)
            typed += (
                [{"type": "text", "text": "".join(map(str, same))}] if is_text else [{"type": "image"} for _ in same]
            )
        return typed or [{"type": "text", "text": ""}] if self._takes_images else "".join(one["text"] for one in typed)


def _disarmed(value: Any, disarm: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {_disarmed(key, disarm): _disarmed(item, disarm) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_disarmed(item, disarm) for item in value]
    return disarm(value) if isinstance(value, str) else value


def _refuse(message: str) -> NoReturn:
    raise InputError(f"the model's chat template refuses these messages: {message}")
