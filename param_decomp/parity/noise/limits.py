"""How many sigmas a correct program may be off."""

import math

import numpy as np
from scipy import special

from .samples import SAMPLES

# The chance that one leaf of a correct program fails, if the errors are Gaussian and sigma is unbiased. It
# is not shared out among the leaves, so that no leaf's limit depends on what else is returned.
_FALSE_ALARM = 1e-6
# A rewrite may round more often than the reference does, so its tails are given this much more room.
_REWRITE = 1.5
# Elements share errors, so their mean is far less steady than independence would make it.
LEAST_RMS_LIMIT = 4.0


def element_limit(elements: int) -> float:
    """Return the limit on a leaf's largest error. It is Student's t, since sigma is an estimate."""
    return round(-_REWRITE * float(special.stdtrit(SAMPLES, _FALSE_ALARM / max(elements, 1) / 2)), 1)


def share_with(samples: int) -> float:
    """Return the share of a tolerance from so few samples that is surely within the full one.

    A sigma from them is too large by more than the inverse of this once in a hundred times. Only a candidate
    that lies right at the limit, in a single element, can pass by that.
    """
    return math.sqrt(samples / float(special.chdtri(samples, 0.01)))


def rms_limit(freedom: float) -> float:
    """Return the limit on a leaf's root mean square. With one degree of freedom it is a lone element's."""
    ratio = float(special.fdtri(min(freedom, 1e3), SAMPLES, 1 - _FALSE_ALARM))
    return round(max(LEAST_RMS_LIMIT, math.sqrt(ratio)), 1)


def row_limits(freedom: np.ndarray, leaf_limit: float) -> np.ndarray:
    """Limit each row's error, in units of the reference's own, for rows of so many free elements.

    One error may be shared by a whole row, as that of a softmax's sum is, so no row gets less than twice
    the leaf's limit. A row of one element gets the limit of an element.
    """
    levels = 2.0 ** np.arange(11)
    ratios = special.fdtri(levels, SAMPLES, 1 - _FALSE_ALARM / freedom.size)
    limits = np.interp(np.log2(freedom), np.log2(levels), _REWRITE * np.sqrt(2 * ratios))
    return np.asarray(np.maximum(limits, 2 * leaf_limit))
