"""Is a leaf as precise as the reference's? Its error is scored by row and as a whole.

That is sound only once the formula is known to be the same. A correct kernel may then spread its error
evenly over a row, where the reference's follows the size of each element. But it may not lose an element.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.close import shares_of
from ..comparison.host import flat_float64
from ..comparison.pairs import Pair
from ..engine.masks import fills
from ..engine.rules.widths import unit_roundoff
from ..noise import limits
from .decide import (
    ELEMENT_ROOM,
    FLOAT32_PRECISION_ROOM,
    LOST_BEYOND_REFERENCE,
    LOST_DIGITS,
    LOST_IN_HALF_PRECISION,
    REACH_MARGIN,
)
from .evidence import Score
from .scores import room_for
from .standard import LeafStandard

# Rows are read in groups of about this many elements, so that memory does not grow with the leaf.
_GROUP = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PrecisionScore(Score):
    """A score, with how many times the reference's error the candidate's is once flips are left out."""

    times: float
    limit: float
    row_times: np.ndarray
    row_limits: np.ndarray
    lost_element: int | None  # The flat index of an element that is further beyond its limit than any row is.
    flipped_share: float  # Of the elements that have noise, the share that only a flip explains.


class _Rows(NamedTuple):
    """For each row, the sums of the squared errors and of the reference's variances, in one unit."""

    errors: np.ndarray
    unflipped: np.ndarray  # The same without the errors that a flipped decision explains.
    variances: np.ndarray
    freedom: np.ndarray  # How many elements share the variance, in effect.
    peaks: np.ndarray  # The largest error of an element, in its own noise or in the row's if that is more.
    unflipped_peaks: np.ndarray
    excused: np.ndarray  # How many elements are beyond their noise, and within the reach of a flip.
    losses: np.ndarray  # The largest share of an element's limit for being lost.
    unflipped_losses: np.ndarray
    lost_at: np.ndarray  # Where in the row that element is.
    counts: np.ndarray  # How many elements have noise.


def score_precision(
    pair: Pair, leaf: LeafStandard, other_truths: Sequence[np.ndarray], allow_nan: bool
) -> PrecisionScore | None:
    """Score each error against the nearest of the reference's output, its wide result and `other_truths`.

    Returns None for an exact dtype, and if the candidate lacks an infinity or NaN of the reference's, from
    which no wide result excuses it.
    """
    if (noise := leaf.noise).sigma is None:
        return None
    special = ~np.isfinite(pair.expected)
    if shares_of(
        flat_float64(pair.actual[special]), flat_float64(pair.expected[special]), np.ones(1), allow_nan
    ).any():
        return None
    rows = _sum_rows(pair, [*other_truths, *([] if leaf.wide is None else [leaf.wide])], leaf, allow_nan)
    room = room_for(noise) * (1.0 if leaf.is_half_precision else FLOAT32_PRECISION_ROOM)
    row_limits, limit = limits.row_limits(rows.freedom, noise.rms_limit) * room, noise.rms_limit * room

    def ratios(errors: np.ndarray, peaks: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            by_row = np.fmax(np.where(errors > 0, np.sqrt(errors / rows.variances), 0), peaks / ELEMENT_ROOM)
            return float(np.sqrt(errors.sum() / rows.variances.sum())) if errors.any() else 0.0, by_row

    def share(times: float, row_times: np.ndarray) -> float:
        return max(times / limit, float((row_times / row_limits).max()))

    times, row_times = ratios(rows.unflipped, rows.unflipped_peaks)
    worst, by_rows = int(rows.unflipped_losses.argmax()), share(times, row_times)
    loss, length = float(rows.unflipped_losses[worst]), pair.expected.size // len(rows.losses)
    return PrecisionScore(
        max(share(*ratios(rows.errors, rows.peaks)), float(rows.losses.max())),
        max(by_rows, loss),
        lost_element=worst * length + int(rows.lost_at[worst]) if loss > 1 >= by_rows else None,
        times=times,
        limit=limit,
        row_times=row_times,
        row_limits=row_limits,
        flipped_share=float(rows.excused.sum() / max(rows.counts.sum(), 1)),
    )


def _sum_rows(pair: Pair, truths: Sequence[np.ndarray], leaf: LeafStandard, allow_nan: bool) -> _Rows:
    noise = leaf.noise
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
            [shares_of(flat_float64(actual[part]), flat_float64(x[part]), unit, allow_nan) for x in targets],
            0,
        )
        # Sigma is that of a difference between two programs, so half its square is the reference's own.
        variances = np.square(noise.sigma.table[codes[part]] / unit) / 2
        # A mask's fill has a last digit far above the data's noise, and must not lend that to its row.
        sizes = np.abs(flat_float64(targets[0][part]))
        left_out = np.isinf(variances) | fills(sizes)
        with np.errstate(all="ignore"):
            limit = np.where(
                left_out, np.sqrt(variances) * limits.LEAST_RMS_LIMIT, _loss_limits(leaf, part, sizes) / unit
            )
            losses = np.where(np.isinf(errors), np.inf, np.nan_to_num(errors / limit, posinf=np.inf))
        reach = noise.reach.table[noise.reach.codes.reshape(-1)[part]] / unit if noise.reach else 0.0
        unflipped_losses = np.where(errors <= REACH_MARGIN * reach, 0, losses).reshape(-1, length)
        errors[left_out & np.isfinite(errors)] = 0
        # Zeros that are exact on both sides, as under `where=`, must not dilute the rest either.
        variances[left_out | ((errors == 0) & (actual[part] == 0))] = 0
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
        sums.append(
            [
                *(x.sum(1) for x in rows),
                *peaks,
                losses.reshape(-1, length).max(1),
                unflipped_losses.max(1),
                unflipped_losses.argmax(1),
            ]
        )
    errors, unflipped, variances, squared, excused, counts, *peaks = np.concatenate(sums, 1)
    with np.errstate(all="ignore"):
        freedom = np.fmax(np.square(variances) / squared, 1)
    return _Rows(
        errors,
        unflipped,
        variances,
        freedom,
        peaks[0],
        peaks[1],
        excused,
        peaks[2],
        peaks[3],
        peaks[4],
        counts,
    )


def _loss_limits(leaf: LeafStandard, part: slice, sizes: np.ndarray) -> np.ndarray:
    """Give the error at which each element is lost: far beyond its own noise, and a large share of it."""
    noise, wide = leaf.noise, leaf.wide_noise
    assert noise.sigma is not None
    sigma = noise.sigma.table[noise.sigma.codes.reshape(-1)[part]]
    unit = unit_roundoff(leaf.expected.dtype)
    share, times = unit**LOST_DIGITS, unit**-LOST_BEYOND_REFERENCE
    if leaf.is_half_precision:
        share, times = LOST_IN_HALF_PRECISION, noise.element_limit
        if not (wide and wide.sigma and wide.relative):
            return np.full(sizes.shape, np.inf)
        # A reference that only rounds at its end does not show where terms cancel, but its wide run does.
        sigma = np.maximum(
            sigma, wide.sigma.table[wide.sigma.codes.reshape(-1)[part]] * noise.relative / wide.relative
        )
    return np.asarray(np.maximum(times * room_for(noise) * sigma, share * sizes))
