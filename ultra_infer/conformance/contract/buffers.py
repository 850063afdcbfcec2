"""Memory on the device, and running without copies."""

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.conformance.contract.subject import (
    DOUBLE,
    STATIC,
    Subject,
    case,
    floats,
    refusing,
    require,
    require_equal,
)


@case()
def a_buffer_holds_a_copy(subject: Subject) -> None:
    runtime = subject.load(STATIC)
    buffer, x = runtime.allocate(runtime.inputs[0]), floats(4, 2).T
    require_equal(buffer.read(), np.zeros((2, 4), np.float32), "a new buffer is not zeroed")
    buffer.write(x)
    require_equal(buffer.read(), x, "ignored strides: a transposed array was written to a buffer")
    x[...] = 9
    buffer.read()[...] = 9
    require_equal(buffer.read(), floats(4, 2).T, "a buffer shares its memory with what was written or read")
    with refusing(InputError, "writing integers to a float buffer"):
        buffer.write(np.zeros((2, 4), np.int32))


@case()
def buffers_chain_from_run_to_run(subject: Subject) -> None:
    runtime = subject.load(DOUBLE)
    one, other = (runtime.allocate(runtime.inputs[0]) for _ in range(2))
    for rows in (2, 9, 1):
        x = floats(rows, 4)
        one.write(x)
        runtime.infer_into({"x": one}, {"y": other})
        runtime.infer_into({"x": other}, {"y": one})
        require(one.shape == x.shape, f"a buffer kept the stale shape {list(one.shape)}")
        require_equal(one.read(), x * 4, "a wrong result in a buffer")
        require_equal(other.read(), x * 2, "a run changed its input buffer")


@case()
def a_bound_array_is_filled_in_place(subject: Subject) -> None:
    runtime, x, y = subject.load(STATIC), floats(2, 4), np.zeros((2, 4), np.float32)
    runtime.infer_into({"x": x}, {"y": y})
    require_equal(y, x + x, "the bound output was not filled")
    runtime.infer({"x": x + 1})
    require_equal(y, x + x, "a later call wrote to an array that was bound before")


@case()
def a_bound_array_of_the_wrong_size_is_refused(subject: Subject) -> None:
    runtime, memory = subject.load(DOUBLE), np.zeros((5, 4), np.float32)
    with refusing(InputError, "an output array that is too small"):
        runtime.infer_into({"x": floats(5, 4) + 9}, {"y": memory[:2]})
    require(not memory[2:].any(), "an overrun: it wrote past the end of a bound array")


@case()
def a_closed_buffer_says_so(subject: Subject) -> None:
    runtime = subject.load(STATIC)
    buffer = runtime.allocate(runtime.inputs[0])
    buffer.close()
    buffer.close()
    with refusing(InferenceError, "reading a closed buffer"):
        buffer.read()
    with refusing((InferenceError, InputError), "running on a closed buffer"):
        runtime.infer_into({"x": buffer}, {"y": np.zeros((2, 4), np.float32)})
