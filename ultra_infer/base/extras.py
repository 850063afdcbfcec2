"""The optional parts of an install."""

import importlib.util

from ultra_infer.base.errors import UnsupportedError


def require(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UnsupportedError(f"this needs {', '.join(missing)}. Run: pip install 'ultra-infer[{extra}]'")
