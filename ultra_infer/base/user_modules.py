"""Importing a user's Python file, so that it can import the modules beside it as a script could.

Putting its folder on `sys.path` would let two deployments that each have a helpers.py get each other's. So each folder
becomes a package with a name of its own, and `import helpers` in its files means that package's `helpers`. The name
follows from the folder's path, so another process that imports the file can unpickle its classes.
"""

import ast
import builtins
import hashlib
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.user_code import describe_exception

_PACKAGE_PREFIX = "ultra_infer_user_"

_import_lock = threading.RLock()
_sources_run: dict[str, dict[Path, bytes]] = {}
"""For each folder's package, the content that each of its files had when it was run."""


def import_file(file: Path) -> ModuleType:
    """Return a file as a module. It runs once, and again after an edit to any module of its folder."""
    try:
        file.open("rb").close()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error

    with _import_lock:
        if _is_imported_by_the_program(file.stem, file):
            return sys.modules[file.stem]
        name = f"{_package_for(file.parent)}.{file.stem.replace('.', '_')}"
        if name in sys.modules:
            return sys.modules[name]

        loader = _UserModuleLoader(name, str(file))
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up as it runs.
        try:
            loader.exec_module(sys.modules[name])
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise ConfigError(describe_exception(f"importing {file.name}", error)) from error
        return sys.modules[name]


def source_files(file: Path) -> list[Path]:
    """Return a file, and the modules beside it that its import statements lead to. A package counts as a whole."""
    files: set[Path] = set()
    unread = [file]
    while unread:
        current = unread.pop()
        if current in files:
            continue
        files.add(current)
        for name in _names_imported(current):
            sibling = _find_sibling(file.parent, name)
            if sibling:
                unread += sibling.rglob("*.py") if sibling.is_dir() else [sibling]
    return sorted(files)


def _package_for(folder: Path) -> str:
    """Return the name of a folder's package, after making it, or making it anew if one of its files has changed."""
    package = _PACKAGE_PREFIX + hashlib.sha256(bytes(folder)).hexdigest()[:16]
    if _UserModuleFinder not in sys.meta_path:
        sys.meta_path.insert(0, _UserModuleFinder)
    importlib.invalidate_caches()

    sources = _sources_run.get(package, {})
    if any(not path.is_file() or path.read_bytes() != source for path, source in sources.items()):
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]

    if package not in sys.modules:
        spec = ModuleSpec(package, loader=None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[package] = importlib.util.module_from_spec(spec)
        _sources_run[package] = {}
    return package


class _UserModuleFinder:
    """Finds the modules of users' packages, and gives them our loader. It passes on every other import."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE_PREFIX):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UserModuleLoader(name, spec.loader.path)
        return spec


class _UserModuleLoader(SourceFileLoader):
    """Runs a module with an `import` statement that looks in its folder first. It writes no bytecode there."""

    def exec_module(self, module: ModuleType) -> None:
        package = self.name.partition(".")[0]
        source = self.get_data(self.path)
        _sources_run[package][Path(self.path)] = source

        folder = Path(sys.modules[package].__path__[0])
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import_sibling_first, package, folder)}
        exec(self.source_to_code(source, self.path), vars(module))


def _import_sibling_first(
    package: str,
    folder: Path,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """Do what `__import__` does, but take a module from the user's folder if it has one of that name."""
    top_level = name.partition(".")[0]
    if level > 0 or _find_sibling(folder, top_level) is None:
        return builtins.__import__(name, globals, locals, fromlist, level)

    module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{package}.{top_level}"]  # `import a.b` binds the name `a`.


def _find_sibling(folder: Path, name: str) -> Path | None:
    """Return the file or the package folder that `import NAME` means in a user's folder, or None if it is not there."""
    if name in sys.builtin_module_names:
        return None
    module_file = folder / f"{name}.py"
    package_file = folder / name / "__init__.py"
    if package_file.is_file():
        return None if _is_imported_by_the_program(name, package_file) else package_file.parent
    if module_file.is_file():
        return None if _is_imported_by_the_program(name, module_file) else module_file

    # A plain folder, such as a model's onnx/, must not hide an installed package.
    if (folder / name).is_dir() and name not in sys.modules and importlib.util.find_spec(name) is None:
        return folder / name
    return None


def _is_imported_by_the_program(name: str, file: Path) -> bool:
    """Tell whether this very file is imported already under its plain name. A second copy would have other classes."""
    imported_file = getattr(sys.modules.get(name), "__file__", None)
    return imported_file is not None and Path(imported_file).resolve() == file.resolve()


def _names_imported(file: Path) -> Iterator[str]:
    """Yield the first name in each import statement of a file, also of those inside functions."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A package may hold a broken file that nothing imports.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.partition(".")[0] for alias in node.names)
