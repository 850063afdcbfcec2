import functools
from collections import Counter

import pytest

import ultra_infer as ui
from ultra_infer.conformance import run_operators


@functools.cache
def results(backend):
    return run_operators(ui.RuntimeOption(backend=backend))


@pytest.mark.parametrize("backend", ["ort", "openvino", None])
def test_no_operator_case_is_silently_wrong_or_crashes(backend):
    assert [f"{r.case}: {r.detail}" for r in results(backend) if r.outcome in ("wrong", "crashed")] == []


@pytest.mark.parametrize(("backend", "least"), [("ort", 1950), ("openvino", 1620), (None, 2000)])
def test_that_is_not_by_refusing_everything(backend, least):
    assert Counter(result.outcome for result in results(backend))["right"] >= least
