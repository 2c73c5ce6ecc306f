import jax
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.decomposition.training.importance import lower, upper

Z = np.array([-2, -1e-3, 0, 1e-3, 0.5, 1, 1.001, 3], np.float32)


def value_and_gradient(squash, incoming):
    @jax.jit
    def both(z, incoming):
        value, pull_back = jax.vjp(squash, z)
        return value, pull_back(incoming)[0]

    return both(Z, np.full_like(Z, incoming))


@pytest.mark.parametrize(
    "incoming, expected",
    [(2, [0, 0, 0, 2, 2, 2, 0, 0]), (-2, [-0.02, -0.02, -0.02, -2, -2, -2, 0, 0])],
    ids=["descent would lower z", "descent would raise z"],
)
def test_lower_clips_and_leaks_only_toward_the_interval_from_below(incoming, expected):
    parity.assert_close(value_and_gradient(lower, incoming), (Z.clip(0, 1), np.float32(expected)))


@pytest.mark.parametrize("incoming", [2, -2])
def test_upper_clips_and_leaks_both_ways_above_one(incoming):
    values, slopes = [0, 0, 0, 1e-3, 0.5, 1, 1.00001, 1.02], [0, 0, 0, 1, 1, 1, 0.01, 0.01]
    expected = np.float32(values), incoming * np.float32(slopes)
    parity.assert_close(value_and_gradient(upper, incoming), expected)
