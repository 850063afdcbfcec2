"""The conversion of results to JSON text that any strict parser accepts."""

import json
import math
from typing import Any


def json_text(value: object) -> str:
    """Return the value as one line of JSON, in ASCII.

    What JSON has no type for is written as a string. That includes NaN and the infinities.
    """
    try:
        return json.dumps(value, default=str, allow_nan=False)
    except ValueError:
        # Few results hold such a number, so only those pay for a walk in Python.
        return json.dumps(_spell_out_non_finite(value), default=str)


def _spell_out_non_finite(value: Any) -> Any:
    """Return a copy of nested dicts and lists in which NaN and the infinities are 'nan', 'inf' and '-inf'."""
    if isinstance(value, dict):
        return {key: _spell_out_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
