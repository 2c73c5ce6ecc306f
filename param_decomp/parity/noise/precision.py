"""Is a leaf as precise as the reference's? Its error is judged by row and as a whole, not by element.

That is sound only once the formula is known to be the same. A correct kernel may then spread its error
evenly over a row, where the reference's follows the size of each element.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.close import shares_of
from ..comparison.findings import map_elements
from ..comparison.host import widened
from ..comparison.pairs import Pair, dtype_name
from ..engine.masks import fills
from ..reports.report import LeafReport
from . import limits
from .boundaries import FLIPPED_SHARE
from .levels import LeafNoise
from .verdicts import GROSS, REACH_MARGIN

SAME_FORMULA = "same formula"
"""How each failure of this question starts."""
# Rows are read in groups of about this many elements, so that memory does not grow with the leaf.
_GROUP = 1 << 16
# In float32 the error is taken between the two programs, so it holds the reference's too. And nothing there
# is rounded coarsely at the end, so a sound method shows its true cost: a convolution by FFT makes about 7
# roundoffs, where a short filter makes 1.4.
_FLOAT32_ROOM = 2.0
# A long row dilutes one wrong element, so none may be off by over this many limits of its row. The largest
# of a million Gaussian errors is five times their root mean square.
_ELEMENT_ROOM = 5.0


class Precision(NamedTuple):
    """A leaf's verdict, and whether it holds only because flipped decisions were excused."""

    report: LeafReport
    has_flips: bool = False
    is_mostly_excused: bool = False  # So much of it that little is known of its precision.


class _Rows(NamedTuple):
    """For each row, the sums of the squared errors and of the reference's variances, in one unit."""

    errors: np.ndarray
    unflipped: np.ndarray  # The same without the errors that a flipped decision explains.
    variances: np.ndarray
    freedom: np.ndarray  # How many elements share the variance, in effect.
    peaks: np.ndarray  # The largest error of an element, in its own noise or in the row's if that is more.
    unflipped_peaks: np.ndarray
    excused: np.ndarray  # How many elements are beyond their noise, and within the reach of a flip.
    counts: np.ndarray  # How many elements have noise.


def judge_precision(pair: Pair, truths: Sequence[np.ndarray], noise: LeafNoise, allow_nan: bool) -> Precision:
    """Each error is taken against the nearest of the `truths`, which are wide results, and the reference."""
    rows = _rows(pair, truths, noise, allow_nan)
    room = 1.0 if noise.standing == "healthy" else GROSS
    room *= 1.0 if truths else _FLOAT32_ROOM
    row_limits, leaf_limit = limits.row_limits(rows.freedom, noise.rms_limit) * room, noise.rms_limit * room

    def times(errors: np.ndarray, peaks: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            by_row = np.fmax(np.where(errors > 0, np.sqrt(errors / rows.variances), 0), peaks / _ELEMENT_ROOM)
            return float(np.sqrt(errors.sum() / rows.variances.sum())) if errors.any() else 0.0, by_row

    def used(errors: np.ndarray, peaks: np.ndarray) -> float:
        whole, by_row = times(errors, peaks)
        return max(whole / leaf_limit, float((by_row / row_limits).max()))

    size = 0 if noise.standing == "vanishing" else pair.expected.size
    start, dtype = (pair.path, pair.name), dtype_name(pair.expected.dtype)
    if (share := used(rows.errors, rows.peaks)) <= 1:
        return Precision(LeafReport(*start, "pass", share, size, dtype))
    if (share := used(rows.unflipped, rows.unflipped_peaks)) <= 1:
        is_most = bool(rows.excused.sum() > FLIPPED_SHARE * rows.counts.sum())
        return Precision(LeafReport(*start, "pass", share, size, dtype), True, is_most)
    whole, by_row = times(rows.unflipped, rows.unflipped_peaks)
    worst, leading = int((by_row / row_limits).argmax()), pair.expected.shape[:-1]
    row = f"row {tuple(map(int, np.unravel_index(worst, leading)))}"
    if not math.isfinite(share):
        findings = [f"{SAME_FORMULA}, but it overflows or gives NaN where the reference does not"]
    elif whole > leaf_limit:
        findings = [
            f"{SAME_FORMULA}, {whole:.3g} times less precise than the reference (limit {leaf_limit:.2g})"
        ]
        findings += [f"{row} is the worst, at {by_row[worst]:.3g} times"] if len(by_row) > 1 else []
    else:
        findings = [
            f"{SAME_FORMULA}, {by_row[worst]:.3g} times less precise in {row} (limit {row_limits[worst]:.2g})"
        ]
    picture = map_elements((by_row / row_limits).reshape(*leading, 1)) if leading else None
    return Precision(LeafReport(*start, "fail", share, size, dtype, tuple(findings), picture))


def _rows(pair: Pair, truths: Sequence[np.ndarray], noise: LeafNoise, allow_nan: bool) -> _Rows:
    assert noise.sigma is not None
    length = pair.expected.shape[-1] if pair.expected.ndim else 1
    codes = noise.sigma.codes.reshape(-1)
    # Errors are counted in units of a middling sigma, so that their squares stay in range.
    unit = noise.sigma.table[
        int(np.clip(np.median(codes[:: codes.size // _GROUP + 1]), 1, len(noise.sigma.table) - 2))
    ]
    actual, targets = (
        pair.actual.reshape(-1),
        [x.reshape(-1) for x in (pair.expected, *truths)],
    )
    step, sums = max(_GROUP // length, 1) * length, []
    for start in range(0, codes.size, step):
        part = slice(start, start + step)
        # An element that equals the reference's is right even far from the truth, as where both overflow.
        errors = np.min(
            [shares_of(widened(actual[part]), widened(x[part]), unit, allow_nan) for x in targets],
            0,
        )
        # Sigma is that of a difference between two programs, so half its square is the reference's own.
        variances = np.square(noise.sigma.table[codes[part]] / unit) / 2
        # A mask's fill has a last digit far above the data's noise, and must not lend that to its row.
        left_out = np.isinf(variances) | fills(np.abs(widened(targets[0][part])))
        errors[left_out & (errors <= np.sqrt(variances) * limits.LEAST_RMS_LIMIT) & np.isfinite(errors)] = 0
        # Zeros that are exact on both sides, as under `where=`, must not dilute the rest either.
        variances[left_out | ((errors == 0) & (actual[part] == 0))] = 0
        reach = noise.reach.table[noise.reach.codes.reshape(-1)[part]] / unit if noise.reach else 0.0
        with np.errstate(all="ignore"):
            unflipped = np.where(errors <= REACH_MARGIN * reach, 0, errors)
            excused = (unflipped == 0) & (np.square(errors / limits.LEAST_RMS_LIMIT) > variances)
            terms = (
                np.square(errors),
                np.square(unflipped),
                variances,
                np.square(variances),
                excused,
                variances > 0,
            )
            rows = [term.reshape(-1, length) for term in terms]
            usual = rows[2].sum(1, keepdims=True) / np.maximum(rows[5].sum(1, keepdims=True), 1)
            peaks = [np.sqrt(np.fmax.reduce(x / np.maximum(rows[2], usual), 1)) for x in rows[:2]]
        sums.append([*(x.sum(1) for x in rows), *peaks])
    errors, unflipped, variances, squared, excused, counts, *peaks = np.concatenate(sums, 1)
    with np.errstate(all="ignore"):
        freedom = np.fmax(np.square(variances) / squared, 1)
    return _Rows(errors, unflipped, variances, freedom, peaks[0], peaks[1], excused, counts)
