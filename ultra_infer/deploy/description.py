"""A deployment as the user described it: a file, overrides, or both, checked."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ConfigError, UltraInferError
from ultra_infer.base.settings import KeyPath, SettingError, parse_settings
from ultra_infer.base.yaml_file import Document, read_yaml
from ultra_infer.deploy.schema import TEXT_KEYS, Deployment
from ultra_infer.media.image import SUFFIXES

FOLDER_FILE = "deploy.yaml"
_MERGED = ("options", "backend_options", "graphs", "shapes", "prefetch", "serve")
"""An override of one of these changes the keys that it names, and keeps the file's others."""


@dataclass(frozen=True)
class Description:
    settings: Deployment
    document: Document | None
    overrides: Mapping[str, Any]
    directory: Path = field(default_factory=Path.cwd)
    """The working folder at the time, so that it means the same in another process."""

    @property
    def name(self) -> str:
        if self.settings.name:
            return self.settings.name
        if self.document:
            path = self.document.path.absolute()
            return path.parent.name if path.name == FOLDER_FILE else path.stem
        model = Path(str(self.settings.model))
        return model.stem if model.is_file() else model.absolute().name

    def base(self, *key: str) -> Path:
        """What a path under `key` is relative to: the file's folder, or for an override the working one."""
        from_file = self.document and not _has(self.overrides, key)
        return self.directory / self.document.path.parent if self.document and from_file else self.directory

    def path(self, key: str) -> Path:
        """The file that a top-level key names."""
        return self.base(key) / Path(getattr(self.settings, key)).expanduser()

    @property
    def home(self) -> Path | None:
        """The model folder whose own deployment file this is."""
        own = self.document and self.document.path.name == FOLDER_FILE
        return (self.directory / self.document.path).parent if self.document and own else None

    @contextmanager
    def blaming(self, *key: str) -> Iterator[None]:
        """Adds the file and the line to an error in a setting. Other errors are put down to `key`, if given."""
        with _placing(self.document, self.overrides, key):
            yield


def describe(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Description:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"load takes a YAML file, a hub id, a folder or a model file, got {source!r:.60}")
    path, document = Path(source).expanduser(), None
    if path.suffix.lower() in SUFFIXES and path.is_file():
        raise ConfigError(f"{source} is a picture. The model comes first, and its inputs after it.")
    if path.suffix.lower() in (".yaml", ".yml"):
        document = read_yaml(path, TEXT_KEYS)
    elif (path / FOLDER_FILE).is_file():
        document = read_yaml(path / FOLDER_FILE, TEXT_KEYS)
    values: dict[str, Any] = dict(document.values) if document else {"model": os.fspath(source)}
    for key, value in overrides.items():
        values[key] = _merge(values.get(key), value) if key in _MERGED else value
    # A key with nothing after it is as good as absent, but a misspelt one is still reported.
    given = {key: value for key, value in values.items() if value is not None or key not in Deployment.model_fields}
    with _placing(document, overrides, ()):
        settings = parse_settings(Deployment, given)
        if settings.hpi_config:
            settings = parse_settings(Deployment, settings.hpi_config.as_settings() | given)
        return Description(settings, document, overrides)


def _merge(old: object, new: object) -> object:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merge(old.get(key), value) for key, value in new.items()}}
    return new


def _has(values: Any, key: KeyPath) -> bool:
    for part in key:
        if not isinstance(values, Mapping):
            return True
        if part not in values:
            return False
        values = values[part]
    return bool(key)


@contextmanager
def _placing(document: Document | None, overrides: Mapping[str, Any], key: KeyPath) -> Iterator[None]:
    try:
        yield
    except SettingError as error:
        if document is None or _has(overrides, error.key):
            raise ConfigError(str(error)) from None
        # A graph's setting may stand under its role, or at the top.
        places = [(*k[:2], *error.key) for k in document.lines if k[0] == "graphs" and len(k) == 2]
        place = next((k for k in (error.key, *places) if k in document.lines), error.key)
        raise ConfigError(f"{document.place(place)}: {error}") from None
    except UltraInferError as error:
        if document is None or not key or _has(overrides, key):
            raise
        raise type(error)(f"{document.place(key)}: {'.'.join(map(str, key))}: {error}") from error
