"""These cases test a backend's four required methods, and who owns the memory of inputs and outputs."""

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.conformance.contract.assertions import require, require_equal, require_error, require_multiplies_by
from ultra_infer.conformance.contract.backend_under_test import BackendUnderTest, infer_directly
from ultra_infer.conformance.contract.registry import case
from ultra_infer.conformance.contract.sample_models import (
    STATIC_DOUBLER,
    exact_floats,
    parse_model,
)
from ultra_infer.ir.tensor import TensorInfo

# Neither the inputs nor the outputs are in alphabetical order, nor are the outputs in the order of their nodes.
_DIFFERENCE_AND_SUM = """
pair (float[2, 3] z, float[2, 3] a) => (float[2, 3] y, float[2, 3] b) {
    b = Add(z, a)
    y = Sub(z, a)
}"""

# Inputs of two different lengths pass the runtime's checks, and then fail inside the engine.
_VECTOR_SUM = "sum (float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }"


@case(required=True)
def infer_computes_the_model(backend: BackendUnderTest) -> None:
    """Each call returns a list with the right array for that call's input."""
    runtime = backend.load(STATIC_DOUBLER)
    for call in range(3):
        x = exact_floats(2, 4, seed=call)
        outputs = runtime.infer({"x": x})
        require(isinstance(outputs, list) and len(outputs) == 1, "infer must return a list with an array per output")
        fault = "a wrong result" if call == 0 else "a stale or wrong result on a later call"
        require_equal(outputs[0], x + x, fault)


@case(required=True)
def infos_describe_the_model(backend: BackendUnderTest) -> None:
    """The infos give each input's and output's name, shape and dtype, in the model's order."""
    runtime = backend.load(_DIFFERENCE_AND_SUM)
    _require_infos("input", runtime.inputs, ["z", "a"])
    _require_infos("output", runtime.outputs, ["y", "b"])


def _require_infos(side: str, infos: list[TensorInfo], names: list[str]) -> None:
    expected = [TensorInfo(name, (2, 3), np.float32) for name in names]
    require(infos == expected, f"wrong {side} infos: {list(map(str, infos))} for {list(map(str, expected))}")


@case(required=True)
def outputs_come_in_the_models_order(backend: BackendUnderTest) -> None:
    """The outputs come in the order in which the model declares them."""
    z = exact_floats(2, 3)
    a = exact_floats(2, 3, seed=1)
    first, second = backend.load(_DIFFERENCE_AND_SUM).infer({"z": z, "a": a})
    require(not np.array_equal(first, z + a), "swapped outputs: they must come in the model's order")
    require(not np.array_equal(first, a - z), "swapped inputs: they must be bound by name")
    require_equal(first, z - a, "a wrong first output")
    require_equal(second, z + a, "a wrong second output")


@case(required=True)
def inputs_are_bound_by_name(backend: BackendUnderTest) -> None:
    """The order of the input dict does not matter."""
    runtime = backend.load(_DIFFERENCE_AND_SUM)
    z = exact_floats(2, 3)
    a = exact_floats(2, 3, seed=1)
    expected = runtime.infer({"z": z, "a": a})[0].copy()
    outputs = infer_directly(runtime, {"a": a, "z": z})  # The runtime would put them back in the model's order.
    require_equal(outputs[0], expected, "inputs are bound by position, not by name")


@case(required=True)
def a_kept_output_never_changes(backend: BackendUnderTest) -> None:
    """An output outlives both the next call and the runtime."""
    runtime = backend.load(STATIC_DOUBLER)
    x = exact_floats(2, 4)
    (kept,) = runtime.infer({"x": x})
    copy = kept.copy()
    runtime.infer({"x": x + 1})
    require_equal(kept, copy, "a reused output buffer: the next call changed a kept output")
    runtime.close()
    backend.load(STATIC_DOUBLER).infer({"x": x + 2})  # This is likely to reuse whatever memory was freed.
    require_equal(kept, copy, "a freed output buffer: closing the runtime changed a kept output")


@case()
def an_output_is_the_callers_to_write(backend: BackendUnderTest) -> None:
    """An output is writable, and shares no memory with an input, another output or a weight."""
    text = """passing (float[2, 4] x) => (float[2, 4] y, float[2, 4] again, float[2, 4] stored) {
        y = Identity(x)
        again = Identity(y)
        stored = Identity(w)
    }"""
    x = exact_floats(2, 4)
    w = exact_floats(2, 4, seed=1)
    runtime = backend.load(parse_model(text, w=w))
    outputs = runtime.infer({"x": x})
    require(not np.shares_memory(outputs[0], x), "an output shares its memory with an input")
    require(not np.shares_memory(outputs[0], outputs[1]), "two outputs share their memory")
    for output in outputs:
        require(output.flags.writeable, "an output is read-only")
        output[...] = 99
    for output, expected in zip(runtime.infer({"x": x}), (x, x, w), strict=True):
        require_equal(output, expected, "an output shares its memory with the model")


@case(required=True)
def an_input_is_never_written_to(backend: BackendUnderTest) -> None:
    """An input is unchanged after its own call and the next, even where an operator could work in place."""
    runtime = backend.load("relu (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }")
    x = exact_floats(2, 4)
    original = x.copy()
    runtime.infer({"x": x})
    runtime.infer({"x": exact_floats(2, 4, seed=1)})
    require_equal(x, original, "the backend wrote to an input")


@case(required=True)
def any_memory_layout_gives_the_same(backend: BackendUnderTest) -> None:
    """A strided or read-only input gives the same result as a C-ordered copy of it."""
    runtime = backend.load(STATIC_DOUBLER)
    read_only = exact_floats(2, 4)
    read_only.flags.writeable = False
    inputs_by_layout = {
        "sliced": exact_floats(2, 8)[:, ::2],
        "transposed": exact_floats(4, 2).T,
        "reversed": exact_floats(2, 4)[..., ::-1],
        "broadcast": np.broadcast_to(exact_floats(4), (2, 4)),
        "read-only": read_only,
    }
    for layout, x in inputs_by_layout.items():
        expected = runtime.infer({"x": np.array(x, order="C")})[0].copy()
        fault = f"ignored strides: a {layout} input"
        require_equal(runtime.infer({"x": x})[0], expected, fault)
        # The runtime handed the backend a C-ordered copy, so the backend is also tried on the array itself.
        require_equal(infer_directly(runtime, {"x": x})[0], expected, fault)


@case()
def an_unused_input_is_still_an_input(backend: BackendUnderTest) -> None:
    """An input that no node reads is listed and accepted, though the engine may drop it."""
    runtime = backend.load("idle (float[2, 4] unused, float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }")
    require([info.name for info in runtime.inputs] == ["unused", "x"], "an input that no node reads is not listed")
    x = exact_floats(2, 4)
    require_equal(runtime.infer({"unused": x + 1, "x": x})[0], -x, "an unused input shifts the others")


@case()
def a_weight_is_not_an_input(backend: BackendUnderTest) -> None:
    """Old models also declare their weights as inputs. Those are not listed, and need not be given."""
    text = "old (float[2, 4] x, float[4] w) => (float[2, 4] y) { y = Mul(x, w) }"
    runtime = backend.load(parse_model(text, w=np.full(4, 3, np.float32)))
    require([info.name for info in runtime.inputs] == ["x"], "an input with a stored value is listed as an input")
    require_multiplies_by(runtime, 3, "a wrong result")


@case(required=True)
def a_bad_input_is_named_and_forgotten(backend: BackendUnderTest) -> None:
    """A bad input raises an error that says what is wrong, and the next call works."""
    runtime = backend.load(STATIC_DOUBLER)
    x = exact_floats(2, 4)
    for mistake, inputs, mentions in (
        ("a missing input", {}, ["x"]),
        ("an unknown input", {"x": x, "extra": x}, ["extra"]),
        ("a misshapen input", {"x": exact_floats(2, 5)}, ["'x'", "[2, 4]", "[2, 5]"]),
        ("an input of another kind", {"x": x.astype(np.uint8)}, ["'x'", "uint8", "float32"]),
    ):
        with require_error(InputError, mistake, mentions):
            runtime.infer(inputs)
        require_multiplies_by(runtime, 2, f"a wrong result after {mistake}")


@case()
def a_failed_run_leaves_the_runtime_usable(backend: BackendUnderTest) -> None:
    """A call that fails inside the engine raises an error, and the next call works."""
    runtime = backend.load(_VECTOR_SUM)
    x = exact_floats(3)
    runtime.infer({"x": x, "z": x})
    with require_error((InferenceError, InputError), "a sum of three values and two"):
        runtime.infer({"x": x, "z": exact_floats(2)})
    require_equal(runtime.infer({"x": x, "z": x})[0], x + x, "a wrong result after a failed run")


@case()
def a_failed_call_never_gives_an_earlier_answer(backend: BackendUnderTest) -> None:
    """A failed `infer` or `infer_into` raises an error, and does not return what the call before it left behind.

    One thread is tried too, because an engine may take another path for that.
    """
    for threads in (1, 2):
        runtime = backend.load(_VECTOR_SUM, threads=threads)
        output = runtime.allocate(runtime.outputs[0])
        for seed in range(2):
            x = exact_floats(3, seed=seed)
            good = {"x": x, "z": x}
            bad = {"x": x, "z": exact_floats(2)}
            require_equal(runtime.infer(good)[0], x + x, "a wrong result before or after a failed call")
            with require_error((InferenceError, InputError), f"with threads={threads}, a call that must fail"):
                runtime.infer(bad)
            runtime.infer_into(good, {"y": output})
            require_equal(output.read(), x + x, "a wrong result in a buffer after a failed call")
            with require_error(
                (InferenceError, InputError), f"with threads={threads}, a call on buffers that must fail"
            ):
                runtime.infer_into(bad, {"y": output})
        require_equal(runtime.infer(good)[0], x + x, "a wrong result after a failed call on buffers")
