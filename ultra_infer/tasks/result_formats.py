"""How a task writes the results of a batch job in another tool's format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class FinishedRow:
    """A row of a batch job that has a result."""

    key: str
    value: Any
    """What `predict` was given."""
    result: Any
    """The result as plain data."""


class ResultFormat(ABC):
    """Writes a whole job's results. They are read from the job's output, so those of earlier runs are among them."""

    is_folder = False
    """Whether it writes a folder of files, and not one file."""

    @abstractmethod
    def write(self, read_rows: Callable[[], Iterator[FinishedRow]], target: Path) -> None:
        """Write the rows at `target`. Each call of `read_rows` gives them all from the start."""
