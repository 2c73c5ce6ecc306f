"""Judging one leaf by its measured noise."""

import dataclasses
import math
from typing import Any

import msgspec
import numpy as np

from ..comparison.close import judge_pair, shares_of
from ..comparison.findings import MOST_ELEMENTS, how_many, map_blocks, map_elements, worst_element
from ..comparison.host import blocks, widened
from ..comparison.pairs import Pair, dtype_name
from ..comparison.tolerances import EXACT
from ..engine.masks import SAMPLE
from ..reports.report import LeafReport
from .levels import LeafNoise, Levels

# A real program's flips are not quite those that were tried, so they may move an element this much further.
REACH_MARGIN = 3.0
# Where noise is the whole value, sigma says little about its tails. An error beyond this is real anyway.
GROSS = 4.0


@dataclasses.dataclass
class _Errors:
    """A leaf's errors, in sigmas."""

    peaks: list[float] = dataclasses.field(default_factory=list)  # The largest in each block.
    index: int = 0
    squares: float = 0.0
    differing: int = 0
    beyond: int = 0
    unchecked: int = 0

    def rms(self, noise: LeafNoise) -> float:
        # Elements that are exact on both sides must not dilute the mean.
        return math.sqrt(self.squares / max(noise.noisy, self.differing, 1))

    def used(self, noise: LeafNoise, limit: float) -> float:
        return max(max(self.peaks) / limit, self.rms(noise) / noise.rms_limit)


def judge_measured(pair: Pair, noise: LeafNoise, limit: float, allow_nan: bool) -> LeafReport:
    """The verdict on a leaf whose elements may each be off by `limit` sigmas."""
    if noise.sigma is None:
        return _judge_exact(pair, noise)
    errors = _errors(pair, noise.sigma, None, limit, allow_nan)
    room = 1.0 if noise.standing == "healthy" else GROSS
    used = errors.used(noise, limit) / room
    checked = 0 if noise.standing == "vanishing" else pair.expected.size - errors.unchecked
    report = LeafReport(pair.path, pair.name, "pass", used, checked, dtype_name(pair.expected.dtype))
    if used <= 1:
        return report if noise.standing != "swamped" else _swamped(report, noise)
    report = _described(report, pair, noise, errors, limit * room, allow_nan)
    if noise.reach and _errors(pair, noise.sigma, noise.reach, limit, allow_nan).used(noise, limit) <= room:
        return _flipped(report, noise)
    return report


def _sigmas(pair: Pair, index: Any, sigma: Levels, reach: Levels | None, allow_nan: bool) -> np.ndarray:
    scale = sigma.flat(index)
    off = shares_of(widened(pair.actual[index]), widened(pair.expected[index]), scale, allow_nan)
    if reach is None:
        return off
    with np.errstate(all="ignore"):
        allowed = REACH_MARGIN * reach.flat(index) / scale
        return np.where(off <= allowed, 0.0, off)


def _errors(pair: Pair, sigma: Levels, reach: Levels | None, limit: float, allow_nan: bool) -> _Errors:
    errors, worst = _Errors(), -1.0
    unbounded = np.iinfo(sigma.codes.dtype).max
    for offset, index in blocks(pair.expected.shape):
        off = _sigmas(pair, index, sigma, reach, allow_nan)
        at = int(off.argmax())
        errors.peaks.append(peak := float(off[at]))
        if peak > worst:
            worst, errors.index = peak, offset + at
        errors.unchecked += int(np.count_nonzero(sigma.codes[index] == unbounded))
        if peak:
            errors.squares += float(np.einsum("i,i", off, off)) if peak < 1e100 else math.inf
            errors.differing += int(np.count_nonzero(off))
            errors.beyond += int(np.count_nonzero(off > limit)) if peak > limit else 0
    return errors


def _described(
    report: LeafReport, pair: Pair, noise: LeafNoise, errors: _Errors, limit: float, allow_nan: bool
) -> LeafReport:
    assert noise.sigma is not None
    shape, peak = pair.expected.shape, max(errors.peaks)
    sigma = float(noise.sigma.flat(np.unravel_index(errors.index, shape))[0])
    findings = [
        how_many(pair, errors.beyond)
        if errors.beyond
        else how_many(pair, errors.differing, "drift together"),
        worst_element(pair, errors.index, f"{limit * sigma:.3g}"),
    ]
    if math.isfinite(peak):
        findings.append(
            f"the error is {peak:.3g} times the noise at worst (limit {limit:.3g}), and "
            f"{errors.rms(noise):.3g} times in root mean square (limit {noise.rms_limit:.3g})"
        )
    if pair.expected.size > 1:
        findings.append(_extent(pair, noise.sigma, min(limit, peak / 2), allow_nan))
        findings += _only_near_zero(pair, noise.sigma, limit)
    if pair.expected.size <= MOST_ELEMENTS:
        picture = map_elements(_sigmas(pair, ..., noise.sigma, None, allow_nan).reshape(shape) / limit)
    else:
        picture = map_blocks([block / limit for block in errors.peaks], shape)
    return msgspec.structs.replace(report, verdict="fail", findings=tuple(findings), error_map=picture)


def _extent(pair: Pair, sigma: Levels, threshold: float, allow_nan: bool) -> str:
    """Whether the large errors fill the leaf, or keep to a part of it."""
    shape = pair.expected.shape
    low, high, large, raised = np.array(shape), np.zeros(len(shape), int), 0, 0
    for offset, index in blocks(shape):
        off = _sigmas(pair, index, sigma, None, allow_nan)
        raised += int(np.count_nonzero(off > 3))  # Noise alone lifts 0.3% of the elements this high.
        if (places := np.flatnonzero(off > threshold)).size:
            where = np.array(np.unravel_index(offset + places, shape))
            low, high = np.minimum(low, where.min(1)), np.maximum(high, where.max(1) + 1)
            large += places.size
    share = raised / pair.expected.size
    box = ", ".join(
        ":" if b - a == n else str(a) if b - a == 1 else f"{a}:{b}"
        for a, b, n in zip(low, high, shape, strict=True)
    )
    if (
        share < 0.5
        and math.prod(high - low) <= pair.expected.size / 2
        and raised <= 4 * large + 0.02 * pair.expected.size
    ):
        return f"it is local: the large errors all lie in [{box}]"
    if share < 0.05:
        return f"it is local: {large:,} scattered elements stand out, and the rest are within the noise"
    return f"it is spread: {share:.0%} of the elements are over 3 times the noise"


def _only_near_zero(pair: Pair, sigma: Levels, limit: float) -> list[str]:
    """A rewrite such as exp(x) - 1 for expm1(x) is as good as the reference, but for its smallest results."""
    codes = sigma.codes.reshape(-1)
    usual = sigma.table[int(np.median(codes[:: codes.size // SAMPLE + 1]))]
    sides = ((widened(pair.actual[i]), widened(pair.expected[i])) for _, i in blocks(pair.expected.shape))
    if not np.isfinite(usual) or any(shares_of(*two, usual, True).max() > limit / 2 for two in sides):
        return []
    return [
        f"no error is over {limit / 2 * usual:.1g}, which beside most elements is only rounding; "
        "if the smallest need no precision of their own, give an atol"
    ]


def _judge_exact(pair: Pair, noise: LeafNoise) -> LeafReport:
    report = judge_pair(pair, EXACT, allow_nan=False)
    if report.verdict == "pass" or noise.reach is None:
        return report
    for _, index in blocks(pair.expected.shape):
        actual, expected = pair.actual[index], pair.expected[index]
        # Large integers that differ can be equal in float64.
        off = np.maximum(np.abs(widened(actual) - widened(expected)), np.reshape(actual != expected, -1))
        if (off > REACH_MARGIN * noise.reach.flat(index)).any():
            return report
    return _flipped(report, noise)


def _flipped(report: LeafReport, noise: LeafNoise) -> LeafReport:
    findings = (
        *report.findings[:2],
        "a decision that rounding can flip explains all of it" + ":" * bool(noise.decisions),
        *(f"  {line}" for line in noise.decisions),
        "choose inputs further from the tie, or make the decision once and pass it to both sides",
    )
    return msgspec.structs.replace(report, verdict="inconclusive", findings=findings)


def _swamped(report: LeafReport, noise: LeafNoise) -> LeafReport:
    findings = (
        f"rounding noise swamps it ({noise.relative:.2g} of its size), so a wrong program would pass too",
        "compare fewer steps or a statistic, or use better-conditioned inputs or a wider dtype",
    )
    return msgspec.structs.replace(report, verdict="inconclusive", findings=findings)
