"""The findings of a leaf that did not pass. They are only worked out once that is known."""

import math
from typing import NamedTuple

import numpy as np

from ..comparison.close import judge_pair, shares_of
from ..comparison.findings import MOST_ELEMENTS, how_many, map_blocks, map_elements, worst_element
from ..comparison.host import blocks, flat_float64
from ..comparison.pairs import Pair
from ..comparison.tolerances import EXACT
from ..engine.masks import SAMPLE
from ..noise.levels import LeafNoise
from ..reports.findings import Finding, Kind
from ..reports.report import ErrorMap
from .precision import PrecisionScore
from .scores import count_errors, room_for, sigmas_off


class Description(NamedTuple):
    findings: tuple[Finding, ...]
    error_map: ErrorMap | None = None


def describe_elements(pair: Pair, noise: LeafNoise, allow_nan: bool, kind: Kind) -> Description:
    """Say how many elements differ, by how much, and where. `kind` is that of the first finding."""
    if noise.sigma is None:
        exact = judge_pair(pair, EXACT, allow_nan=False)
        count = int(np.count_nonzero(pair.actual != pair.expected))
        return Description((how_many(pair, count, kind), *exact.findings[1:]), exact.error_map)
    errors, limit = count_errors(pair, noise, allow_nan), noise.element_limit * room_for(noise)
    shape, peak = pair.expected.shape, max(errors.peaks)
    sigma = float(noise.sigma.flat(np.unravel_index(errors.worst, shape))[0])
    findings = [
        how_many(pair, errors.beyond_limit or errors.differing, kind, together=not errors.beyond_limit),
        worst_element(pair, errors.worst, f"{limit * sigma:.3g}"),
    ]
    if math.isfinite(peak):
        findings.append(
            Finding(Kind.TIMES_THE_NOISE, peak=peak, limit=limit, rms=errors.rms, rms_limit=noise.rms_limit)
        )
    if pair.expected.size > 1:
        findings.append(_extent(pair, noise, min(limit, peak / 2), allow_nan))
        findings += _only_small_elements(pair, noise, limit)
    if pair.expected.size <= MOST_ELEMENTS:
        picture = map_elements(sigmas_off(pair, ..., noise, allow_nan).reshape(shape) / limit)
    else:
        picture = map_blocks([block / limit for block in errors.peaks], shape)
    return Description(tuple(findings), picture)


def describe_flips(pair: Pair, noise: LeafNoise, allow_nan: bool) -> Description:
    """Name the decisions that could explain a difference, and then give its size."""
    findings, picture = describe_elements(pair, noise, allow_nan, Kind.VALUES_DIFFER)
    return Description((Finding(Kind.FLIPPED_DECISION, decisions=noise.decisions), *findings[:2]), picture)


def describe_precision(score: PrecisionScore, pair: Pair) -> Description:
    """Say how many times less precise a leaf is, and in which row most."""
    if score.lost_element is not None:
        return Description(
            (Finding(Kind.LOST_ELEMENT), worst_element(pair, score.lost_element, "a quarter of its digits"))
        )
    shares, leading = score.row_times / score.row_limits, pair.expected.shape[:-1]
    worst = int(shares.argmax())
    finding = Finding(
        Kind.LESS_PRECISE,
        times=score.times,
        limit=score.limit,
        row=tuple(map(int, np.unravel_index(worst, leading))),
        row_times=float(score.row_times[worst]),
        row_limit=float(score.row_limits[worst]),
    )
    return Description(
        (
            finding
            if np.array_equal(np.isfinite(pair.actual), np.isfinite(pair.expected))
            else Finding(Kind.OVERFLOWS),
        ),
        map_elements(shares.reshape(*leading, 1)) if leading else None,
    )


def _extent(pair: Pair, noise: LeafNoise, threshold: float, allow_nan: bool) -> Finding:
    """Say whether the large errors fill the leaf, or keep to a part of it."""
    shape, size = pair.expected.shape, pair.expected.size
    low, high, large, raised = np.array(shape), np.zeros(len(shape), int), 0, 0
    for offset, index in blocks(shape):
        off = sigmas_off(pair, index, noise, allow_nan)
        raised += int(np.count_nonzero(off > 3))  # Noise alone lifts 0.3% of the elements this high.
        if (places := np.flatnonzero(off > threshold)).size:
            where = np.array(np.unravel_index(offset + places, shape))
            low, high = np.minimum(low, where.min(1)), np.maximum(high, where.max(1) + 1)
            large += places.size
    if raised < size / 2 and math.prod(high - low) <= size / 2 and raised <= 4 * large + 0.02 * size:
        ranges = zip(low, high, shape, strict=True)
        box = ", ".join(":" if b - a == n else str(a) if b - a == 1 else f"{a}:{b}" for a, b, n in ranges)
        return Finding(Kind.ERRORS_IN_A_BOX, box=box)
    if raised < 0.05 * size:
        return Finding(Kind.ERRORS_SCATTERED, count=large)
    return Finding(Kind.ERRORS_SPREAD, share=raised / size)


def _only_small_elements(pair: Pair, noise: LeafNoise, limit: float) -> list[Finding]:
    """A rewrite such as exp(x) - 1 for expm1(x) is as good as the reference, but for its smallest results."""
    assert noise.sigma is not None
    codes = noise.sigma.codes.reshape(-1)
    usual = noise.sigma.table[int(np.median(codes[:: codes.size // SAMPLE + 1]))]
    sides = (
        (flat_float64(pair.actual[i]), flat_float64(pair.expected[i])) for _, i in blocks(pair.expected.shape)
    )
    if not np.isfinite(usual) or any(shares_of(*two, usual, True).max() > limit / 2 for two in sides):
        return []
    return [Finding(Kind.ONLY_SMALL_ELEMENTS, error=float(limit / 2 * usual))]
