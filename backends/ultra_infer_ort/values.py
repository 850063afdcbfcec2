"""Passing arrays into a session and out of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

import ultra_infer as ui


def runner(
    session: Any, inputs: Sequence[ui.TensorInfo], outputs: Sequence[ui.TensorInfo]
) -> Callable[[Mapping[str, NDArray[Any]]], list[NDArray[Any]]]:
    return functools.partial(session.run, [info.name for info in outputs])
