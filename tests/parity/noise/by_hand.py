"""Noise that is written down and not measured, so that a test of a verdict compiles nothing.

Sizes are powers of two, which `Levels` holds exactly.
"""

import numpy as np

from param_decomp.parity.comparison.pairs import Pair
from param_decomp.parity.comparison.trees import Leaf
from param_decomp.parity.noise.baseline import Baseline
from param_decomp.parity.noise.levels import LeafNoise, Levels, Noise

PATH = ("output",)
VALUE, ELEMENT_LIMIT, RMS_LIMIT = 8.0, 10.0, 4.0


def noise_of(shape, sigma=1.0, reach=None, **fields):
    """A leaf's noise. Without a `sigma` it is that of an exact dtype."""
    sigma, reach = (None if x is None else Levels.of(np.broadcast_to(x, shape)) for x in (sigma, reach))
    defaults = {"noisy": int(np.prod(shape)) * bool(sigma), "rms_limit": RMS_LIMIT, "relative": 1e-3}
    return LeafNoise(sigma=sigma, reach=reach, **defaults | fields)


def errors_of(shape, size, at=...):
    errors = np.zeros(shape)
    errors[at] = size
    return errors


def pair_of(errors, expected=VALUE):
    expected = np.broadcast_to(expected, np.shape(errors)).astype(np.asarray(errors).dtype)
    return Pair(PATH, "output", np.asarray(expected + errors), expected)


def leaves_of(value):
    return {PATH: Leaf("output", value)}


def baseline_of(expected, noise, is_coarse=False, **fields):
    return Baseline(leaves_of(expected), Noise({PATH: noise}, ELEMENT_LIMIT, is_coarse=is_coarse), **fields)
