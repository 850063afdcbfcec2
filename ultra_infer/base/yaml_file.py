"""Reading YAML as plain data, within limits, and remembering the line of every key."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.settings import KeyPath

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_ALIASES = 100
MAX_VALUES = 100_000
"""Counted with aliases expanded."""

_TAG = "tag:yaml.org,2002:"
_PLAIN = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}


@dataclass(frozen=True)
class Document:
    path: Path
    values: dict[str, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    """Each scalar as it is written, for a reader who learns only later that a key holds text."""

    def place(self, key: KeyPath) -> str:
        """'FILE, line N' of a key, or of the nearest key above it that the file has."""
        line = next((self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), None)
        return f"{self.path}, line {line}" if line else str(self.path)


def read_yaml(path: Path, text_keys: Collection[str] = ()) -> Document:
    """Values under `text_keys` stay as they are spelt, so that the label 007 is not the number 7."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    try:
        loader = _Loader(data, text_keys)
        root = loader.get_single_node()
        values = None if root is None else loader.plain(root, ())
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, and this line has a tab"
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold keys and values, such as `model: model.onnx`")
    return Document(path, values, loader.lines, loader.spellings)


class _Loader(yaml.SafeLoader):
    def __init__(self, data: bytes, text_keys: Collection[str]) -> None:
        super().__init__(data)
        self.lines: dict[KeyPath, int] = {}
        self.spellings: dict[KeyPath, str] = {}
        self._text_keys = text_keys
        self._depth = self._aliases = self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._aliases += self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH or self._aliases > MAX_ALIASES:
            limit = f"{MAX_DEPTH} levels" if self._depth > MAX_DEPTH else f"{MAX_ALIASES} aliases"
            raise yaml.MarkedYAMLError(problem=f"the limit is {limit}", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def plain(self, node: yaml.Node, key: KeyPath, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise _at(node, f"with its aliases expanded, the limit is {MAX_VALUES:,} values in {MAX_DEPTH} levels")
        if node.tag not in _PLAIN:
            raise _at(node, f"the tag {node.tag.replace(_TAG, '!!')} is not allowed: this file holds only data")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*key, i): item.start_mark.line + 1 for i, item in enumerate(node.value)})
            return [self.plain(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        return self._scalar(node, key)

    def _mapping(self, node: yaml.MappingNode, key: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        first: dict[str, int] = {}
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise _at(name, "a key must be a word")
            if name.value in first:
                raise _at(name, f"{name.value}: duplicate key, first given on line {first[name.value]}")
            first[name.value] = name.start_mark.line + 1
            if name.tag != _TAG + "merge":
                own[name.value] = self.plain(value, (*key, name.value), depth)
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise _at(name, "<< takes a mapping, or a list of them")
                merged = self.plain(source, key, depth) | merged
        self.lines.update({(*key, name): line for name, line in first.items()})
        return merged | own

    def _scalar(self, node: yaml.Node, key: KeyPath) -> Any:
        kind, text = node.tag.removeprefix(_TAG), node.value
        self.spellings[key] = text
        name = next((part for part in reversed(key) if isinstance(part, str)), None)
        if kind == "null" and not (name in self._text_keys and isinstance(key[-1], int)):
            return None
        # YAML 1.1 also reads no and on as booleans, 010 as eight, and 1:30 as ninety. Nobody means that.
        if kind == "bool" and text.lower() in ("true", "false") and name not in self._text_keys:
            return text.lower() == "true"
        if name not in self._text_keys and (kind in ("int", "float") or not getattr(node, "style", None)):
            for number in (int, float):
                with contextlib.suppress(ValueError):
                    return number(text) if any(map(str.isdigit, text)) else text
        return text


def _at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
