"""Running a batch job's rows on a cluster, with Ray Data.

The workers read the model and the input files themselves. They send their outcomes back to this process, the driver,
and only the driver writes. Rows travel as JSON and outcomes as pickles, each in an Arrow table of one column.
"""

import itertools
import json
import logging
import math
import pickle
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import InferenceError
from ultra_infer.contract.option import FASTEST, RuntimeOption
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import load_description
from ultra_infer.runtime.sharing.planning import automatic_fallback
from ultra_infer.tools.batch.isolation import IsolatedWorker
from ultra_infer.tools.batch.rows import Row
from ultra_infer.tools.batch.worker import Outcome
from ultra_infer.tools.cluster import connected, for_workers

_MAX_ROWS_PER_BLOCK = 32
_BLOCKS_PER_WORKER = 4
"""A small job is cut into about this many blocks for each worker, so that all of them have work."""
_RETRIES_PER_BLOCK = 5


class _BlockRunner:
    """The Ray actor of one worker. It is called with one block of rows at a time, and returns their outcomes."""

    def __init__(self, description: Description, base: Path, files: str) -> None:
        self._worker = IsolatedWorker(description, base, files)

    def __call__(self, block: Any) -> Any:
        import pyarrow

        rows = (Row(**json.loads(text)) for text in block["row"].to_pylist())
        outcomes = [pickle.dumps(outcome) for outcome in self._worker.run(rows)]
        return pyarrow.table({"outcome": outcomes})


def run_on_ray(
    description: Description, base: Path, files: str, rows: Iterable[Row], count: int, address: str, workers: int | None
) -> Generator[Outcome]:
    """Run the rows on the cluster at `address`, and yield their outcomes as they arrive.

    `count` is the number of rows. Their paths are relative to `base`, and `files` names the folder for the files that
    their results refer to. Without `workers`, as many start as the cluster has room for.
    """
    [worker_description], needs = for_workers([description])
    runs_on_cpu = not needs.gpus and not needs.npus
    if description.settings.backend == FASTEST and runs_on_cpu:
        # Workers that each timed the backends would not agree, so the driver chooses for them.
        # The named backend may still share a graph that it does not take whole.
        fallback = description.settings.fallback or [backend.name for backend in automatic_fallback(RuntimeOption())]
        worker_description = worker_description.with_settings(backend=_fastest_backend(description), fallback=fallback)

    with connected(address, needs, workers) as worker_count:
        import ray.data

        _silence_ray_data()
        rows_per_block = min(_MAX_ROWS_PER_BLOCK, math.ceil(count / (_BLOCKS_PER_WORKER * worker_count)))
        blocks = _store_blocks(rows, rows_per_block)
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            _BlockRunner,
            fn_constructor_args=(worker_description, base, files),
            compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(blocks))),
            batch_size=None,  # Each call gets one whole block.
            batch_format="pyarrow",
            max_task_retries=_RETRIES_PER_BLOCK,
            **needs.as_options(),
        )
        yield from _collect_outcomes(dataset)


def _fastest_backend(description: Description) -> str:
    """Load a deployment here, and return the backend that it gets. If its graphs get several, return the first."""
    with load_description(description) as task:
        return task.backend_name.split("+")[0]


def _silence_ray_data() -> None:
    """Switch off Ray Data's progress bars and log, since the job reports its own progress and errors."""
    import ray.data

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


def _store_blocks(rows: Iterable[Row], rows_per_block: int) -> list[Any]:
    """Put the rows into the cluster's object store in blocks, and return a reference to each block."""
    import pyarrow
    import ray

    texts = (json.dumps(vars(row)) for row in rows)
    references: list[Any] = []
    while True:
        block = list(itertools.islice(texts, rows_per_block))
        if not block:
            return references
        references.append(ray.put(pyarrow.table({"row": block})))


def _collect_outcomes(dataset: Any) -> Generator[Outcome]:
    """Run the dataset, and yield the outcomes of each block as soon as it is done."""
    import ray

    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for pickled_outcome in block["outcome"].to_pylist():
                yield pickle.loads(pickled_outcome)
    except ray.exceptions.RayError as error:
        raise InferenceError(f"the job failed on the cluster. The same command resumes it. {error}") from error
