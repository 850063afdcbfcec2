"""What `ultra-infer run` does with a loaded task: predict, print and save."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ultra_infer.base.user_code import failing_the_item
from ultra_infer.cli.answers import generate_and_print
from ultra_infer.cli.console import complain, say, say_json
from ultra_infer.cli.outputs import OutputFiles
from ultra_infer.ir.arrays import write_arrays
from ultra_infer.tasks.items import Item
from ultra_infer.tasks.results import with_heading
from ultra_infer.tasks.task import ItemError, Task


def run_items(task: Task[Any, Any], items: Sequence[Item], output: Path | None, as_json: bool, has_dumps: bool) -> int:
    """Run the items, and return how many of them failed."""
    files = OutputFiles(output, task, items) if output else None
    saves_dumps = files is not None and has_dumps
    group_size = 1 if saves_dumps else task.items_at_once  # Alone, it is known which item the dumps belong to.

    failures = 0
    for first in range(0, len(items), group_size):
        group = items[first : first + group_size]
        with task.dumping() if saves_dumps else contextlib.nullcontext({}) as dumps:
            outcomes = task.predict_items(group)
        if files and dumps:
            write_arrays(files.dumps_path(first), dumps)

        for index, outcome in enumerate(outcomes, first):
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                _print_result(task, items[index], outcome, as_json, with_name=len(items) > 1)
                if files:
                    files.save(index, outcome)
            except ItemError as error:
                failures += 1
                _print_error(items[index], error)
    return failures


def run_prompt(model: Any, item: Item, output: Path | None, as_json: bool) -> None:
    """Run a task of the chat API on one prompt, and show its answer as it comes."""
    files = OutputFiles(output, model, [item], is_file=not output.is_dir()) if output else None
    result = generate_and_print(model, item.value, show=not as_json)
    if as_json:
        _print_result(model, item, result, as_json, with_name=False)
    if files:
        files.save(0, result)


def _print_result(task: Task[Any, Any], item: Item, result: Any, as_json: bool, with_name: bool) -> None:
    with failing_the_item(f"converting the result of {task.task}"):
        shown = task.result_as_json(result) if as_json else task.result_as_text(result)

    if not as_json:
        name = "".join([item.name, *(f", {key} {value}" for key, value in item.place.items())])
        say(f"{name}\n{shown}" if with_name else shown)
        return
    heading = {"input": item.name, **item.place, "backend": task.backend_name, "precision": task.precision}
    say_json(with_heading(heading, shown))


def _print_error(item: Item, error: Exception) -> None:
    names_the_file = bool(item.files) and item.name in str(error).partition("\n")[0]
    complain(error if names_the_file else f"{item.name}: {error}")
