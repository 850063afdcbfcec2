import numpy as np
import pytest

from ultra_infer.runtime.agreement import error_at


def test_one_stray_value_counts_in_full_unless_the_model_is_quantised():
    expected = np.ones(100, np.float32)
    got = expected.copy()
    got[0] = 1.5
    assert error_at("fp32", [got], [expected]) == 0.5
    assert error_at("int8", [got], [expected]) == pytest.approx(0.05)
    assert error_at("int8", [1.5 * expected], [expected]) == 0.5
    got[0] = np.nan
    assert error_at("int8", [got], [expected]) == np.inf
