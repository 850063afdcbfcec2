"""The four calls, and whose memory is whose."""

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.conformance.contract.subject import (
    STATIC,
    Subject,
    case,
    floats,
    model,
    refusing,
    require,
    require_equal,
    require_scales,
)
from ultra_infer.ir.tensor import TensorInfo

# Neither side is in alphabetical order, nor are the outputs in the order in which they are computed.
_PAIR = "pair (float[2, 3] z, float[2, 3] a) => (float[2, 3] y, float[2, 3] b) { b = Add(z, a)  y = Sub(z, a) }"


@case(required=True)
def infer_computes_the_model(subject: Subject) -> None:
    runtime = subject.load(STATIC)
    for seed in range(3):
        x = floats(2, 4, seed=seed)
        outputs = runtime.infer({"x": x})
        require(isinstance(outputs, list) and len(outputs) == 1, "infer must return a list with an array per output")
        require_equal(outputs[0], x + x, "a stale or wrong result on a later call" if seed else "a wrong result")


@case(required=True)
def infos_describe_the_model(subject: Subject) -> None:
    runtime = subject.load(_PAIR)
    for side, got, names in (("input", runtime.inputs, "za"), ("output", runtime.outputs, "yb")):
        expected = [TensorInfo(name, (2, 3), np.float32) for name in names]
        require(got == expected, f"wrong {side} infos: {list(map(str, got))} for {list(map(str, expected))}")


@case(required=True)
def outputs_come_in_the_models_order(subject: Subject) -> None:
    z, a = floats(2, 3), floats(2, 3, seed=1)
    first, second = subject.load(_PAIR).infer({"z": z, "a": a})
    require(not np.array_equal(first, z + a), "swapped outputs: they must come in the model's order")
    require(not np.array_equal(first, a - z), "swapped inputs: they must be bound by name")
    require_equal(first, z - a, "a wrong first output")
    require_equal(second, z + a, "a wrong second output")


@case(required=True)
def inputs_are_bound_by_name(subject: Subject) -> None:
    z, a, runtime = floats(2, 3), floats(2, 3, seed=1), subject.load(_PAIR)
    expected = runtime.infer({"z": z, "a": a})[0].copy()
    with runtime.loaded_backend.handle as backend:  # A runtime would put them back in the model's order.
        require_equal(backend.infer({"a": a, "z": z})[0], expected, "inputs are bound by position, not by name")


@case(required=True)
def a_kept_output_never_changes(subject: Subject) -> None:
    runtime, x = subject.load(STATIC), floats(2, 4)
    (kept,) = runtime.infer({"x": x})
    copy = kept.copy()
    runtime.infer({"x": x + 1})
    require_equal(kept, copy, "a reused output buffer: the next call changed a kept output")
    runtime.close()
    subject.load(STATIC).infer({"x": x + 2})
    require_equal(kept, copy, "a freed output buffer: closing the runtime changed a kept output")


@case()
def an_output_is_the_callers_to_write(subject: Subject) -> None:
    text = """passing (float[2, 4] x) => (float[2, 4] y, float[2, 4] again, float[2, 4] stored) {
        y = Identity(x)  again = Identity(y)  stored = Identity(w)
    }"""
    x, w = floats(2, 4), floats(2, 4, seed=1)
    runtime = subject.load(model(text, w=w))
    outputs = runtime.infer({"x": x})
    require(not np.shares_memory(outputs[0], x), "an output shares its memory with an input")
    require(not np.shares_memory(outputs[0], outputs[1]), "two outputs share their memory")
    for output in outputs:
        require(output.flags.writeable, "an output is read-only")
        output[...] = 99
    for got, expected in zip(runtime.infer({"x": x}), (x, x, w), strict=True):
        require_equal(got, expected, "an output shares its memory with the model")


@case(required=True)
def an_input_is_never_written_to(subject: Subject) -> None:
    runtime, x = subject.load("relu (float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }"), floats(2, 4)
    runtime.infer({"x": x})
    runtime.infer({"x": floats(2, 4, seed=1)})
    require_equal(x, floats(2, 4), "the backend wrote to an input")


@case(required=True)
def any_memory_layout_gives_the_same(subject: Subject) -> None:
    runtime, read_only = subject.load(STATIC), floats(2, 4)
    read_only.flags.writeable = False
    for what, x in {
        "sliced": floats(2, 8)[:, ::2],
        "transposed": floats(4, 2).T,
        "reversed": floats(2, 4)[..., ::-1],
        "broadcast": np.broadcast_to(floats(4), (2, 4)),
        "read-only": read_only,
    }.items():
        expected = runtime.infer({"x": np.array(x, order="C")})[0].copy()
        require_equal(runtime.infer({"x": x})[0], expected, f"ignored strides: a {what} input")
        with runtime.loaded_backend.handle as backend:  # A runtime would hand over a C-ordered copy.
            require_equal(backend.infer({"x": x})[0], expected, f"ignored strides: a {what} input")


@case()
def an_unused_input_is_still_an_input(subject: Subject) -> None:
    runtime = subject.load("idle (float[2, 4] unused, float[2, 4] x) => (float[2, 4] y) { y = Neg(x) }")
    require([info.name for info in runtime.inputs] == ["unused", "x"], "an input that no node reads is not listed")
    x = floats(2, 4)
    require_equal(runtime.infer({"unused": x + 1, "x": x})[0], -x, "an unused input shifts the others")


@case()
def a_weight_is_not_an_input(subject: Subject) -> None:
    text = "old (float[2, 4] x, float[4] w) => (float[2, 4] y) { y = Mul(x, w) }"
    runtime = subject.load(model(text, w=np.full(4, 3, np.float32)))
    require([info.name for info in runtime.inputs] == ["x"], "an input with a stored value is listed as an input")
    require_scales(runtime, 3, "a wrong result")


@case(required=True)
def a_bad_input_is_named_and_forgotten(subject: Subject) -> None:
    runtime, x = subject.load(STATIC), floats(2, 4)
    for what, inputs, says in (
        ("a missing input", {}, ["x"]),
        ("an unknown input", {"x": x, "extra": x}, ["extra"]),
        ("a misshapen input", {"x": floats(2, 5)}, ["'x'", "[2, 4]", "[2, 5]"]),
        ("an input of another kind", {"x": x.astype(np.uint8)}, ["'x'", "uint8", "float32"]),
    ):
        with refusing(InputError, what, says):
            runtime.infer(inputs)
        require_scales(runtime, 2, f"a wrong result after {what}")


@case()
def a_failed_run_leaves_the_runtime_usable(subject: Subject) -> None:
    runtime = subject.load("sum (float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }")
    x = floats(3)
    runtime.infer({"x": x, "z": x})
    with refusing((InferenceError, InputError), "a sum of three values and two"):
        runtime.infer({"x": x, "z": floats(2)})
    require_equal(runtime.infer({"x": x, "z": x})[0], x + x, "a wrong result after a failed run")


@case()
def a_failed_call_never_gives_an_earlier_answer(subject: Subject) -> None:
    """Only the engine can see that the two lengths differ. With one thread, an engine may take another path."""
    text = "sum (float[n] x, float[m] z) => (float[?] y) { y = Add(x, z) }"
    for threads in (1, 2):
        runtime = subject.load(text, threads=threads)
        output = runtime.allocate(runtime.outputs[0])
        for seed in range(2):
            x = floats(3, seed=seed)
            good, bad = {"x": x, "z": x}, {"x": x, "z": floats(2)}
            require_equal(runtime.infer(good)[0], x + x, "a wrong result before or after a failed call")
            with refusing((InferenceError, InputError), f"with threads={threads}, a call that must fail"):
                runtime.infer(bad)
            runtime.infer_into(good, {"y": output})
            require_equal(output.read(), x + x, "a wrong result in a buffer after a failed call")
            with refusing((InferenceError, InputError), f"with threads={threads}, a call on buffers that must fail"):
                runtime.infer_into(bad, {"y": output})
        require_equal(runtime.infer(good)[0], x + x, "a wrong result after a failed call on buffers")
