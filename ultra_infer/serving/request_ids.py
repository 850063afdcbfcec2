"""The id of each request, which is in its reply and in every line of the log that it causes."""

import functools
import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

REQUEST_ID_HEADER = "x-request-id"

_ACCEPTED_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

_current_ids: ContextVar[str] = ContextVar("request_ids", default="")


def choose_request_id(sent_by_client: str) -> str:
    """Return the id that a client or its proxy has sent, unless it is unfit for a log. Else return a new one."""
    return sent_by_client if _ACCEPTED_ID.fullmatch(sent_by_client) else uuid.uuid4().hex


def current_request_id() -> str:
    """Return the id of the request that the calling code is handling."""
    return _current_ids.get()


@contextmanager
def logging_for(*request_ids: str) -> Iterator[None]:
    """Within the block, the library's log lines start with these ids."""
    token = _current_ids.set(" ".join(request_ids))
    try:
        yield
    finally:
        _current_ids.reset(token)


@functools.cache
def put_request_ids_in_log() -> None:
    """Make `logging_for` work in this process, whichever handlers its log has."""
    make_plain_record = logging.getLogRecordFactory()

    def make_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_plain_record(*arguments, **keywords)
        if _current_ids.get() and str(record.name).startswith("ultra_infer"):
            record.msg = f"[{_current_ids.get()}] {record.msg}"
        return record

    logging.setLogRecordFactory(make_record)
