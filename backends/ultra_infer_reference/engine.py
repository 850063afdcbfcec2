"""This module says what the backend supports, and loads from `onnx.reference` the operators that it lacks."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

import ultra_infer as ui
from ultra_infer_reference.dtypes import DTYPES

_OPENMP_VARIABLE = "KMP_DUPLICATE_LIB_OK"


def probe() -> ui.Probe:
    """Return the version of `onnx`, and the CPU as the only device. It has no rank, and is the last resort."""
    cpu = ui.DeviceSupport(precisions=("fp32", "fp16", "int8", "int4"), dtypes=DTYPES, last_resort=True)
    return ui.Probe(onnx.__version__, {"cpu": cpu})


def find_thread_pools() -> Any:
    """Return a controller for the threads of NumPy's BLAS. Its package sets a variable on import, which is undone."""
    was_set = _OPENMP_VARIABLE in os.environ
    import threadpoolctl

    if not was_set:
        os.environ.pop(_OPENMP_VARIABLE, None)
    return threadpoolctl.ThreadpoolController()


def load_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Callable[..., tuple[Any, ...]]:
    """Return a function that computes one node with `onnx.reference`, which is imported on first use.

    This raises if it does not have the node's operator.
    """
    from onnx.reference import ReferenceEvaluator

    input_names, output_names = list(node.input), list(node.output)
    evaluator = ReferenceEvaluator(onnx.GraphProto(node=[node]), opsets=dict(opsets))

    def compute(*inputs: Any) -> tuple[Any, ...]:
        # Some of its operators write to their inputs.
        copies = [value.copy() if isinstance(value, np.ndarray) else value for value in inputs]
        return tuple(evaluator.run(output_names, dict(zip(input_names, copies, strict=True))))

    return compute
