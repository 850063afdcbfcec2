"""Loading a model leaves the host program's environment, warning filters and logging as they were."""

import os
import sys
import threading

import pytest

import support
import ultra_infer as ui
from ultra_infer.base.accuracy_warnings import collecting_accuracy_warnings

LOAD = """
import logging, os, subprocess, sys, warnings
for name in [name for name in os.environ if "TELEMETRY" in name or name.startswith("KMP_")]:
    del os.environ[name]
import numpy  # NumPy adds filters as it is imported.

def state():
    inherited = subprocess.check_output([sys.executable, "-c", "import os; print(sorted(os.environ.items()))"])
    return dict(os.environ), inherited, list(warnings.filters), list(logging.getLogger().handlers)

swaps = []
enter = warnings.catch_warnings.__enter__
def record(self):
    swaps.append(sys._getframe(1).f_globals["__name__"])
    return enter(self)
warnings.catch_warnings.__enter__ = record

before = state()
import support, ultra_infer as ui, ultra_infer.sources.hub
for backend in ("ort", "openvino", "reference"):
    support.infer(support.DOUBLE, backend, {"x": numpy.ones((1, 2), "float32")})
with ui.load(sys.argv[1], backend="ort") as task:
    task.predict("a", ui.GenerationConfig(max_new_tokens=2, sample_on="backend"))
assert state() == before
assert not [module for module in swaps if module.startswith("ultra_infer")], swaps
"""


def test_loading_and_running_change_nothing_in_the_process(tiny, loopback_only):
    path = os.pathsep.join([loopback_only["PYTHONPATH"], str(support.ROOT / "tests"), *sys.path])
    done = support.python("-c", LOAD, tiny, env=loopback_only | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr


def test_collecting_accuracy_warnings_leaves_those_of_other_threads_alone():
    def load():
        support.runtime("g (float[2] x) => (int4[2] y) { y = Cast<to = 22>(x) }", "ort", 25, verify="off").close()

    with pytest.warns(ui.AccuracyWarning) as shown, collecting_accuracy_warnings() as collected:
        load()
        other = threading.Thread(target=load)
        other.start()
        other.join()
    assert collected == [str(warning.message) for warning in shown]
    assert len(collected) == 1
