"""Every type goes in and out unchanged, or is refused; and a precision is what it says."""

import functools
import warnings
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from ultra_infer.base.errors import AccuracyWarning, InputError, UnsupportedError
from ultra_infer.conformance.contract.subject import STATIC, Subject, case, model, refusing, require, require_equal
from ultra_infer.contract.option import FLOAT_PRECISIONS
from ultra_infer.ir.tensor import Array, dtype_kind
from ultra_infer.runtime.agreement import TOLERANCES, relative_error


def _values(dtype: np.dtype[Any]) -> Array:
    """An odd count, which leaves half a byte over. Wide types stay within 32 bits: other cases go beyond."""
    match dtype_kind(dtype):
        case "string":
            return np.array(["", "a", "é 中", "x" * 99, "🙂"], object)
        case "integer":
            limits = ml_dtypes.iinfo(dtype)
            return np.array([max(int(limits.min), -(2**31)), min(int(limits.max), 2**31 - 1), 0, 1, 1]).astype(dtype)
        case "bool":
            return np.array([True, False, False, True, True])
    return np.array([0.5, 1, 2, 4, 0.5 if "e8m0" in dtype.name else -1.5]).astype(dtype)


def _passes_unchanged(data_type: int, opset: int, subject: Subject) -> None:
    spelt, x = (
        onnx.TensorProto.DataType.Name(data_type).lower(),
        _values(onnx.helper.tensor_dtype_to_np_dtype(data_type)),
    )
    header = f"passing ({spelt}[5] x) => ({spelt}[5] y)"
    # Of a narrow type, an engine may have no Identity, and no Cast before the newest operator set.
    ways = [model(f"{header} {{ y = Identity(x) }}", opset)]
    ways += [
        model(f"{header} {{ f = Cast<to = 1>(x)  y = Cast<to = {data_type}>(f) }}", onnx.defs.onnx_opset_version())
    ]
    for way in ways:
        try:
            runtime = subject.load(way)
            break
        except UnsupportedError as error:
            if x.dtype.name not in subject.candidate.support.dtypes:
                raise
            require(way is not ways[-1], f"its dtype table lists {x.dtype}, but: {error}")
    stated = [info.dtype for info in (*runtime.inputs, *runtime.outputs)]
    require(stated == [x.dtype] * 2, f"the infos give {x.dtype} as the wrong dtype: {stated}")
    require_equal(runtime.infer({"x": x})[0], x, f"{x.dtype} does not come back as it went in")


def _add_dtype_cases() -> None:
    for data_type in sorted(onnx.helper.get_all_tensor_dtypes()):
        spelt = f"tensor({onnx.TensorProto.DataType.Name(data_type).lower()})"
        opsets = range(17, onnx.defs.onnx_opset_version() + 1)
        if opset := next((n for n in opsets if spelt in onnx.defs.get_schema("Identity", n).inputs[0].types), None):
            name = onnx.helper.tensor_dtype_to_np_dtype(data_type).name
            case(name=name)(functools.partial(_passes_unchanged, data_type, opset))


_add_dtype_cases()


@case()
def a_large_int64_is_exact_or_said(subject: Subject) -> None:
    text = "sum (int64[1] x, int64[1] z) => (int64[1] y) { y = Add(x, z) }"
    for x, z in ((2**40, 1), (2**31 - 1, 2**31 - 1)):
        with warnings.catch_warnings(action="error", category=AccuracyWarning):
            try:
                (y,) = subject.load(text).infer({"x": np.array([x], np.int64), "z": np.array([z], np.int64)})
            except (InputError, AccuracyWarning):
                continue
        require_equal(y, np.array([x + z], np.int64), "int64 is silently computed in fewer bits")


@case()
def float64_is_exact_or_said(subject: Subject) -> None:
    x = np.array([1 + 2.0**-40])
    with warnings.catch_warnings(action="error", category=AccuracyWarning):
        try:
            (y,) = subject.load("sum (double[1] x) => (double[1] y) { y = Add(x, x) }").infer({"x": x})
        except AccuracyWarning:
            return
    require_equal(y, x + x, "float64 is silently computed in fewer bits")


def _error_in(precision: str | None, subject: Subject) -> float:
    random = np.random.default_rng(0)
    x, w, v = (random.standard_normal(s, np.float32) for s in ((1, 64, 8, 8), (64, 64, 1, 1), (4096, 32)))
    text = "layers (float[1, 64, 8, 8] x) => (float[1, 32] y) { c = Conv(x, w)  f = Flatten(c)  y = MatMul(f, v) }"
    runtime = subject.load(model(text, w=w / 8, v=v / 64), precision=precision)
    (y,) = runtime.infer({"x": x})
    require(y.dtype == np.float32, f"the output of a float32 model has the wrong dtype, {y.dtype}")
    exact = (w[:, :, 0, 0].astype(np.float64) @ x.reshape(64, 64)).reshape(1, -1) @ v / 512
    return relative_error([y], [exact])


@case()
def fp32_is_computed_in_fp32(subject: Subject) -> None:
    for precision in (None, "fp32"):
        error = _error_in(precision, subject)
        require(error < 2e-5, f"silently reduced precision: float32 layers are off by {error:.1e}")


@case()
def each_precision_works_or_is_refused(subject: Subject) -> None:
    for precision in FLOAT_PRECISIONS:
        if precision in subject.candidate.support.precisions:
            error = _error_in(precision, subject)
            require(error < TOLERANCES[precision], f"layers in {precision} are off by {error:.1e}")
        else:
            with refusing(UnsupportedError, f"the unlisted precision {precision}", [precision]):
                subject.load(STATIC, precision=precision)
