"""This module imports ONNX's reference evaluator, and says what it supports."""

from typing import Any

import onnx

import ultra_infer as ui
from ultra_infer_reference.dtypes import DTYPES


def probe() -> ui.Probe:
    """Return the version of `onnx`, and the CPU as the only device. It has no rank, and is the last resort."""
    cpu = ui.DeviceSupport(precisions=("fp32", "fp16", "int8", "int4"), dtypes=DTYPES, last_resort=True)
    return ui.Probe(onnx.__version__, {"cpu": cpu})


def new_evaluator(model: onnx.ModelProto) -> Any:
    """Return a `ReferenceEvaluator` for the model. Its module is imported on first use."""
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(model)
