"""Turning the hub client's errors into ones that say what to do."""

import contextlib
from collections.abc import Iterator

from ultra_infer.base.errors import ModelError

_MEND_BY_STATUS = {
    401: "Check the spelling. For a private or gated model, run `hf auth login`, or set HF_TOKEN to a valid token.",
    403: "Access is denied. Check the spelling, accept a gated model's terms on its page, or widen your token.",
    404: "It has no such model, so check the spelling.",
    429: "It limits how often it is asked. Wait some minutes, or raise the limit with `hf auth login`.",
}
_MEND_FOR_OUTAGE = "It is out of service for now. Try again later."


class AbsentFromHubError(ModelError):
    """The hub has answered that a repository, a revision or a file does not exist. No other failure shows that."""


@contextlib.contextmanager
def hub_errors_explained(repository: str) -> Iterator[None]:
    """Turn any error of the hub client into a `ModelError`."""
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise AbsentFromHubError(f"{repository} has no such revision on the hub") from error
    except Exception as error:  # Network errors have no common base across the hub client's versions.
        # A failed download is reported as a file that is not in the cache, with the hub's answer as its cause.
        refusal = error if isinstance(error, errors.HfHubHTTPError) else error.__cause__
        if not isinstance(refusal, errors.HfHubHTTPError):
            raise ModelError(
                f"{repository} is not a file or folder here, is not in the cache, and cannot be downloaded ({error}). "
                "Run `ultra-infer prepare` while online."
            ) from error

        status = refusal.response.status_code
        mend = _MEND_BY_STATUS.get(status, _MEND_FOR_OUTAGE if status >= 500 else "Check the spelling.")
        error_class = AbsentFromHubError if status == 404 else ModelError
        raise error_class(
            f"{repository!r} is not a file or folder here, and the hub answers {status} for it. {mend}"
        ) from error
