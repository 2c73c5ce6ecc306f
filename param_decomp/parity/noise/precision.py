"""Is a leaf as precise as the reference's? Its error is judged by row and as a whole, not by element.

That is sound only once the formula is known to be the same. A correct kernel may then spread its error
evenly over a row, where the reference's follows the size of each element.
"""

import math
from typing import NamedTuple

import numpy as np

from ..comparison.close import shares_of
from ..comparison.findings import map_elements
from ..comparison.host import widened
from ..comparison.pairs import Pair, dtype_name
from ..engine.masks import fills
from ..reports.report import LeafReport
from . import limits
from .levels import LeafNoise
from .verdicts import GROSS, REACH_MARGIN

# Rows are read in groups of about this many elements, so that memory does not grow with the leaf.
_GROUP = 1 << 16
# In float32 the error is taken between the two programs, so it holds the reference's too. And nothing there
# is rounded coarsely at the end, so a sound method shows its true cost: a convolution by FFT makes about 7
# roundoffs, where a short filter makes 1.4.
_FLOAT32_ROOM = 2.0


class Precision(NamedTuple):
    """A leaf's verdict, and whether it holds only because flipped decisions were excused."""

    report: LeafReport
    has_flips: bool


class _Rows(NamedTuple):
    """For each row, the sums of the squared errors and of the reference's variances, in one unit."""

    errors: np.ndarray
    unflipped: np.ndarray  # The same without the errors that a flipped decision explains.
    variances: np.ndarray
    freedom: np.ndarray  # How many elements share the variance, in effect.


def judge_precision(pair: Pair, truth: np.ndarray | None, noise: LeafNoise, allow_nan: bool) -> Precision:
    """`truth` is the wide result. Without one, the error is taken against the reference's own output."""
    rows = _rows(pair, truth, noise, allow_nan)
    room = 1.0 if noise.standing == "healthy" else GROSS
    room *= _FLOAT32_ROOM if truth is None else 1.0
    row_limits, leaf_limit = limits.row_limits(rows.freedom, noise.rms_limit) * room, noise.rms_limit * room

    def times(errors: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            by_row = np.where(errors > 0, np.sqrt(errors / rows.variances), 0)
            return float(np.sqrt(errors.sum() / rows.variances.sum())) if errors.any() else 0.0, by_row

    def used(errors: np.ndarray) -> float:
        whole, by_row = times(errors)
        return max(whole / leaf_limit, float((by_row / row_limits).max()))

    size = 0 if noise.standing == "vanishing" else pair.expected.size
    start = pair.path, pair.name
    has_flips = used(rows.errors) > 1
    if (share := used(rows.unflipped if has_flips else rows.errors)) <= 1:
        return Precision(LeafReport(*start, "pass", share, size, dtype_name(pair.expected.dtype)), has_flips)
    whole, by_row = times(rows.unflipped)
    worst, leading = int((by_row / row_limits).argmax()), pair.expected.shape[:-1]
    row = f"row {tuple(map(int, np.unravel_index(worst, leading)))}"
    if not math.isfinite(share):
        findings = ["same formula, but it overflows or gives NaN where the reference does not"]
    elif whole > leaf_limit:
        findings = [
            f"same formula, {whole:.3g} times less precise than the reference (limit {leaf_limit:.2g})"
        ]
        findings += [f"{row} is the worst, at {by_row[worst]:.3g} times"] if len(by_row) > 1 else []
    else:
        findings = [
            f"same formula, {by_row[worst]:.3g} times less precise in {row} (limit {row_limits[worst]:.2g})"
        ]
    picture = map_elements((by_row / row_limits).reshape(*leading, 1)) if leading else None
    dtype = dtype_name(pair.expected.dtype)
    return Precision(LeafReport(*start, "fail", share, size, dtype, tuple(findings), picture), False)


def _rows(pair: Pair, truth: np.ndarray | None, noise: LeafNoise, allow_nan: bool) -> _Rows:
    assert noise.sigma is not None
    length = pair.expected.shape[-1] if pair.expected.ndim else 1
    codes = noise.sigma.codes.reshape(-1)
    # Errors are counted in units of a middling sigma, so that their squares stay in range.
    unit = noise.sigma.table[
        int(np.clip(np.median(codes[:: codes.size // _GROUP + 1]), 1, len(noise.sigma.table) - 2))
    ]
    actual, targets = (
        pair.actual.reshape(-1),
        [x.reshape(-1) for x in (pair.expected, truth) if x is not None],
    )
    step, sums = max(_GROUP // length, 1) * length, []
    for start in range(0, codes.size, step):
        part = slice(start, start + step)
        # An element that equals the reference's is right even far from the truth, as where both overflow.
        errors = np.min(
            [shares_of(widened(actual[part]), widened(x[part]), unit, allow_nan) for x in targets], 0
        )
        # Sigma is that of a difference between two programs, so half its square is the reference's own.
        variances = np.square(noise.sigma.table[codes[part]] / unit) / 2
        # A mask's fill has a last digit far above the data's noise, and must not lend that to its row.
        left_out = np.isinf(variances) | fills(np.abs(widened(targets[0][part])))
        errors[left_out & (errors <= np.sqrt(variances) * limits.LEAST_RMS_LIMIT) & np.isfinite(errors)] = 0
        # Zeros that are exact on both sides, as under `where=`, must not dilute the rest either.
        variances[left_out | ((errors == 0) & (actual[part] == 0))] = 0
        reach = noise.reach.table[noise.reach.codes.reshape(-1)[part]] / unit if noise.reach else 0.0
        with np.errstate(over="ignore"):
            unflipped = np.where(errors <= REACH_MARGIN * reach, 0, errors)
            terms = np.square(errors), np.square(unflipped), variances, np.square(variances)
        sums.append([term.reshape(-1, length).sum(1) for term in terms])
    errors, unflipped, variances, squared = np.concatenate(sums, 1)
    with np.errstate(all="ignore"):
        return _Rows(errors, unflipped, variances, np.fmax(np.square(variances) / squared, 1))
