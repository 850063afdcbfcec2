"""Showing and saving a task's results."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.files import replacing
from ultra_infer.cli.items import Item
from ultra_infer.ir.arrays import write_arrays

_PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


def as_lines(result: Any) -> str:
    if isinstance(result, Image.Image):
        return f"a picture of {result.width} by {result.height}"
    result = {"embedding": result} if isinstance(result, np.ndarray) else result
    if not isinstance(result, Mapping):
        return str(result)
    return "\n".join(
        f"{name}: {array.dtype}{list(array.shape)}\n{np.array2string(array, threshold=60, edgeitems=3)}"
        for name, array in result.items()
    )


def output_paths(output: Path, items: Sequence[Item], pictures: bool) -> list[Path]:
    """`output` is a file if it has a suffix, and else a folder. No path is used twice, or is an input."""
    suffixes = _PICTURES if pictures else (".npz",)
    if output.suffix and not output.is_dir():
        if len(items) > 1:
            raise ConfigError(f"--output {output} is one file, and there are {len(items)} inputs. Give a folder.")
        if output.suffix.lower() not in suffixes:
            raise ConfigError(f"--output must be a folder or end in {', '.join(suffixes)}; got {output}")
        paths = [output]
    else:
        taken: Counter[str] = Counter()
        paths = []
        for item in items:
            stem = item.stem
            while taken[stem.lower()]:
                taken[item.stem.lower()] += 1
                stem = f"{item.stem}-{taken[item.stem.lower()]}"
            taken[stem.lower()] += 1
            paths.append(output / f"{stem}{suffixes[0]}")
    inputs = {Path(item.name).resolve() for item in items if item.value is not item.name}
    for path in paths:
        if path.resolve() in inputs:
            raise ConfigError(f"--output would overwrite the input {path}. Choose another place.")
    return paths


def save(result: Any, item: Item, path: Path) -> None:
    if isinstance(result, Mapping | np.ndarray):
        write_arrays(path, result if isinstance(result, Mapping) else {"embedding": result})
        return
    with replacing(path) as scratch:
        (result if isinstance(result, Image.Image) else result.draw(item.value)).save(scratch)
