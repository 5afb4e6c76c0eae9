import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maha_jax import InputError, calibrate


def compute_leave_one_out_rejections(scores, reject_rate):
    """Returns whether each score is rejected by an abstainer that is calibrated on the other scores."""
    return [not calibrate(np.delete(scores, index), reject_rate).accepts(score) for index, score in enumerate(scores)]


def test_abstainer_matches_worked_example():
    abstainer = calibrate([3, 1, 2, 2], reject_rate=0.4)
    scores = np.array([0, 1, 2, 9, np.nan, np.inf])
    assert abstainer.p_values(scores) == pytest.approx([0.2, 0.4, 0.8, 1, 0, 0])
    assert abstainer.accepts(scores).tolist() == [False, False, True, True, False, False]
    assert jax.jit(abstainer.accepts)(scores).tolist() == abstainer.accepts(scores).tolist()


@given(st.lists(st.integers(0, 50), min_size=20, max_size=60), st.sampled_from([0.05, 0.1, 0.29]))
def test_calibrate_bounds_leave_one_out_reject_rate(scores, reject_rate):
    """This is the coverage guarantee: under exchangeability, each score is equally likely to be the test score."""
    assert np.mean(compute_leave_one_out_rejections(scores, reject_rate)) <= reject_rate


def test_calibrate_reaches_reject_rate_without_ties():
    assert sum(compute_leave_one_out_rejections(np.arange(40.0), 0.05)) == 2


@pytest.mark.parametrize(
    ("scores", "reject_rate", "message"),
    [
        (np.arange(18), 0.05, "at least 19"),
        (np.arange(98), 0.01, "at least 99"),
        ([1], 5, "below 1"),
        ([np.nan], 0.5, "NaN"),
    ],
)
def test_calibrate_raises_on_invalid_input(scores, reject_rate, message):
    with pytest.raises(InputError, match=message):
        calibrate(scores, reject_rate)
