"""Running a job's rows in a child process, so that a row on which an engine crashes fails alone."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from ultra_infer.base.json_text import json_text
from ultra_infer.base.processes.parent import ChildEndedError, ChildProcess
from ultra_infer.deploy.description import Description
from ultra_infer.tools.batch.rows import Row
from ultra_infer.tools.batch.worker import BatchWorker, Outcome

logger = logging.getLogger(__name__)


class IsolatedWorker:
    """A `BatchWorker` in a child process, which is started again after a crash. It takes the same arguments."""

    def __init__(self, description: Description, base: Path, files_folder: str) -> None:
        self._arguments = (description, base, files_folder)
        self._label = f"ultra-infer worker for {description.name}"
        limits = description.settings.serve
        # A job has no client that waits, so only a limit that the deployment states applies.
        self._timeout = limits.timeout_s if "timeout_s" in limits.model_fields_set else math.inf
        self._process = self._start()
        self._group_size = self._process.call(BatchWorker.group_size)

    def run(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        """Yield each row's outcome, in order. After a crash, each row of that group runs again alone."""
        remaining = iter(rows)
        while group := list(itertools.islice(remaining, self._group_size)):
            try:
                outcomes = self._run_together(group)
            except ChildEndedError as ending:
                logger.info("the worker process %s, so its %d rows run one by one", ending, len(group))
                yield from map(self._run_alone, group)
            else:
                yield from outcomes

    def close(self) -> None:
        self._process.close()

    def _run_together(self, rows: list[Row]) -> list[Outcome]:
        self._restart_if_ended()
        return self._process.call(BatchWorker.run, rows, timeout=self._timeout)

    def _run_alone(self, row: Row) -> Outcome:
        self._restart_if_ended()
        digests = self._process.call(BatchWorker.digests_of, row)
        start = time.perf_counter()
        try:
            return self._run_together([row])[0]
        except ChildEndedError as ending:
            logger.warning("the worker process %s on the row %r", ending, row.key)
            cost = {"seconds": round(time.perf_counter() - start, 6), "peak_memory_bytes": 0}
            fields = {"key": row.key, "input": row.fields, "error": f"the worker process {ending} on this row"}
            return Outcome(row.key, json_text(fields | cost), failed=True, input_digests=digests)

    def _restart_if_ended(self) -> None:
        if self._process.ending:
            self._process = self._start()

    def _start(self) -> ChildProcess:
        process = ChildProcess(self._label)
        process.create(BatchWorker, *self._arguments)
        return process
