"""Shapes that change from call to call, or depend on the data."""

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.conformance.contract.subject import DOUBLE, Subject, case, floats, refusing, require, require_equal


@case()
def a_dynamic_dimension_is_minus_one(subject: Subject) -> None:
    runtime = subject.load(DOUBLE)
    stated = [info.shape for info in (*runtime.inputs, *runtime.outputs)]
    require(stated == [(-1, 4)] * 2, f"the infos must give a dynamic dimension as -1, got {stated}")


@case()
def a_dynamic_batch_grows_and_shrinks(subject: Subject) -> None:
    runtime = subject.load(DOUBLE)
    for rows in (2, 7, 1, 40, 7):
        x = floats(rows, 4, seed=rows)
        require_equal(runtime.infer({"x": x})[0], x + x, f"a stale shape or a wrong result for {rows} rows")


@case()
def the_same_size_in_another_shape(subject: Subject) -> None:
    runtime = subject.load("turn (float[n, m] x) => (float[m, n] y) { y = Transpose(x) }")
    for shape in ((2, 6), (6, 2), (3, 4)):
        x = floats(*shape)
        require_equal(runtime.infer({"x": x})[0], x.T, "a stale shape, or ignored strides in an output")


@case()
def a_scalar_stays_a_scalar(subject: Subject) -> None:
    runtime = subject.load("scalar (float x) => (float y) { y = Neg(x) }")
    require_equal(runtime.infer({"x": np.float32(1.5)})[0], np.float32(-1.5), "a scalar is mishandled")


@case()
def an_empty_batch_gives_an_empty_result(subject: Subject) -> None:
    runtime = subject.load(DOUBLE)
    for rows in (0, 2, 0):
        x = floats(rows, 4)
        require_equal(runtime.infer({"x": x})[0], x + x, "an empty batch is mishandled")


@case()
def an_output_shape_can_depend_on_data(subject: Subject) -> None:
    runtime = subject.load("found (float[64] x) => (int64[1, ?] y) { y = NonZero(x) }")
    for count in (3, 64, 0, 5):
        x = (np.arange(64) < count).astype(np.float32)
        require_equal(runtime.infer({"x": x})[0], np.arange(count)[None], "a stale data-dependent shape")


@case()
def an_input_can_be_a_shape(subject: Subject) -> None:
    runtime = subject.load("folded (float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    x = floats(12)
    for shape in ((3, 4), (6, 2), (3, 4)):
        require_equal(runtime.infer({"x": x, "shape": np.array(shape)})[0], x.reshape(shape), "a stale shape input")


@case()
def a_shape_outside_the_set_range_is_refused(subject: Subject) -> None:
    runtime = subject.load(DOUBLE, shapes={"x": {"min": [2, 4], "opt": [3, 4], "max": [8, 4]}})
    for rows in (1, 9):
        with refusing(InputError, f"a batch of {rows} outside the range", ["[2, 4]", "[8, 4]"]):
            runtime.infer({"x": floats(rows, 4)})
    for x in (floats(2, 4), floats(8, 4)):
        require_equal(runtime.infer({"x": x})[0], x + x, "a wrong result at an end of the range")
