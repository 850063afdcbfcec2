"""Putting the fakes in tests/fakes in place of NVIDIA's modules."""

import contextlib
import gc
import importlib
import sys

import pytest

from support import ROOT
from ultra_infer_tensorrt import engine

FAKES = ROOT / "tests" / "fakes"
_FAKED = ("tensorrt", "cuda", "pycuda", "fake_gpu")


def _forget():
    for cached in (engine.driver, engine.gpu, engine.listener):
        cached.cache_clear()
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in _FAKED}


@contextlib.contextmanager
def faked(version="11", library="cuda"):
    """Yields the fake GPU. At the end, nothing may have been misused or be left on it."""
    real = _forget()
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FAKES)
        patch.setenv("PYTHONPATH", str(FAKES))
        patch.setenv("FAKE_TENSORRT", version)
        patch.setenv("FAKE_CUDA", library)
        patch.setattr(engine._process, "started_cuda", None)
        try:
            yield (gpu := importlib.import_module("fake_gpu"))
            gc.collect()
            assert (gpu.misuses, set(gpu.held().values())) == ([], {0}), gpu.held()
        finally:
            _forget()
            sys.modules.update(real)
