"""Where OpenVINO is known to give a wrong answer without a word."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ultra_infer as ui

DEFECTS: tuple[ui.Defect, ...] = ()

NARROWED = ("int64", "uint64", "uint32")
"""It computes all of these as int32."""
_INT32 = np.iinfo(np.int32)


def check_fits(name: str, array: NDArray[Any]) -> None:
    if array.size:
        for value in (int(array.min()), int(array.max())):
            if not _INT32.min <= value <= _INT32.max:
                raise ui.InputError(
                    f"the input {name!r} holds {value}, and OpenVINO computes integers in 32 bits. "
                    "Use another backend for such values."
                )
