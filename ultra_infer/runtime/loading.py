"""The stages from an option to a backend that is ready to run.

    select a backend -> lower -> apply the defect rules -> partition -> compile -> verify

`load` selects. `single_backend.py` takes the whole model through the next stages on each backend that is tried, and
`sharing/` partitions a graph that none of them takes whole. `Runtime` then hands the result to `verifying/`.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

from ultra_infer.base.errors import ModelError, UltraInferError, UnsupportedError
from ultra_infer.contract.option import FASTEST, RuntimeOption
from ultra_infer.runtime.selection import REFUSALS, Candidate, all_refused, candidates, check_model
from ultra_infer.runtime.sharing.planning import automatic_fallback, load_shared, takers_in_order
from ultra_infer.runtime.single_backend import LoadedBackend, load_on

logger = logging.getLogger(__name__)


def load(option: RuntimeOption, reorder: Callable[[list[Candidate]], list[Candidate]] | None = None) -> LoadedBackend:
    """Load the option's model on the first backend that accepts it, or else on several that share it.

    The backends are tried by rank, unless `reorder` returns them in another order. `option` must be a snapshot.
    """
    check_model(option)
    ranked = candidates(option)
    if reorder is not None:
        ranked = reorder(ranked)

    refusals: list[UltraInferError] = []
    lacking_something: list[Candidate] = []
    for candidate in ranked:
        try:
            return load_on(candidate, option)
        except REFUSALS as refusal:
            logger.info("%s", refusal)
            refusals.append(refusal)
            if isinstance(refusal, UnsupportedError):
                lacking_something.append(candidate)
    refusal_of_all = refusals[0] if len(refusals) == 1 else all_refused(refusals)

    if isinstance(refusal_of_all, ModelError) or option.model_format != ".onnx":
        raise refusal_of_all
    takers = takers_in_order(option, lacking_something)
    if len(takers) < 2:
        raise refusal_of_all
    try:
        return load_shared(option, takers)
    except UnsupportedError as error:
        raise UnsupportedError(f"{refusal_of_all}\nNor can backends share it: {error}") from error


def option_to_reload(option: RuntimeOption, loaded: LoadedBackend) -> RuntimeOption:
    """Return an option that loads on the same backends again, and that leaves a repair as free as `option` does."""
    pinned = loaded.layout.pin(option)
    if option.backend in (None, FASTEST) and not pinned.fallback:
        return replace(pinned, fallback=tuple(backend.name for backend in automatic_fallback(option)))
    return pinned
