"""Reading a YAML file as plain data, and remembering the line of every key for error messages.

A file may come with a downloaded model, so it cannot construct objects, and its size and nesting are limited.
"""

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
"""The most values that a file may hold once its aliases are expanded."""

_TAG_PREFIX = "tag:yaml.org,2002:"
_MERGE_TAG = _TAG_PREFIX + "merge"
_DATA_TAGS = {
    _TAG_PREFIX + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")
}


@dataclass(frozen=True)
class Document:
    """The values of a YAML file, with where and how each one is written."""

    path: Path
    values: dict[str, Any]
    lines: dict[KeyPath, int] = field(default_factory=dict)
    """The line of each key and of each list item, counted from 1."""
    spellings: dict[KeyPath, str] = field(default_factory=dict)
    """Each scalar as it is written, for a caller that learns only later that a key holds text."""

    def place(self, key: KeyPath) -> str:
        """Return 'FILE, line N' for a key. If the file lacks the key, use the nearest key above it that it has."""
        while key:
            if key in self.lines:
                return f"{self.path}, line {self.lines[key]}"
            key = key[:-1]
        return str(self.path)


def read_yaml(path: Path, text_keys: Collection[str] = ()) -> Document:
    """Read a file that holds a mapping. Raise `ConfigError`, with the line if there is one, for any fault in it.

    Values under `text_keys` stay as they are spelt, so that the label 007 does not become the number 7.
    """
    content = _read_within_limit(path)
    _check_node_count(path, content)
    try:
        loader = _DataLoader(content, text_keys)
        root = loader.get_single_node()
        values = None if root is None else loader.convert(root, key=(), depth=0)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{path}, {_describe_error(error)}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold keys and values, such as `model: model.onnx`")
    return Document(path, values, loader.lines, loader.spellings)


def _read_within_limit(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    return content


def _check_node_count(path: Path, content: bytes) -> None:
    """Refuse a file with too many keys and values. libyaml counts them in a moment, where PyYAML would take seconds."""
    node_count = depth = 0
    with contextlib.suppress(yaml.YAMLError):  # The loader reports any other fault, in PyYAML's clearer words.
        for event in yaml.parse(content, yaml.CSafeLoader):
            node_count += isinstance(event, yaml.NodeEvent)
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if node_count > MAX_VALUES:
                raise ConfigError(f"{path} has more than the limit of {MAX_VALUES:,} keys and values")
            if depth > MAX_DEPTH:  # The loader refuses that as soon as it gets here.
                return


def _describe_error(error: yaml.MarkedYAMLError) -> str:
    """Return 'line N: PROBLEM' for an error that PyYAML or our loader raised."""
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    if repr("\t") in problem:
        problem = "YAML is indented with spaces, and this line has a tab"
    return f"line {line}: {problem}"


class _DataLoader(yaml.SafeLoader):
    """Lets PyYAML parse a file into nodes, and converts those itself into dicts, lists and scalars."""

    def __init__(self, content: bytes, text_keys: Collection[str]) -> None:
        super().__init__(content)
        self.lines: dict[KeyPath, int] = {}
        self.spellings: dict[KeyPath, str] = {}
        self._text_keys = text_keys
        self._parse_depth = 0
        self._alias_count = 0
        self._value_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Parse one node as PyYAML does, within the limits on nesting and on aliases."""
        if self.check_event(yaml.AliasEvent):
            self._alias_count += 1
        self._parse_depth += 1
        if self._parse_depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"the limit is {MAX_DEPTH} levels", problem_mark=self.get_mark())
        if self._alias_count > MAX_ALIASES:
            raise yaml.MarkedYAMLError(problem=f"the limit is {MAX_ALIASES} aliases", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self._parse_depth -= 1
        return node

    def convert(self, node: yaml.Node, key: KeyPath, depth: int) -> Any:
        """Return the value of the node at `key`, and record the lines and spellings within it."""
        # An alias is expanded here, so a small file that passed the parser's limits may still be huge or endless.
        self._value_count += 1
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            limit = f"{MAX_VALUES:,} values in {MAX_DEPTH} levels"
            raise _error_at(node, f"with its aliases expanded, the limit is {limit}")
        if node.tag not in _DATA_TAGS:
            tag = node.tag.replace(_TAG_PREFIX, "!!")
            raise _error_at(node, f"the tag {tag} is not allowed: this file holds only data")

        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return self._convert_sequence(node, key, depth + 1)
        return self._convert_scalar(node, key)

    def _convert_mapping(self, node: yaml.MappingNode, key: KeyPath, depth: int) -> dict[str, Any]:
        """Return a mapping's own entries, on top of those that it merges in with `<<`."""
        merged_entries: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        line_by_name: dict[str, int] = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise _error_at(name_node, "a key must be a word")
            name = name_node.value
            if name in line_by_name:
                raise _error_at(name_node, f"{name}: duplicate key, first given on line {line_by_name[name]}")
            line_by_name[name] = _line_of(name_node)

            if name_node.tag == _MERGE_TAG:
                merged_entries = self._convert_merge(name_node, value_node, key, depth) | merged_entries
            else:
                entries[name] = self.convert(value_node, (*key, name), depth)

        # The lines are recorded last, so that they replace those of merged keys with the same names.
        for name, line in line_by_name.items():
            self.lines[(*key, name)] = line
        return merged_entries | entries

    def _convert_merge(self, name_node: yaml.Node, value_node: yaml.Node, key: KeyPath, depth: int) -> dict[str, Any]:
        """Return the entries that a `<<` key brings in. If it lists several mappings, an earlier one wins."""
        sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
        entries: dict[str, Any] = {}
        for source in sources:
            if not isinstance(source, yaml.MappingNode):
                raise _error_at(name_node, "<< takes a mapping, or a list of them")
            entries = self.convert(source, key, depth) | entries
        return entries

    def _convert_sequence(self, node: yaml.SequenceNode, key: KeyPath, depth: int) -> list[Any]:
        items = []
        for index, item_node in enumerate(node.value):
            item_key = (*key, index)
            self.lines[item_key] = _line_of(item_node)
            items.append(self.convert(item_node, item_key, depth))
        return items

    def _convert_scalar(self, node: yaml.Node, key: KeyPath) -> Any:
        """Return None, a boolean, a number or a text.

        YAML 1.1 also reads `no` and `on` as booleans, 010 as eight, and 1:30 as ninety. Nobody means that, so only
        `true` and `false` are booleans here, and a number is what Python reads as one.
        """
        kind = node.tag.removeprefix(_TAG_PREFIX)
        text = node.value
        self.spellings[key] = text

        if _innermost_name(key) in self._text_keys:
            # `labels: null` means that there are none, but an item of the list may be the word null.
            is_list_item = isinstance(key[-1], int)
            return None if kind == "null" and not is_list_item else text
        if kind == "null":
            return None
        if kind == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        # Any plain scalar is tried as a number, because YAML 1.1 takes 1e-3 for a text.
        is_plain = not getattr(node, "style", None)
        if kind in ("int", "float") or is_plain:
            return _number_or_text(text)
        return text


def _innermost_name(key: KeyPath) -> str | None:
    """Return the last part of a key that is not a list index."""
    return next((part for part in reversed(key) if isinstance(part, str)), None)


def _number_or_text(text: str) -> int | float | str:
    """Return the number that a text spells, or else the text. Words such as `nan` and `inf` stay text."""
    if any(character.isdigit() for character in text):
        for number_type in (int, float):
            with contextlib.suppress(ValueError):
                return number_type(text)
    return text


def _line_of(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
