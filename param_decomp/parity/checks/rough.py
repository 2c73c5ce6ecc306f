"""Rough baselines: a few samples of the noise, which settle most checks without the full measurement.

Their limits are those of the full measurement, and their sigma is as large or smaller, but for the luck of
the draw. So a candidate that uses only a part of a rough tolerance would pass the full one. One that is in
doubt gets more samples, and in the end the full measurement. None fails by a few samples.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ..comparison.close import compare_leaves, shares_of
from ..comparison.host import blocks, widened
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Leaves, Path
from ..engine.costs import costs_of
from ..engine.noise_model import NoiseModel
from ..engine.rules.rule import Kind
from ..engine.rules.widths import FLOAT32
from ..engine.stepwise import TooManySteps
from ..noise import limits
from ..noise.baseline import Baseline
from ..noise.levels import Noise
from ..noise.samples import SAMPLES
from ..noise.wide import NoWideRun, require_widenable
from ..programs.program import Program, Var
from ..programs.trace import Untraceable
from ..reports.report import Report
from .measure import computing, estimated, with_drift
from .sides import Side

# A leaf whose relative noise is within ten times of being swamped is left to the full measurement.
_CALM = 2e-3
# The full measurement has terms that a rough one lacks. The largest, for float64's log1p, is worth about 16
# tolerances, so a failure beyond this is certain.
_CERTAIN = 100.0
# With this many samples, the largest error among up to so many elements is seldom beyond its share by chance.
_ENOUGH = {8: 20_000, 16: 20_000_000}


@dataclasses.dataclass(frozen=True)
class Rough:
    """A baseline from so many samples. If `has_no_flips`, no decision could explain a large error."""

    baseline: Baseline
    samples: int
    has_no_flips: bool

    def settles(self, report: Report) -> bool:
        """Whether the full measurement would give this report's verdict too."""
        if report.ok:
            return report.used <= limits.share_with(self.samples)
        is_gross = report.verdict == "fail" and report.used > _CERTAIN
        return is_gross and self.has_no_flips and self.samples == SAMPLES

    def is_worth_more(self, report: Report) -> bool:
        """Whether more samples could settle it. A few of them can overstate an error this many times."""
        return report.used < 8 or (self.has_no_flips and report.used > _CERTAIN)


def rough_baselines(reference: Side, expected: Leaves, actual: Leaves) -> Iterator[Rough]:
    """Ever better ones. There are none where the reference needs a closer look, or nothing would be saved."""
    try:
        program = computing(reference, expected)
        model = NoiseModel(program.block)
        costs = costs_of(program.block, is_noisy=True, lanes=SAMPLES + 1)
        if model.of_kind(Kind.UNKNOWN) or (costs.with_numpy > costs.compiled > 2 * costs.running):
            return
        # A test against an infinity is the only decision that no rounding can flip.
        has_no_flips = all(
            any(x.literal is not None and np.isinf(x.literal) for x in op.inputs) for op in model.decisions
        )
        for samples in _counts(program, expected, actual):
            if baseline := _baseline(program, expected, samples):
                yield Rough(baseline, samples, has_no_flips)
    except (Untraceable, NoWideRun, TooManySteps):
        return


def _counts(program: Program, expected: Leaves, actual: Leaves) -> list[int]:
    """Equal bits need samples only to show that the reference is not chaotic."""
    elements = sum(var.size for var in program.block.outputs)
    first = next((samples for samples, most in _ENOUGH.items() if elements <= most), SAMPLES)
    is_equal = compare_leaves(actual, expected, rtol=0, atol=0, allow_nan=True).ok
    is_narrow = any(
        var.dtype.itemsize < 4 for op in program.block.walk() for var in op.outputs if is_inexact(var.dtype)
    )
    return sorted({*[2] * (is_equal and not is_narrow and elements > _ENOUGH[8]), first, SAMPLES})


def _baseline(program: Program, expected: Leaves, samples: int) -> Baseline | None:
    noise, clean = estimated(program, math.inf, samples=samples)
    for path, var in zip(program.names, program.block.outputs, strict=True):
        if _is_array(expected, path) and not _agrees(
            expected[path].value, var, clean[path], noise, path, samples
        ):
            return None
    baseline = Baseline(expected, with_drift(noise, clean, expected))
    if noise.is_coarse:
        require_widenable(program)
        noise, clean = estimated(program, FLOAT32, samples=samples)
        wide = Baseline(
            {p: Leaf(expected[p].name, x) for p, x in clean.items() if _is_array(expected, p)}, noise
        )
        assert baseline.noise is not None
        coarse = dataclasses.replace(baseline.noise, notes=noise.notes, warnings=noise.warnings)
        baseline = Baseline(expected, coarse, wide=wide)
    is_calm = all(
        leaf.standing == "vanishing" or (leaf.standing == "healthy" and leaf.relative < _CALM)
        for leaf in noise.leaves.values()
    )
    return baseline if is_calm else None


def _is_array(leaves: Leaves, path: Path) -> bool:
    return path in leaves and isinstance(leaves[path].value, np.ndarray)


def _agrees(expected: np.ndarray, var: Var, own: np.ndarray, noise: Noise, path: Path, samples: int) -> bool:
    """Whether the reference gave what its operations give. A wrong no only costs more samples."""
    if (expected.shape, expected.dtype) != (var.shape, var.dtype):
        return False
    if (sigma := noise.leaves[path].sigma) is None or not expected.size:
        return np.array_equal(expected, own)
    largest, peak, squares, variances = sigma.table[sigma.codes.max()], 0.0, 0.0, 0.0
    if not np.isfinite(largest):  # Such an element would go unchecked, and need not in the full measurement.
        return False
    for _, index in blocks(expected.shape):
        scale = sigma.flat(index)
        with np.errstate(all="ignore"):
            ours = widened(own[index].astype(expected.dtype))
            off = shares_of(ours, widened(expected[index]), scale, allow_nan=True)
            # One underrated sigma would sway a mean of ratios, so this is a ratio of sums.
            weights = np.where(off > 0, np.square(scale / largest), 0)
            peak, squares = max(peak, off.max()), squares + np.dot(np.square(off), weights)
        variances += weights.sum()
    # Among N elements, S samples underrate some sigma by up to N^(1/S), of which the limit has room for 2.
    is_near = peak <= noise.element_limit * max(expected.size ** (1 / samples) / 2, 1.0)
    return is_near and squares <= variances * (limits.share_with(SAMPLES) * limits.LEAST_RMS_LIMIT) ** 2
