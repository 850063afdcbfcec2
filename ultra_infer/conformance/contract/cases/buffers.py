"""These cases test `allocate` and `infer_into`: memory on the device, and running without copies."""

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.conformance.contract.assertions import require, require_equal, require_error
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest
from ultra_infer.conformance.contract.registry import case
from ultra_infer.conformance.contract.sample_models import (
    DYNAMIC_DOUBLER,
    STATIC_DOUBLER,
    exact_floats,
)


@case()
def a_buffer_holds_a_copy(backend: BackendUnderTest) -> None:
    """A buffer starts as zeros, copies what is written and read, and takes only its own dtype."""
    runtime = backend.load(STATIC_DOUBLER)
    buffer = runtime.allocate(runtime.inputs[0])
    require_equal(buffer.read(), np.zeros((2, 4), np.float32), "a new buffer is not zeroed")

    transposed = exact_floats(4, 2).T
    expected = transposed.copy()
    buffer.write(transposed)
    require_equal(buffer.read(), expected, "ignored strides: a transposed array was written to a buffer")

    transposed[...] = 9
    buffer.read()[...] = 9
    require_equal(buffer.read(), expected, "a buffer shares its memory with what was written or read")

    with require_error(InputError, "writing integers to a float buffer"):
        buffer.write(np.zeros((2, 4), np.int32))


@case()
def buffers_chain_from_run_to_run(backend: BackendUnderTest) -> None:
    """One run's output buffer serves as the next run's input, and takes the shape of each result."""
    runtime = backend.load(DYNAMIC_DOUBLER)
    first = runtime.allocate(runtime.inputs[0])
    second = runtime.allocate(runtime.inputs[0])
    for rows in (2, 9, 1):
        x = exact_floats(rows, 4)
        first.write(x)
        runtime.infer_into({"x": first}, {"y": second})
        runtime.infer_into({"x": second}, {"y": first})
        require(first.shape == x.shape, f"a buffer kept the stale shape {list(first.shape)}")
        require_equal(first.read(), x * 4, "a wrong result in a buffer")
        require_equal(second.read(), x * 2, "a run changed its input buffer")


@case()
def a_bound_array_is_filled_in_place(backend: BackendUnderTest) -> None:
    """A caller's array that is bound to an output gets that call's result, and no later call's."""
    runtime = backend.load(STATIC_DOUBLER)
    x = exact_floats(2, 4)
    y = np.zeros((2, 4), np.float32)
    runtime.infer_into({"x": x}, {"y": y})
    require_equal(y, x + x, "the bound output was not filled")
    runtime.infer({"x": x + 1})
    require_equal(y, x + x, "a later call wrote to an array that was bound before")


@case()
def a_bound_array_of_the_wrong_size_is_refused(backend: BackendUnderTest) -> None:
    """An output array that is too small raises an error, and the memory after it is left alone."""
    runtime = backend.load(DYNAMIC_DOUBLER)
    memory = np.zeros((5, 4), np.float32)
    nonzero_input = exact_floats(5, 4) + 9
    with require_error(InputError, "an output array that is too small"):
        runtime.infer_into({"x": nonzero_input}, {"y": memory[:2]})
    require(not memory[2:].any(), "an overrun: it wrote past the end of a bound array")


@case()
def a_closed_buffer_says_so(backend: BackendUnderTest) -> None:
    """A buffer may be closed twice, and using it afterwards raises an error."""
    runtime = backend.load(STATIC_DOUBLER)
    buffer = runtime.allocate(runtime.inputs[0])
    buffer.close()
    buffer.close()
    with require_error(InferenceError, "reading a closed buffer"):
        buffer.read()
    with require_error((InferenceError, InputError), "running on a closed buffer"):
        runtime.infer_into({"x": buffer}, {"y": np.zeros((2, 4), np.float32)})
