"""Turning what ultra-infer gives into plain JSON, and comparing that with what a release gave."""

import io
import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

TOLERANCE = 1e-3
"""Both relative and absolute. Engines and CPUs differ by far less in fp32."""
MEASURED_KEYS = ("stats", "seconds", "peak_memory_bytes", "created")
"""Their values change from run to run, so only their types are kept."""
_NUMBER = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")
_THUMBNAIL_SIZE = (4, 4)
_COLOUR_TOLERANCES = {"pixels": 0.006, "thumbnail": 0.02}
"""Of a colour from 0 to 1. A pixel may be one level off, and another Pillow may draw letters a little differently."""


def as_plain(value):
    """Return a result, an array or a picture as values that JSON can hold."""
    if isinstance(value, Image.Image):
        thumbnail = np.asarray(value.convert("RGB").resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)) / 255
        key = "pixels" if value.size == _THUMBNAIL_SIZE else "thumbnail"
        return {"size": list(value.size), "mode": value.mode, key: thumbnail.round(3).ravel().tolist()}
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": as_plain(value.ravel().tolist())}
    if isinstance(value, Mapping):
        return {str(key): types_of(item) if key in MEASURED_KEYS else as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    if hasattr(value, "to_dict"):
        return as_plain(value.to_dict())
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if isinstance(value, str):
        return value.replace(str(Path.cwd()), "SAMPLES")
    return value


def types_of(value):
    """Return the same structure, with the name of its JSON type in the place of each value."""
    if isinstance(value, Mapping):
        return {key: types_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [types_of(item) for item in value]
    if value is None:
        return None
    if isinstance(value, bool) or value == "<boolean>":
        return "<boolean>"
    if isinstance(value, int | float) or value == "<number>":
        return "<number>"
    return "<text>"


def read_picture(content: bytes) -> dict:
    """Return a picture file's format, and what `as_plain` keeps of its pixels."""
    with Image.open(io.BytesIO(content)) as picture:
        return {"format": picture.format, **as_plain(picture)}


def read_output(path: Path):
    """Return the content of a file that a command has written."""
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            return as_plain(dict(arrays))
    if path.suffix == ".txt":
        return path.read_text()
    return read_picture(path.read_bytes())


def differences(released, today, tolerance: float = TOLERANCE, place: str = "") -> list[str]:
    """Return where today's value departs from the released one.

    A key that today's adds is no departure. Nor is asking less of a caller, under a key that starts with "required".
    """
    found = []
    if isinstance(released, dict) and isinstance(today, dict):
        for key, item in released.items():
            if key not in today:
                found.append(f"{place}/{key} is gone")
            elif key.startswith("required"):
                if not _asks_no_more(item, today[key]):
                    found.append(f"{place}/{key} was {item!r}, and is now {today[key]!r}")
            else:
                found += differences(item, today[key], _COLOUR_TOLERANCES.get(key, tolerance), f"{place}/{key}")
    elif isinstance(released, list) and isinstance(today, list) and len(released) == len(today):
        for index, (item, todays_item) in enumerate(zip(released, today, strict=True)):
            found += differences(item, todays_item, tolerance, f"{place}/{index}")
    elif not _same_value(released, today, tolerance):
        found.append(f"{place} was {released!r}, and is now {today!r}")
    return found


def _asks_no_more(released, today) -> bool:
    if isinstance(released, list):
        return set(today) <= set(released)
    return today <= released


def _same_value(released, today, tolerance: float) -> bool:
    if type(released) is not type(today):
        return False
    if isinstance(released, float):
        return math.isclose(released, today, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(released, str) and "\n" in released:
        return _same_printed_text(released, today, tolerance)
    return released == today


def _same_printed_text(released: str, today: str, tolerance: float) -> bool:
    """Compare the words exactly and the decimals loosely. Spaces beside a decimal are NumPy's padding."""
    released_pieces, todays_pieces = _NUMBER.split(released), _NUMBER.split(today)
    if len(released_pieces) != len(todays_pieces):
        return False
    for index, (piece, todays_piece) in enumerate(zip(released_pieces, todays_pieces, strict=True)):
        is_decimal = index % 2 == 1
        if is_decimal:
            # The last printed digit may round the other way.
            allowed = max(tolerance, 1.5 * 10.0 ** -max(len(piece.partition(".")[2]), 1))
            if not math.isclose(float(piece), float(todays_piece), rel_tol=tolerance, abs_tol=allowed):
                return False
        elif piece.strip(" ") != todays_piece.strip(" "):
            return False
    return True
