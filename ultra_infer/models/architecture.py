"""What a module that builds an architecture says about it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ultra_infer.sources.folder import ModelFolder


@dataclass(frozen=True)
class Architecture:
    task: str
    build: Callable[[ModelFolder, Path, str | None], None]
    """Writes ROLE.onnx for each of its graphs into a folder, with weights in the given precision."""
    version: int = 1
    """Raise it when `build` writes another graph, so that the cached ones are made again."""
    weight_precisions: tuple[str, ...] = ()
    """The precisions that `build` tells apart, the default first. Any other is left to the backend."""
    fits: Callable[[ModelFolder], bool] = lambda folder: True
    """Whether `build` knows this variant. Any other goes to the exporter."""
