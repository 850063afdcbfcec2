"""These cases test shapes that change from call to call, or that depend on the data."""

import numpy as np

from ultra_infer.base.errors import InputError
from ultra_infer.conformance.contract.assertions import require, require_equal, require_error
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest
from ultra_infer.conformance.contract.registry import case
from ultra_infer.conformance.contract.sample_models import (
    DYNAMIC_DOUBLER,
    exact_floats,
)


@case()
def a_dynamic_dimension_is_minus_one(backend: BackendUnderTest) -> None:
    """The infos give a dynamic dimension as -1."""
    runtime = backend.load(DYNAMIC_DOUBLER)
    shapes = [info.shape for info in (*runtime.inputs, *runtime.outputs)]
    require(shapes == [(-1, 4), (-1, 4)], f"the infos must give a dynamic dimension as -1, got {shapes}")


@case()
def a_dynamic_batch_grows_and_shrinks(backend: BackendUnderTest) -> None:
    """The batch size may change at every call, in either direction."""
    runtime = backend.load(DYNAMIC_DOUBLER)
    for rows in (2, 7, 1, 40, 7):
        x = exact_floats(rows, 4, seed=rows)
        require_equal(runtime.infer({"x": x})[0], x + x, f"a stale shape or a wrong result for {rows} rows")


@case()
def the_same_size_in_another_shape(backend: BackendUnderTest) -> None:
    """A new shape is noticed even if the number of elements stays the same."""
    runtime = backend.load("turn (float[n, m] x) => (float[m, n] y) { y = Transpose(x) }")
    for shape in ((2, 6), (6, 2), (3, 4)):
        x = exact_floats(*shape)
        require_equal(runtime.infer({"x": x})[0], x.T, "a stale shape, or ignored strides in an output")


@case()
def a_scalar_stays_a_scalar(backend: BackendUnderTest) -> None:
    """A tensor with no dimensions does not become a vector of one element."""
    runtime = backend.load("scalar (float x) => (float y) { y = Neg(x) }")
    require_equal(runtime.infer({"x": np.float32(1.5)})[0], np.float32(-1.5), "a scalar is mishandled")


@case()
def an_empty_batch_gives_an_empty_result(backend: BackendUnderTest) -> None:
    """A batch of no rows works, both as the first call and after a batch that had rows."""
    runtime = backend.load(DYNAMIC_DOUBLER)
    for rows in (0, 2, 0):
        x = exact_floats(rows, 4)
        require_equal(runtime.infer({"x": x})[0], x + x, "an empty batch is mishandled")


@case()
def an_output_shape_can_depend_on_data(backend: BackendUnderTest) -> None:
    """An output's shape may change while the input's does not, as with NonZero."""
    runtime = backend.load("found (float[64] x) => (int64[1, ?] y) { y = NonZero(x) }")
    for count in (3, 64, 0, 5):
        x = np.zeros(64, np.float32)
        x[:count] = 1
        nonzero_indices = np.arange(count).reshape(1, count)
        require_equal(runtime.infer({"x": x})[0], nonzero_indices, "a stale data-dependent shape")


@case()
def an_input_can_be_a_shape(backend: BackendUnderTest) -> None:
    """An input whose values are a shape is read again at every call."""
    runtime = backend.load("folded (float[12] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    x = exact_floats(12)
    for shape in ((3, 4), (6, 2), (3, 4)):
        require_equal(runtime.infer({"x": x, "shape": np.array(shape)})[0], x.reshape(shape), "a stale shape input")


@case()
def a_shape_outside_the_set_range_is_refused(backend: BackendUnderTest) -> None:
    """Both ends of a range in `shapes` work, and a shape outside it raises an error that gives the range."""
    runtime = backend.load(DYNAMIC_DOUBLER, shapes={"x": {"min": [2, 4], "opt": [3, 4], "max": [8, 4]}})
    for rows in (1, 9):
        with require_error(InputError, f"a batch of {rows} outside the range", ["[2, 4]", "[8, 4]"]):
            runtime.infer({"x": exact_floats(rows, 4)})
    for x in (exact_floats(2, 4), exact_floats(8, 4)):
        require_equal(runtime.infer({"x": x})[0], x + x, "a wrong result at an end of the range")
