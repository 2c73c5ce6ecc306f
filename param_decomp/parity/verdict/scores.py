"""Scoring a leaf element by element, against its noise."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..comparison.close import shares_of
from ..comparison.host import blocks, flat_float64
from ..comparison.pairs import Pair
from ..noise import limits
from ..noise.levels import LeafNoise
from ..noise.samples import SAMPLES
from .decide import REACH_MARGIN, SWAMPED_ROOM
from .evidence import Score


@dataclasses.dataclass
class Errors:
    """A leaf's errors, in sigmas."""

    peaks: list[float] = dataclasses.field(default_factory=list)  # The largest in each block.
    worst: int = 0  # The flat index of the largest of all.
    rms: float = 0.0
    differing: int = 0
    beyond_limit: int = 0


def score_elements(pair: Pair, noise: LeafNoise, allow_nan: bool) -> Score:
    """Score the largest error and the root mean square, each against its limit."""
    if noise.sigma is None:
        used = 0.0 if np.array_equal(pair.actual, pair.expected) else math.inf
        without_flips = 0.0 if used and _is_within_reach(pair, noise) else used
    else:
        used = without_flips = _share(count_errors(pair, noise, allow_nan), noise)
        if used > 1 and noise.reach:
            without_flips = _share(count_errors(pair, noise, allow_nan, without_flips=True), noise)
    return Score(used, without_flips)


def score_roughly(pair: Pair, noise: LeafNoise, samples: int) -> Score:
    """Score a leaf against noise from so few samples that some of its sigmas are far too small."""
    if (sigma := noise.sigma) is None:
        used = score_elements(pair, noise, allow_nan=True).used
        return Score(used, used)
    largest, peak, squares, variances = sigma.table[sigma.codes.max()], 0.0, 0.0, 0.0
    if not np.isfinite(largest):  # Such an element would go unchecked, and need not in the full measurement.
        return Score(math.inf, math.inf)
    for _, index in blocks(pair.expected.shape):
        off = sigmas_off(pair, index, noise, allow_nan=True)
        with np.errstate(all="ignore"):
            # One underrated sigma would sway a mean of ratios, so this is a ratio of sums.
            weights = np.where(off > 0, np.square(sigma.flat(index) / largest), 0)
            peak, squares = max(peak, off.max()), squares + np.dot(np.square(off), weights)
        variances += weights.sum()
    # Among N elements, S samples underrate some sigma by up to N^(1/S), of which the limit has room for 2.
    peak_limit = noise.element_limit * max(pair.expected.size ** (1 / samples) / 2, 1.0)
    rms = math.sqrt(squares / variances) if variances else 0.0
    used = max(peak / peak_limit, rms / (limits.share_with(SAMPLES) * limits.LEAST_RMS_LIMIT))
    return Score(used, used)


def room_for(noise: LeafNoise) -> float:
    """The factor on a leaf's limits, which is over 1 where noise is most of its value."""
    return 1.0 if noise.standing == "healthy" else SWAMPED_ROOM


def sigmas_off(pair: Pair, index: Any, noise: LeafNoise, allow_nan: bool) -> np.ndarray:
    """Compute the errors of the elements at `index`, in sigmas and flat."""
    assert noise.sigma is not None
    return shares_of(
        flat_float64(pair.actual[index]),
        flat_float64(pair.expected[index]),
        noise.sigma.flat(index),
        allow_nan,
    )


def count_errors(pair: Pair, noise: LeafNoise, allow_nan: bool, without_flips: bool = False) -> Errors:
    """Go through a leaf of floats in blocks, so that memory does not grow with it."""
    assert noise.sigma is not None
    errors, largest, squares = Errors(), -1.0, 0.0
    for offset, index in blocks(pair.expected.shape):
        off = sigmas_off(pair, index, noise, allow_nan)
        if without_flips and noise.reach:
            with np.errstate(all="ignore"):
                off = np.where(
                    off <= REACH_MARGIN * noise.reach.flat(index) / noise.sigma.flat(index), 0.0, off
                )
        at = int(off.argmax())
        errors.peaks.append(peak := float(off[at]))
        if peak > largest:
            largest, errors.worst = peak, offset + at
        if peak:
            squares += float(np.einsum("i,i", off, off)) if peak < 1e100 else math.inf
            errors.differing += int(np.count_nonzero(off))
        if peak > noise.element_limit:
            errors.beyond_limit += int(np.count_nonzero(off > noise.element_limit))
    # Elements that are exact on both sides must not dilute the mean.
    errors.rms = math.sqrt(squares / max(noise.noisy, errors.differing, 1))
    return errors


def _share(errors: Errors, noise: LeafNoise) -> float:
    return max(max(errors.peaks) / noise.element_limit, errors.rms / noise.rms_limit) / room_for(noise)


def _is_within_reach(pair: Pair, noise: LeafNoise) -> bool:
    """Whether flips could explain every difference between two arrays of an exact dtype."""
    if noise.reach is None:
        return False
    for _, index in blocks(pair.expected.shape):
        actual, expected = pair.actual[index], pair.expected[index]
        # Large integers that differ can be equal in float64.
        off = np.maximum(
            np.abs(flat_float64(actual) - flat_float64(expected)), np.reshape(actual != expected, -1)
        )
        if (off > REACH_MARGIN * noise.reach.flat(index)).any():
            return False
    return True
