"""Running a user's own code, so that its exceptions are reported with their traceback."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from ultra_infer.base.errors import ConfigError, InferenceError, InputError, UltraInferError

_OUR_PACKAGE = Path(__file__).parents[1]


class UserCodeError(InferenceError):
    """A user's code raised an exception on one item. The message is a summary line, and then the traceback."""

    @property
    def summary(self) -> str:
        """The message without the traceback, for a client who should not see the server's code."""
        return str(self).partition("\n")[0]


@contextlib.contextmanager
def failing_the_item(what: str) -> Iterator[None]:
    """Turn an exception in the block into a UserCodeError. `what` names the code, as in 'Depth.preprocess'.

    Errors that already fail just one item pass unchanged, so user code can raise InputError to refuse its item.
    """
    try:
        yield
    except (InputError, InferenceError):
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError(describe_exception(what, error)) from error


@contextlib.contextmanager
def failing_the_load(what: str) -> Iterator[None]:
    """Turn an exception in the block into a ConfigError. This library's own errors pass unchanged."""
    try:
        yield
    except UltraInferError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(describe_exception(what, error)) from error


def describe_exception(what: str, error: BaseException) -> str:
    """Return a summary line, followed by the traceback from the first frame that is the user's."""
    report = traceback.TracebackException.from_exception(error)
    while report.stack and _is_plumbing(report.stack[0].filename):
        del report.stack[0]

    first_line = str(error).partition("\n")[0]
    summary = f"{what} raised {type(error).__name__}: {first_line}".removesuffix(": ")
    if not report.stack and not isinstance(error, SyntaxError):
        return summary
    return f"{summary}\n{''.join(report.format()).rstrip()}"


def _is_plumbing(filename: str) -> bool:
    """Tell whether a frame only shows how we reached the user's code."""
    is_ours = Path(filename).is_relative_to(_OUR_PACKAGE)
    return is_ours or filename == contextlib.__file__ or "importlib" in filename
