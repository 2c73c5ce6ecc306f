"""Noise that is written down and not measured, so that a test of a verdict compiles nothing.

Sizes are powers of two, which `Levels` holds exactly.
"""

import numpy as np

from param_decomp.parity.comparison.pairs import Pair
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.comparison.trees import Leaf
from param_decomp.parity.noise.levels import LeafNoise, Levels, Noise
from param_decomp.parity.verdict.evidence import Score
from param_decomp.parity.verdict.formula import Answer, Answers
from param_decomp.parity.verdict.judge import judge, no_program
from param_decomp.parity.verdict.standard import Standard, WideResult

PATH = ("output",)
VALUE, ELEMENT_LIMIT, RMS_LIMIT = 4096.0, 10.0, 4.0


def noise_of(shape, sigma=1.0, reach=None, **fields):
    """Make a leaf's noise. Without a `sigma` it is that of an exact dtype."""
    sigma, reach = (None if x is None else Levels.of(np.broadcast_to(x, shape)) for x in (sigma, reach))
    defaults = {"noisy": int(np.prod(shape)) * bool(sigma), "relative": 1e-3}
    return LeafNoise(
        sigma, element_limit=ELEMENT_LIMIT, rms_limit=RMS_LIMIT, reach=reach, **defaults | fields
    )


def errors_of(shape, size, at=...):
    errors = np.zeros(shape)
    errors[at] = size
    return errors


def pair_of(errors, expected=VALUE):
    expected = np.broadcast_to(expected, np.shape(errors)).astype(np.asarray(errors).dtype)
    return Pair(PATH, "output", np.asarray(expected + errors), expected)


def leaves_of(value):
    return {PATH: Leaf("output", value)}


def standard_of(expected, noise, wide=None):
    """Make the standard of one leaf. With a `wide` result, whose noise is faint, it is in half precision."""
    if wide is not None:
        wide = WideResult({PATH: wide}, Noise({PATH: noise_of(wide.shape, 2.0**-16)}))
    return Standard(leaves_of(expected), Noise({PATH: noise}), wide)


def answering(used=0.0, without_flips=None, **fields):
    """Give every leaf that is asked about this score for its formula."""

    def ask(leaves):
        score = Score(used, used if without_flips is None else without_flips)
        pairs = (Pair(path, leaf.name, leaf.truth + 1, leaf.truth) for path, leaf in leaves.items())
        return Answers(
            {pair.path: Answer(score, pair, leaves[pair.path].truth_noise, **fields) for pair in pairs}
        )

    return ask


def report_on(errors, expected=VALUE, ask=no_program, is_half=False, truth=None, **noise):
    """Judge one leaf with these errors. One that `is_half` has a wide result, which is `truth` if given."""
    pair = pair_of(errors, expected)
    wide = (pair.expected if truth is None else truth) if is_half else None
    standard = standard_of(pair.expected, noise_of(errors.shape, **{"is_coarse": is_half} | noise), wide)
    return judge(leaves_of(pair.actual), standard, Options(), ask).report
