"""A job's rows on Ray Data. Workers read the model and the inputs; only the driver writes."""

import itertools
import json
import logging
import math
import pickle
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from ultra_infer.base.errors import InferenceError
from ultra_infer.contract.option import FASTEST
from ultra_infer.deploy.description import Description
from ultra_infer.deploy.loading import load_description
from ultra_infer.deploy.resolving import resolve
from ultra_infer.tools.batch.rows import Row
from ultra_infer.tools.batch.worker import BatchWorker, Outcome
from ultra_infer.tools.cluster import connected, for_workers

_ROWS_IN_A_BLOCK = 32
_RETRIES = 5


class _Actor:
    def __init__(self, description: Description, base: Path, files: str) -> None:
        self._worker = BatchWorker(resolve(description), base, files)

    def __call__(self, block: Any) -> Any:
        import pyarrow

        rows = (Row(**json.loads(text)) for text in block["row"].to_pylist())
        return pyarrow.table({"outcome": [pickle.dumps(outcome) for outcome in self._worker.run(rows)]})


def run_on_ray(
    description: Description, base: Path, files: str, rows: Iterable[Row], count: int, address: str, workers: int | None
) -> Generator[Outcome]:
    (bounded,), needs = for_workers([description])
    if description.settings.backend == FASTEST and not (needs.GPU or needs.NPU):
        with load_description(description) as task:  # Workers that each timed the backends would not agree.
            chosen = task.backend_name
        bounded = bounded.with_settings(backend=chosen.split("+")[0])
    with connected(address, needs, workers) as room:
        import pyarrow
        import ray
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        size, texts = min(_ROWS_IN_A_BLOCK, math.ceil(count / (4 * room))), (json.dumps(vars(row)) for row in rows)
        blocks = [
            ray.put(pyarrow.table({"row": block})) for block in iter(lambda: list(itertools.islice(texts, size)), [])
        ]
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            _Actor,
            fn_constructor_args=(bounded, base, files),
            compute=ray.data.ActorPoolStrategy(size=min(room, len(blocks))),
            batch_size=None,
            batch_format="pyarrow",
            max_task_retries=_RETRIES,
            **needs.as_options(),
        )
        try:
            for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from map(pickle.loads, block["outcome"].to_pylist())
        except ray.exceptions.RayError as error:
            raise InferenceError(f"the job failed on the cluster. The same command resumes it. {error}") from error
