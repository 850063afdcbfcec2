"""Importing what a deployment names as `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ultra_infer.base.errors import ConfigError, suggest
from ultra_infer.base.user_code import describe_exception, failing_the_load

_import_lock = threading.RLock()
_neighbours: dict[Path, dict[str, types.ModuleType]] = {}
"""For each folder with a user's file, the modules that the file has imported from that folder."""


@dataclass(frozen=True)
class Code:
    """A class or a function, and where it came from."""

    target: object
    name: str
    """An entry point's name, `package.module:Name`, or only the `Name` if it is in `file`."""
    file: Path | None = None

    @property
    def reference(self) -> str:
        """How a deployment file names this code, wherever that file is."""
        return f"{self.file}:{self.name}" if self.file else self.name

    def source_files(self) -> list[Path]:
        """Return `file`, and the modules that were imported from beside it. Installed code has none."""
        if self.file is None:
            return []
        modules = _neighbours.get(self.file.parent, {}).values()
        return sorted({self.file, *(Path(module.__file__) for module in modules if module.__file__)})


def names_code(value: object) -> bool:
    """Tell whether a value has the form `file.py:Name` or `package.module:Name`, and so would run an import."""
    return isinstance(value, str) and ":" in value


def import_code(reference: str, base: Path) -> Code:
    """Import what a reference names. A file is relative to the folder `base`."""
    location, _, name = (part.strip() for part in reference.rpartition(":"))
    if not location or not name.isidentifier():
        raise ConfigError(f"code is named as file.py:Name or package.module:Name, got {reference!r}")

    if location.lower().endswith(".py"):
        file = (base / Path(location).expanduser()).absolute()
        return Code(_attribute(_import_file(file), name, location), name, file)
    return Code(_attribute(_import_module(location), name, location), f"{location}:{name}")


def _attribute(module: types.ModuleType, name: str, location: str) -> object:
    if hasattr(module, name):
        return getattr(module, name)
    defined_here = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    raise ConfigError(f"{location} has no {name!r}. {suggest(name, defined_here)}")


def _import_module(name: str) -> types.ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{name!r} is not a module's name. A file's name ends in .py.")
    with failing_the_load(f"importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if f"{name}.".startswith(f"{error.name}."):
                raise ConfigError(f"no module {name!r} is installed. For a file, write {name}.py.") from None
            raise


def _import_file(file: Path) -> types.ModuleType:
    """Run a file as a module, once for each content that it has.

    The module's name follows from the path and the content. So two files called task.py do not clash, an edited
    file is read again, and another process that imports the file can unpickle its classes.
    """
    try:
        source = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    digest = hashlib.sha256(bytes(file.resolve()) + source).hexdigest()
    name = f"ultra_infer_user_{digest[:16]}"

    with _import_lock:
        if name in sys.modules:
            return sys.modules[name]
        module = types.ModuleType(name)
        module.__file__ = str(file)
        sys.modules[name] = module  # Dataclasses and pydantic look their module up while it runs.
        try:
            with _importing_from(file.parent):
                exec(compile(source, file, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise ConfigError(describe_exception(f"importing {file.name}", error)) from error
        return module


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let the block import the modules in a folder, as a script there could.

    Two deployments may each have a helpers.py, so the modules of other users' folders are set aside first.
    """
    for modules in _neighbours.values():
        for name, module in modules.items():
            if sys.modules.get(name) is module and _is_in(folder, name):
                del sys.modules[name]
    sys.modules.update(_neighbours.get(folder, {}))

    already_imported = set(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        _record_neighbours(folder, already_imported)


def _record_neighbours(folder: Path, already_imported: set[str]) -> None:
    """Note the modules that have just been imported from a folder.

    A package that the program had imported before is not the file's own, even if it lies in that folder too.
    """
    neighbours = _neighbours.setdefault(folder, {})
    for name in set(sys.modules) - already_imported:
        package = name.partition(".")[0]
        if package in already_imported and package not in neighbours:
            continue
        path = getattr(sys.modules[name], "__file__", None)
        if path and _is_in(folder, name) and Path(path).is_relative_to(folder):
            neighbours[name] = sys.modules[name]


def _is_in(folder: Path, module_name: str) -> bool:
    """Tell whether a folder has the top-level module or package that a module's name starts with."""
    top_level = module_name.partition(".")[0]
    return (folder / f"{top_level}.py").is_file() or (folder / top_level).is_dir()
