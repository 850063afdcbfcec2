"""Importing what a deployment names as `file.py:Name` or `package.module:Name`."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.base.user_code import failing_the_load
from ultra_infer.base.user_modules import import_file, source_files


@dataclass(frozen=True)
class Code:
    """A class or a function, and where it came from."""

    target: object
    name: str
    """An entry point's name, `package.module:Name`, or only the `Name` if it is in `file`."""
    file: Path | None = None

    def source_files(self) -> list[Path]:
        """Return `file`, and the modules beside it that it imports. Installed code has none."""
        return source_files(self.file) if self.file else []


def names_code(value: object) -> bool:
    """Tell whether a value has the form `file.py:Name` or `package.module:Name`, and so would run an import."""
    return isinstance(value, str) and ":" in value


def import_code(reference: str, base: Path) -> Code:
    """Import what a reference names. A file is relative to the folder `base`."""
    location, _, name = (part.strip() for part in reference.rpartition(":"))
    if not location or not name.isidentifier():
        raise ConfigError(f"code is named as file.py:Name or package.module:Name, got {reference!r}")

    if location.lower().endswith(".py"):
        path = base / Path(location).expanduser()
        file = path.parent.resolve() / path.name
        return Code(_attribute(import_file(file), name, location), name, file)
    return Code(_attribute(_import_module(location), name, location), f"{location}:{name}")


def _attribute(module: ModuleType, name: str, location: str) -> object:
    if hasattr(module, name):
        return getattr(module, name)
    defined_here = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    raise ConfigError(f"{location} has no {name!r}. {suggest(name, defined_here)}")


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is not a module's name. A file's name ends in .py.")
    with failing_the_load(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):
                raise ConfigError(f"no module {name!r} is installed. For a file, write {name}.py.") from None
            raise
