"""Bringing the forms in which a caller may give a prompt into one: a list of chat messages."""

import base64
import binascii
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

import numpy as np
from PIL import Image

from ultra_infer.base.errors import InputError
from ultra_infer.generation.results import ToolCall
from ultra_infer.media.documents import DocumentPage
from ultra_infer.media.image import ImageLike

ContentPart: TypeAlias = str | ImageLike
Message: TypeAlias = dict[str, Any]
"""A `role`, a `content` that is a list of texts and images, and any other keys that the caller gave.

`tool_calls` is there only if there are some. Each has OpenAI's form, with its `arguments` as a dict.
"""

MAX_MESSAGES = 10_000
"""A template takes time for each message, even an empty one, so their number has a limit of its own."""

_ROLE = re.compile(r"[A-Za-z_]{1,32}")
_DATA_URL_HEADER = re.compile(r"data:[^,]*;base64,")


def conversation(prompt: object) -> list[Message]:
    """Return the prompt as messages. Anything but a list of messages becomes the content of one user's message."""
    items = as_list(prompt)
    if not items:
        raise InputError("the prompt is an empty list")
    if len(items) > MAX_MESSAGES:
        raise InputError(f"a prompt may have at most {MAX_MESSAGES} messages or parts, got {len(items)}")
    has_messages = any(isinstance(item, Mapping) and "role" in item for item in items)
    if not has_messages:
        items = [{"role": "user", "content": items}]
    return [_read_message(index, item) for index, item in enumerate(items)]


def is_image(part: object) -> bool:
    """Return whether a part of a prompt is an image. A str never is: it is text, even if it looks like a path."""
    if isinstance(part, np.ndarray):
        return part.ndim > 1  # One axis makes it a list of token ids.
    return isinstance(part, os.PathLike | bytes | Image.Image | DocumentPage)


def as_list(value: object) -> list[Any]:
    """Return the items of a list or a tuple, and any other value as a list of one."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_message(index: int, message: Any) -> Message:
    has_content = isinstance(message, Mapping) and ("content" in message or message.get("tool_calls"))
    if not has_content or not _ROLE.fullmatch(str(message.get("role", ""))):
        raise InputError(f"message {index} needs a `role`, which is one word, and a `content`; got {message!r:.80}")
    parts = [_read_part(part) for part in as_list(message.get("content")) if part is not None]
    checked = {**message, "content": parts}
    calls = checked.pop("tool_calls", None)
    if calls:
        checked["tool_calls"] = [_read_call(index, call) for call in as_list(calls)]
    return checked


def _read_call(index: int, call: Any) -> dict[str, Any]:
    """Read a call of an earlier turn: one of a result's `tool_calls`, the same as a dict, or one of OpenAI's API."""
    if isinstance(call, ToolCall):
        call = dataclasses.asdict(call)
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"message {index} has a tool call without a name: {call!r:.80}")

    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given if isinstance(given, str) else json.dumps(given))
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"message {index} has a tool call whose arguments are no JSON object: {given!r:.80}")
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _read_part(part: Any) -> ContentPart:
    """Return a text or an image as it is, or take it out of a typed part as OpenAI's API has them."""
    if isinstance(part, str) or is_image(part):
        return cast(ContentPart, part)

    part_type = part.get("type") if isinstance(part, Mapping) else None
    if part_type == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    if part_type == "image" and is_image(part.get("image")):
        return cast(ContentPart, part["image"])
    if part_type == "image_url":
        image_url = part.get("image_url")
        url = image_url.get("url") if isinstance(image_url, Mapping) else image_url
        return _decode_data_url(str(url))
    raise InputError(
        f"content is text, an image (a Path, bytes, a PIL image or an array) or a typed part; got {part!r:.80}"
    )


def _decode_data_url(url: str) -> bytes:
    header = _DATA_URL_HEADER.match(url)
    if not header:
        raise InputError(f"an image_url must be a base64 data URL, as nothing is fetched; got {url!r:.60}")
    try:
        return base64.b64decode(url[header.end() :])
    except (binascii.Error, ValueError) as error:
        raise InputError(f"an image_url is not valid base64: {error}") from error
