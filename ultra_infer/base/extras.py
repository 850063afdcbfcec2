"""A check that an optional part of the install, a pip extra, is present."""

import importlib.util

from ultra_infer.base.errors import UnsupportedError


def require(extra: str, *modules: str) -> None:
    """Raise an error that says which extra to install, if any of its modules is missing. Nothing is imported."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise UnsupportedError(f"this needs {', '.join(missing)}. Run: pip install 'ultra-infer[{extra}]'")
