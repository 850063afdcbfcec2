"""Where `run --output` saves each result."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import ConfigError
from ultra_infer.base.user_code import failing_the_item
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.task import Task


class OutputFiles:
    """Names and writes the results' files. No name is used twice, and no input is overwritten."""

    def __init__(self, output: Path, task: Task[Any, Any], items: Sequence[Item], is_file: bool | None = None) -> None:
        """`output` is a file if it has a suffix, and else a folder, unless `is_file` says which."""
        self._output = output
        self._task = task
        self._items = items
        self._inputs = {file.resolve() for item in items for file in item.files}
        self._stems = distinct_stems([item.stem for item in items])
        self._is_file = bool(output.suffix) and not output.is_dir() if is_file is None else is_file

        # All that can be known is checked now, before the work is done.
        suffixes = task.output_suffixes
        if self._is_file:
            if len(items) > 1:
                noun = "pages" if all("page" in item.place for item in items) else "inputs"
                raise ConfigError(f"--output {output} is one file, and there are {len(items)} {noun}. Give a folder.")
            if suffixes and output.suffix.lower() not in suffixes:
                raise ConfigError(f"--output must be a folder or end in {', '.join(suffixes)}; got {output}")
            self._refuse_input(output)
        elif suffixes:
            for stem in self._stems:
                self._refuse_input(output / f"{stem}{suffixes[0]}")

    def save(self, index: int, result: Any) -> None:
        """Have the task save an item's result. It writes into a scratch folder, so no half-written file is left."""
        path = self._output
        if not self._is_file:
            path = self._output / f"{self._stems[index]}{self._task.output_suffix(result)}"
        path.parent.mkdir(parents=True, exist_ok=True)

        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            item = self._task.decode_item(self._items[index].value)
            with failing_the_item(f"saving the result of {self._task.task}"):
                self._task.save(result, item, Path(scratch) / path.name)
            # A result's own `save` may add a suffix, as numpy.save does, or write several files.
            written = list(Path(scratch).iterdir())
            for file in written:
                self._refuse_input(path.with_name(file.name))
            for file in written:
                file.replace(path.with_name(file.name))

    def dumps_path(self, index: int) -> Path:
        """Return the file for an item's dumps."""
        if self._is_file:
            return self._output.with_suffix(".dumps.npz")
        return self._output / f"{self._stems[index]}.dumps.npz"

    def _refuse_input(self, path: Path) -> None:
        if path.resolve() in self._inputs:
            raise ConfigError(f"--output would overwrite the input {path}. Choose another place.")


def distinct_stems(wanted_stems: Sequence[str]) -> list[str]:
    """Return a stem for each file. One that is taken, in any letter case, gets a number from 2 after it."""
    stems = []
    taken: set[str] = set()
    last_number: dict[str, int] = {}
    for wanted in wanted_stems:
        stem = wanted
        while stem.lower() in taken:
            number = last_number.get(wanted.lower(), 1) + 1
            last_number[wanted.lower()] = number
            stem = f"{wanted}-{number}"
        taken.add(stem.lower())
        stems.append(stem)
    return stems
