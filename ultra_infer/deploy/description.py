"""The first stage of loading: a deployment as the user described it, in a file, by overrides, or both."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ultra_infer.base.errors import ConfigError, UltraInferError
from ultra_infer.base.settings import KeyPath, SettingError, parse_settings
from ultra_infer.base.yaml_file import Document, read_yaml
from ultra_infer.deploy.schema import TEXT_KEYS, DeploymentSettings
from ultra_infer.media import image
from ultra_infer.sources.locating import YAML_SUFFIXES

FOLDER_FILE = "deploy.yaml"
"""The deployment file that a model folder may have."""

_MERGED_KEYS = ("options", "backend_options", "graphs", "shapes", "prefetch", "serve", "uses")
"""An override of one of these changes the keys that it names, and keeps the file's others."""


@dataclass(frozen=True)
class Origin:
    """Where a deployment's keys came from.

    That decides the line in an error, the base of a relative path, and whether a key may name code.
    """

    document: Document | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict)
    directory: Path = field(default_factory=Path.cwd)
    """What the overrides' paths are relative to. It is stored so that they mean the same in another process."""
    section: KeyPath = ()
    """The keys that lead to a deployment that is written inline, such as ('uses', 'reader'). Else it is empty."""
    trusts_document: bool = True
    """False for a file that the user did not name, such as one that was found in a model folder."""
    trusts_overrides: bool = True
    """False where the overrides are the keys of such a file."""
    outer: "Origin | None" = None
    """Where the overrides came from, if they are the keys of a deployment that names this one as its `model`."""

    @property
    def file(self) -> Path | None:
        return self.directory / self.document.path if self.document else None

    @property
    def file_values(self) -> Mapping[str, Any]:
        """The keys that the document gives this deployment."""
        if self.document is None:
            return {}
        values: Mapping[str, Any] = self.document.values
        for key in self.section:
            values = values[str(key)]
        return values

    def is_in_file(self, key: KeyPath) -> bool:
        """Tell whether a key's value is the document's, and not an override's."""
        return self.document is not None and not _is_overridden(self.overrides, key)

    def base_folder(self, *key: str | int) -> Path:
        """Return what a path under a key is relative to: the file's folder, or for an override the working one."""
        if self.file and self.is_in_file(key):
            return self.file.parent
        if self.outer:
            return self.outer.base_folder(*self.section, *key)
        return self.directory

    def trusts(self, *key: str | int) -> bool:
        """Tell whether the user gave this key's value, so that it may name code."""
        return self.trusts_document if self.is_in_file(key) else self.trusts_overrides

    @contextmanager
    def locating_errors(self, *key: str | int) -> Iterator[None]:
        """Add the file and the line to an error in a setting. Any other error is attributed to `key`."""
        try:
            yield
        except SettingError as error:
            message = str(SettingError((*self.section, *error.key), error.problem))
            raise ConfigError(self._with_place(error.key, message)) from None
        except UltraInferError as error:
            has_location = self.section or (key and self.is_in_file(key))
            if not has_location:
                raise
            message = str(SettingError((*self.section, *key), str(error)))
            raise type(error)(self._with_place(key, message)) from error

    def _with_place(self, key: KeyPath, message: str) -> str:
        if self.document is None or not self.is_in_file(key):
            return message
        # A graph's setting may be written at the top level or under its role. Use the first place that has it.
        under_roles = [("graphs", role, *key) for role in _keys_of(self.file_values.get("graphs"))]
        candidates = [(*self.section, *candidate) for candidate in (key, *under_roles)]
        written = next((candidate for candidate in candidates if candidate in self.document.lines), candidates[0])
        return f"{self.document.place(written)}: {message}"


@dataclass(frozen=True)
class Description:
    """A deployment's checked settings. Nothing has been downloaded or imported for it yet."""

    settings: DeploymentSettings
    origin: Origin
    values: Mapping[str, Any]
    """The settings as they were given, before they were checked."""

    @property
    def name(self) -> str:
        """What the server calls it: its `name`, or else that of its file or its model."""
        if self.settings.name:
            return self.settings.name
        file = self.origin.file
        if file:
            return file.parent.name if file.name == FOLDER_FILE else file.stem
        model = Path(str(self.settings.model))
        return model.stem if model.is_file() else model.absolute().name

    @property
    def model_folder(self) -> Path | None:
        """The model folder whose own deployment file this is, if it is one."""
        file = self.origin.file
        if file is None or file.name != FOLDER_FILE or self.origin.section:
            return None
        return file.parent

    def path(self, key: str) -> Path:
        """Return the file that a top-level key names."""
        return self.origin.base_folder(key) / Path(getattr(self.settings, key)).expanduser()

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy with other values for some keys. They are not checked."""
        return replace(self, settings=self.settings.model_copy(update=changes), values={**self.values, **changes})


def describe(source: str | os.PathLike[str], overrides: Mapping[str, Any]) -> Description:
    """Read and check a YAML file, a hub id, a folder or a model file. `overrides` win over the file's keys."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ConfigError(f"load takes a YAML file, a hub id, a folder or a model file, got {source!r:.60}")
    return describe_source(source, Origin(overrides=overrides))


def describe_source(
    source: str | os.PathLike[str], origin: Origin, defaults: Mapping[str, Any] | None = None
) -> Description:
    """Describe a source, given an origin that has no document yet. `defaults` are for keys that nothing else sets."""
    path = Path(source).expanduser()
    if path.suffix.lower() in image.SUFFIXES and path.is_file():
        raise ConfigError(f"{source} is a picture. The model comes first, and its inputs after it.")

    if path.suffix.lower() in YAML_SUFFIXES:
        return describe_origin(replace(origin, document=read_yaml(path, TEXT_KEYS)), defaults)
    if (path / FOLDER_FILE).is_file():
        document = read_yaml(path / FOLDER_FILE, TEXT_KEYS)
        return describe_origin(replace(origin, document=document, trusts_document=False), defaults)
    return describe_origin(origin, {**(defaults or {}), "model": os.fspath(source)})


def describe_origin(origin: Origin, defaults: Mapping[str, Any] | None = None) -> Description:
    """Merge an origin's overrides over its file's keys, and those over `defaults`, and check the result."""
    values = _without_self_trust(origin.file_values, origin.trusts_document)
    for key, value in _without_self_trust(origin.overrides, origin.trusts_overrides).items():
        values[key] = merge(values.get(key), value) if key in _MERGED_KEYS else value

    # Drop known keys whose value is null. Unknown ones stay, so that validation reports them.
    known = DeploymentSettings.model_fields
    values = {key: value for key, value in values.items() if value is not None or key not in known}

    with origin.locating_errors():
        description = _checked(origin, defaults, values)
        hpi_config = description.settings.hpi_config
        if hpi_config:  # Expand PaddleX's settings into ordinary keys. Those that are given explicitly win.
            description = _checked(origin, defaults, hpi_config.as_settings() | values)
    return description


def _checked(origin: Origin, defaults: Mapping[str, Any] | None, values: Mapping[str, Any]) -> Description:
    all_values = merge(defaults or {}, values)
    return Description(parse_settings(DeploymentSettings, all_values), origin, all_values)


def merge(old: Any, new: Any) -> Any:
    """Deep-merge two mappings, where `new` wins. If either is not a mapping, return `new`."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: merge(old.get(key), value) for key, value in new.items()}}
    return new


def _without_self_trust(values: Mapping[str, Any], is_trusted: bool) -> dict[str, Any]:
    """Return a copy of some keys. A file that is not trusted cannot grant itself `trust_code`."""
    return {key: value for key, value in values.items() if is_trusted or key != "trust_code"}


def _is_overridden(values: Any, key: KeyPath) -> bool:
    """Tell whether the overrides set a key, or one above it: `preprocess: [...]` overrides `preprocess[0]` too."""
    for part in key:
        if not isinstance(values, Mapping):
            return True
        if part not in values:
            return False
        values = values[part]
    return bool(key)


def _keys_of(value: object) -> list[str]:
    return list(value) if isinstance(value, Mapping) else []
