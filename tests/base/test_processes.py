"""An object in a child process."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

from support.fragile import Holder
from ultra_infer.base.processes.parent import ChildEndedError, ChildProcess

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def child():
    with closing(ChildProcess("test")) as process:
        process.create(Holder)
        yield process


@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool", ml_dtypes.bfloat16, object])
@pytest.mark.parametrize("size", [0, 3, 70_001])
def test_arrays_come_back_as_they_went_in(child, dtype, size):
    array = (np.arange(2 * size) % 7).astype(dtype).reshape(size, 2)
    for sent in (array, array.T, array[::2]):
        np.testing.assert_array_equal(child.call(Holder.echo, sent), sent, strict=True)


def test_an_array_that_either_side_keeps_is_never_overwritten(child):
    """These are more than the shared memory holds, so the last ones take the pipe."""
    size = 40 * 2**20
    kept = []
    for value in range(8):
        child.call(Holder.keep, np.full(size, value, np.uint8))
        kept.append(child.call(Holder.echo, np.full(size, value, np.uint8))[1:])
    assert child.call(Holder.extremes) == [(array.min(), array.max()) for array in kept] == [(n, n) for n in range(8)]

    child.kill()
    child.wait()
    assert kept[0].max() == 0


def test_threads_each_get_their_own_arrays(child):
    def work(number):
        for size in np.random.default_rng(number).integers(1, 300_000, 50):
            assert (child.call(Holder.echo, np.full(size, number)) == number).all()

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(4)))) == 4


def test_calls_that_do_not_overlap_run_in_the_main_thread(child):
    assert all(child.call(Holder.is_in_main_thread) for _ in range(200))


def test_an_exception_or_an_unpicklable_value_costs_only_its_call(child):
    with pytest.raises(RuntimeError, match="TypeError"):
        child.call(Holder.echo)
    with pytest.raises(RuntimeError, match="pickle"):
        child.call(Holder.make_lock)
    assert child.call(Holder.echo, 1) == 1


def test_a_crash_is_noticed_although_a_fork_holds_the_pipes(child):
    with pytest.raises(ChildEndedError, match="exited with the status 3"):
        child.call(Holder.fork_and_exit)
