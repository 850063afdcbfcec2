"""What a model turns out to be."""

from dataclasses import dataclass
from pathlib import Path

from ultra_infer.models.folder import ModelFolder


@dataclass(frozen=True)
class Source:
    graphs: dict[str, Path]
    """By role."""
    folder: ModelFolder | None = None
    task: str | None = None
    """The task, where the model says."""
