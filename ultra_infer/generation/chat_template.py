"""A checkpoint's chat template, which turns messages into the text that the model was trained to continue."""

import itertools
import json
import re
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

import jinja2.sandbox

from ultra_infer.base.errors import InputError, ModelError, UltraInferError
from ultra_infer.generation.messages import ContentPart, Message
from ultra_infer.sources.folder import ModelFolder

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE_JSON = "chat_template.json"
_TEMPLATE_JINJA = "chat_template.jinja"

_GENERATION_TAGS = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
"""These two tags only mark the assistant's words for training, and Jinja does not know them."""


class ChatTemplate:
    """A Jinja template. It comes with the checkpoint and cannot be trusted, so it runs in a sandbox."""

    def __init__(self, folder: ModelFolder, takes_images: bool) -> None:
        tokenizer_config = folder.json(_TOKENIZER_CONFIG) if _TOKENIZER_CONFIG in folder else {}
        self.source = _read_source(folder, tokenizer_config)
        """The template's text, or None if the checkpoint has none, as with a base model."""
        self.special_tokens = _special_tokens(tokenizer_config)
        """The text of tokens such as `eos_token`, which the template can use as variables."""
        self._model_name = folder.name
        self._takes_images = takes_images

    def render(self, messages: Sequence[Message], escape: Callable[[str], str]) -> str:
        """Return the conversation's text, up to the start of the assistant's turn.

        `escape` is applied to every text in the messages, so that only the template can write control tokens.
        """
        escaped_messages = []
        for message in messages:
            content = self._template_content(message["content"])
            escaped_messages.append(_escape_texts({**message, "content": content}, escape))
        try:
            return self._compiled.render(messages=escaped_messages, add_generation_prompt=True, **self.special_tokens)
        except UltraInferError:
            raise
        except Exception as error:  # A template can raise anything.
            raise ModelError(f"the chat template of {self._model_name} failed: {error}") from error

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """The template, with the settings and the functions that transformers gives it."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse_messages, strftime_now=time.strftime)
        return sandbox.from_string(_GENERATION_TAGS.sub("", self.source or ""))

    def _template_content(self, parts: Sequence[ContentPart]) -> str | list[dict[str, str]]:
        """Return a message's content as the template expects it: typed parts if the model takes images, else text."""
        typed_parts = _typed_parts(parts)
        if self._takes_images:
            return typed_parts or [{"type": "text", "text": ""}]
        return "".join(part["text"] for part in typed_parts)


def _read_source(folder: ModelFolder, tokenizer_config: Mapping[str, Any]) -> str | None:
    """Return the template from chat_template.jinja, or else chat_template.json, or else the tokenizer's config."""
    config = folder.json(_TEMPLATE_JSON) if _TEMPLATE_JSON in folder else tokenizer_config
    source: str | list[Any] | None = config.get("chat_template")
    if _TEMPLATE_JINJA in folder:
        return folder.path(_TEMPLATE_JINJA).read_text("utf-8-sig")
    if isinstance(source, list):  # The checkpoint has several templates, each with a name.
        return next((entry["template"] for entry in source if entry.get("name") == "default"), None)
    return source


def _special_tokens(tokenizer_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config's entries such as `eos_token`. Each is stored as text, or as a dict with a `content`."""
    return {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in tokenizer_config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _typed_parts(parts: Sequence[ContentPart]) -> list[dict[str, str]]:
    """Return a dict with a `type` for each image, and for each run of texts.

    Neighbouring texts are joined before they are escaped, or a control token could be put together from its halves.
    """
    typed_parts: list[dict[str, str]] = []
    for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            typed_parts.append({"type": "text", "text": "".join(map(str, run))})
        else:
            typed_parts.extend({"type": "image"} for _ in run)
    return typed_parts


def _escape_texts(value: Any, escape: Callable[[str], str]) -> Any:
    """Return a copy of nested dicts and lists in which every text is escaped, the keys too."""
    if isinstance(value, Mapping):
        return {_escape_texts(key, escape): _escape_texts(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape_texts(item, escape) for item in value]
    if isinstance(value, str):
        return escape(value)
    return value


def _to_json(value: Any, **options: Any) -> str:
    """Stand in for Jinja's `tojson` filter, which would escape HTML and all that is not ASCII."""
    options.setdefault("ensure_ascii", False)
    return json.dumps(value, **options)


def _refuse_messages(reason: str) -> NoReturn:
    """Serve as the template's `raise_exception`, which it calls on a conversation that the model cannot take."""
    raise InputError(f"the model's chat template refuses these messages: {reason}")
