"""State that stays on the device from step to step."""

import numpy as np

from ultra_infer.base.errors import InferenceError, InputError
from ultra_infer.conformance.contract.subject import Subject, case, floats, refusing, require, require_equal
from ultra_infer.contract.state import State, StateSpec, StateTensor
from ultra_infer.ir.tensor import Array

_WEIGHTED_SUM = """
total (float[b, n, 2] x, int64[b, n] positions, float[b, t] mask, float[b, p, 2] past)
    => (float[b, 2] y, float[b, t, 2] present) {
    last = Constant<value_ints = [2]>()
    along = Constant<value_ints = [1]>()
    weights = Cast<to = 1>(positions)
    column = Unsqueeze(weights, last)
    new = Mul(x, column)
    present = Concat<axis = 1>(past, new)
    counts = Unsqueeze(mask, last)
    masked = Mul(present, counts)
    y = ReduceSum<keepdims = 0>(masked, along)
}"""
_SPEC = StateSpec((StateTensor("past", "present", 1),), "x", positions="positions", mask="mask")


def _step(state: State, history: dict[int, Array], slots: list[int], x: Array, fault: str) -> None:
    """The model sums a sequence's values, each times its position."""
    (y,) = state.step({"x": x}, slots, ["y"])
    for row, slot in enumerate(slots):
        history[slot] = np.concatenate([history.get(slot, x[row, :0]), x[row]])
        require(state.length(slot) == len(history[slot]), f"slot {slot} has the wrong length, {state.length(slot)}")
    require_equal(y, np.array([np.arange(len(history[s])) @ history[s] for s in slots], np.float32), fault)


@case()
def steps_build_on_each_other(subject: Subject) -> None:
    state, history = subject.load(_WEIGHTED_SUM).new_state(_SPEC), dict[int, Array]()
    for seed, count in enumerate((3, 1, 1, 2)):
        _step(state, history, [0], floats(1, count, 2, seed=seed), "the state forgets or garbles earlier steps")


@case()
def slots_do_not_disturb_each_other(subject: Subject) -> None:
    state, history = subject.load(_WEIGHTED_SUM).new_state(_SPEC, slots=3), dict[int, Array]()
    for seed, (slots, count) in enumerate((([0], 3), ([2], 1), ([2, 0], 1), ([1], 2), ([0, 1, 2], 1))):
        _step(state, history, slots, floats(len(slots), count, 2, seed=seed), "the state mixes up its slots")


@case()
def truncating_forgets_the_end(subject: Subject) -> None:
    state, history = subject.load(_WEIGHTED_SUM).new_state(_SPEC), dict[int, Array]()
    _step(state, history, [0], floats(1, 4, 2) + 3, "a wrong first step")
    for length in (2, 0):
        state.truncate(0, length)
        history[0] = history[0][:length]
        _step(state, history, [0], floats(1, 2, 2, seed=length), "the state keeps what was truncated")


@case()
def a_refused_step_changes_nothing(subject: Subject) -> None:
    state, history = subject.load(_WEIGHTED_SUM).new_state(_SPEC, slots=2), dict[int, Array]()
    _step(state, history, [0], floats(1, 2, 2), "a wrong first step")
    with refusing(InputError, "a step on a slot that does not exist"):
        state.step({"x": floats(2, 1, 2)}, [0, 2], ["y"])
    _step(state, history, [0], floats(1, 1, 2, seed=1), "a refused step changed the state")


@case()
def a_failed_step_never_gives_an_earlier_answer(subject: Subject) -> None:
    """Only the engine can see that `x` and `z` differ in length. With one thread, an engine may take another path."""
    text = """total (float[b, n] x, float[b, m] z, float[b, p] past) => (float[b, 1] y, float[b, t] present) {
        along = Constant<value_ints = [1]>()
        new = Add(x, z)
        present = Concat<axis = 1>(past, new)
        y = ReduceSum(present, along)
    }"""
    spec = StateSpec((StateTensor("past", "present", 1),), "x")
    ones = np.ones((1, 3), np.float32)
    for threads in (1, 2):
        state = subject.load(text, threads=threads).new_state(spec)
        state.step({"x": ones, "z": ones}, [0], ["y"])
        with refusing((InferenceError, InputError), f"with threads={threads}, a step that must fail"):
            state.step({"x": ones, "z": floats(1, 2)}, [0], ["y"])
        require(state.length(0) == 3, f"a failed step changed the slot's length to {state.length(0)}")
        (y,) = state.step({"x": ones, "z": ones}, [0], ["y"])
        require_equal(y, np.array([[12]], np.float32), "a wrong result after a failed step")
