"""What a batch's trial takes for rounding."""

import numpy as np
import pytest

from nnburst_server.worker.handling.rounding import agree


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-4), (np.float16, 2**-5)])
def test_a_zero_may_be_off_by_the_rounding_of_the_median(dtype, tolerance):
    def agrees_when_off_by(error):
        return agree([np.array([0, 1, 99], dtype)], [np.array([error, 1, 99], dtype)], 0)

    assert agrees_when_off_by(45 * tolerance)
    assert not agrees_when_off_by(55 * tolerance)


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_masked_scores_do_not_excuse_a_difference_in_the_others(mask):
    alone = np.array([0.5, 1.5, *[mask] * 20], np.float32)
    assert agree([alone], [alone + np.float32(1e-6)], 0)
    assert not agree([alone], [alone + np.float32(0.01)], 0)


@pytest.mark.parametrize("size", [0, 3])
def test_results_with_no_size_to_go_by_must_be_equal(size):
    zeros = np.zeros(size, np.float32)
    assert agree([zeros], [zeros], 0)
    assert agree([zeros], [zeros + 1e-9], 0) == (not size)


def test_the_largest_numbers_do_not_excuse_any_difference():
    alone = np.array([2e38, 3e38], np.float32)
    assert agree([alone], [alone], 0)
    assert not agree([alone], [alone / 2], 0)
