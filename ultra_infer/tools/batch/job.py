"""One run of a job: check everything, then do what is not done."""

import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ultra_infer.base.cache import Cache
from ultra_infer.base.errors import ConfigError, InputError
from ultra_infer.base.files import replacing
from ultra_infer.base.progress import progress
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.plan import Plan, make_plan
from ultra_infer.tools.batch.ledger import Ledger
from ultra_infer.tools.batch.rows import Row, base_of, read_rows
from ultra_infer.tools.batch.worker import Outcome, Worker

_MISSING_SHOWN = 50
_CONFIGS = (
    *("config.json", "generation_config.json", "preprocessor_config.json", "inference.yml"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "scheduler/scheduler_config.json"),
)


@dataclass(frozen=True)
class Summary:
    inputs: int
    resumed: int
    """Those that an earlier run had done."""
    failed: int


def run_job(
    description: Description, inputs: Path, output: Path, ray: str | None = None, workers: int | None = None
) -> Summary:
    if output.is_dir() or output.resolve() == inputs.resolve():
        raise ConfigError(f"--output must be a file of its own, such as results.jsonl; got {output}")
    inputs.stat()  # Its absence is reported before a model is fetched.
    plan, base, files = make_plan(description), base_of(inputs), f"{output.name}.files"
    with Ledger(output, _identity(plan)) as ledger:
        rows = read_rows(inputs, plan.task)
        ledger.plan(row for row in rows if f"{files}/" not in row.key or not inputs.is_dir())  # Not its own dumps.
        if not ledger.total:
            raise InputError(f"{inputs} has no inputs for the {plan.task} task")
        _check_files(ledger.pending(by_key=False), base)
        if left := ledger.total - ledger.resumed:
            rows = ledger.pending(by_key=inputs.is_dir())
            if ray is None:
                outcomes = _run_here(description, base, files, rows)
            else:
                from ultra_infer.tools.batch.on_ray import run_on_ray

                outcomes = run_on_ray(description, base, files, rows, left, ray, workers)
            with closing(outcomes):
                first = next(outcomes)
                ledger.begin()
                _record(itertools.chain([first], outcomes), ledger, output.parent, left)
        return Summary(ledger.total, ledger.resumed, ledger.failed)


def _run_here(description: Description, base: Path, files: str, rows: Iterable[Row]) -> Generator[Outcome]:
    worker = Worker(description, base, files)
    with worker.task:
        yield from worker.run(rows)


def _record(outcomes: Iterable[Outcome], ledger: Ledger, folder: Path, count: int) -> None:
    with progress(f"Running {count:,} inputs", count) as advance:
        for outcome in outcomes:
            for name, content in outcome.files.items():  # First, so that no line names a file that is not there.
                with replacing(folder / name) as scratch:
                    scratch.write_bytes(content)
            advance(ledger.add(outcome.key, outcome.line, outcome.failed))


def _identity(plan: Plan) -> dict[str, Any]:
    """Not where or how fast it runs: a job may go on with another backend, or on a cluster."""
    folder, top = plan.folder, plan.settings
    model = {role: option.cache_key()["model"] for role, option in plan.graphs.items()}
    model |= {name: folder.digest(name) for name in _CONFIGS if folder and name in folder}
    if top.host_tensors:
        model["host_tensors"] = Cache().digest(plan.description.path("host_tensors"))
    return {
        "task": plan.task,
        "model": model,
        "precision": {role: option.precision for role, option in plan.graphs.items() if option.precision},
        "configuration": top.model_dump(mode="json", include={"options", "preprocess"}, exclude_unset=True),
        "list of labels": plan.labels(),
    }


def _check_files(rows: Iterable[Row], base: Path) -> None:
    missing = (path for row in rows for path in row.paths(base) if not _is_file(path))
    if shown := [str(path) for path in itertools.islice(missing, _MISSING_SHOWN)]:
        more = sum(1 for _ in missing)
        lines = [f"the rows name files that do not exist ({len(shown) + more:,}):", *shown]
        raise InputError("\n  ".join([*lines, *[f"and {more:,} more"] * bool(more)]))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Too long a name.
        return False
