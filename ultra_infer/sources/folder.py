"""A model's files, wherever they are."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.ir.model_file import check_start

_SIDE_FILES = (".json", ".jinja", "merges.txt", "vocab.txt", "inference.yml")


class ModelFolder:
    """A folder on the disk. File names are relative to it, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = str(root)

    @cached_property
    def files(self) -> list[str]:
        """The files at the top and one folder down, which is as deep as model layouts go."""
        paths = [*self.root.glob("*"), *self.root.glob("*/*")]
        names = (path.relative_to(self.root).as_posix() for path in paths if path.is_file())
        return sorted(name for name in names if not name.startswith(".") and "/." not in name)

    @property
    def side_files(self) -> list[str]:
        """Its configs and its tokenizer."""
        return [name for name in self.files if name.endswith(_SIDE_FILES)]

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def path(self, name: str) -> Path:
        if name not in self:
            raise ModelError(f"{self.name} has no {name}")
        return self.root / name

    def graph_path(self, name: str) -> Path:
        """A model file, with the weights files that it needs beside it."""
        return self.path(name)

    def on_disk(self) -> Path:
        """Return a folder on the disk that has all of the files."""
        return self.root

    def first_json(self, *names: str) -> dict[str, Any]:
        """Return the first of these JSON files that the folder has, or an empty dict."""
        for name in names:
            if name in self:
                return self.json(name)
        return {}

    def digest(self, name: str) -> str:
        return Cache().digest(self.path(name))

    def json(self, name: str) -> dict[str, Any]:
        data = self.path(name).read_bytes()
        check_start(data, f"{name} of {self.name}")
        try:
            value = json.loads(data)
        except ValueError as error:
            raise ModelError(f"{name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ModelError(f"{name} of {self.name} must hold a JSON object, got {type(value).__name__}")
        return value
