"""A model's folder. `HubFolder` extends it, so that other code need not know whether a model is on this disk."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ModelError
from ultra_infer.ir.model_file import check_start

_SIDE_FILE_ENDINGS = (".json", ".jinja", "merges.txt", "vocab.txt", "inference.yml")


class ModelFolder:
    """A folder on the disk that holds a model. File names are relative to it, and have forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.name = str(root)
        """What messages call the folder."""

    @cached_property
    def files(self) -> list[str]:
        """The sorted names of the files that are not hidden.

        Only the folder itself and its direct subfolders are listed, because no model layout goes deeper.
        """
        paths = [*self.root.glob("*"), *self.root.glob("*/*")]
        names = [path.relative_to(self.root).as_posix() for path in paths if path.is_file()]
        return sorted(name for name in names if not _is_hidden(name))

    @property
    def side_files(self) -> list[str]:
        """The names of the small files that go with the model: its configs, its tokenizer and its chat template."""
        return [name for name in self.files if name.endswith(_SIDE_FILE_ENDINGS)]

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def path(self, name: str) -> Path:
        """Return where a file is on the disk. Raise `ModelError` if the folder has no such file."""
        if name not in self:
            raise ModelError(f"{self.name} has no {name}")
        return self.root / name

    def graph_path(self, name: str) -> Path:
        """Return a path from which an engine can load a model file. The weights files that it needs lie beside it."""
        return self.path(name)

    def on_disk(self) -> Path:
        """Return a folder on the disk that has all of the files."""
        return self.root

    def digest(self, name: str) -> str:
        """Return a string that changes whenever a file's content does, for use in cache keys."""
        return Cache().digest(self.path(name))

    def json(self, name: str) -> dict[str, Any]:
        """Return the object that a JSON file holds. Raise `ModelError` if it is missing or holds anything else."""
        content = self.path(name).read_bytes()
        check_start(content, f"{name} of {self.name}")
        try:
            value = json.loads(content)
        except ValueError as error:
            raise ModelError(f"{name} of {self.name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise ModelError(f"{name} of {self.name} must hold a JSON object, got {type(value).__name__}")
        return value

    def first_json(self, *names: str) -> dict[str, Any]:
        """Return the object in the first of these JSON files that the folder has, or an empty dict if it has none."""
        for name in names:
            if name in self:
                return self.json(name)
        return {}


def _is_hidden(name: str) -> bool:
    """Tell whether the name of a file, or of the subfolder that it is in, starts with a dot."""
    return any(part.startswith(".") for part in name.split("/"))
