"""From a program's noisy runs to its `Noise`: floors, limits, swamped leaves and fragile decisions."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.host import rms, rms_distance
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.masks import SAMPLE, fills
from ..engine.rules.rule import Kind
from ..engine.rules.widths import FLOAT32, TINY, unit_roundoff
from ..programs.dataflow import downstream
from ..programs.edits import keep_outputs
from ..programs.program import Op, Program
from ..progress import advance, stage
from . import limits
from .conditioning import float_inputs
from .levels import Cause, LeafNoise, Levels, Noise, UnknownOp
from .samples import SAMPLES, Sampler, Spread, place_of
from .wide import Values, run_in_float64

# An element is swamped when its tolerance is this share of the leaf's values. Half precision cannot
# help a tolerance of several percent, so it is given more room.
_SWAMPED = {False: 0.1, True: 0.5}
# So is a leaf with over this share of such elements. Half precision is also compared wider, by the first.
_MOST_SWAMPED = {False: 0.01, True: 0.5}
# Noise under this share of a leaf's largest value is its floor, as off the diagonal of Q.T @ Q.
_FLOOR = {False: 1e-4, True: 0.02}
# A flip that moves an element by less than this many typical sigmas is a kink, as in a ReLU, and no jump.
_KINK = 24.0
# An element within this many sigmas of zero is zero, for all that can be told.
_ZERO = 4.0
# The search for the lines behind a flip costs a run for each, so it ends after this many.
_MOST_LINES = 4


def estimate(sampler: Sampler) -> tuple[Noise, Values]:
    """Measure a program's noise. Also returns its outputs as the interpreter computes them without any."""
    program, model = sampler.program, sampler.model
    spreads = dict(zip(program.names, sampler.spreads(), strict=True))
    groups: dict[Cause, list[Op]] = {}
    for op, cause in () if sampler.is_rough else sampler.causes.items():
        groups.setdefault(cause, []).append(op)
    with stage("trying decisions the other way"):
        reaches = {cause: sampler.reaches(groups[cause]) for cause in sorted(groups)}
    # Half precision can reach a leaf through a decision too, and a device's noise hides a faint bug as well.
    coarse_ops = [op for op in sampler.causes if not model.facts.coarse.isdisjoint(op.inputs)]
    behind_coarse = downstream(program.block, (x for op in (*coarse_ops, *model.quirks) for x in op.outputs))
    leaves = {}
    for i, ((path, spread), var) in enumerate(zip(spreads.items(), program.block.outputs, strict=True)):
        advance()
        if sampler.is_rough:  # Too few runs to tell how many errors there are, so the tightest limit holds.
            spread.freedom = spread.clean.size
        roundoff = unit_roundoff(var.dtype) if is_inexact(var.dtype) else 0.0
        # A run that is not rounded to its dtype is as good as the one that it is held in, and float8's
        # steps are decisions.
        is_widened = roundoff > model.coarsest or var.dtype in TINY
        moves = {cause: move for cause, found in reaches.items() if (move := found[i]) is not None}
        leaf = leaf_noise(spread, spread.clean.dtype if is_widened else var.dtype, moves)
        # A narrow output hides a faint bug in its last digit, even if the program rounds nothing.
        is_narrow = path in program.computed_paths and FLOAT32 < roundoff <= model.coarsest
        leaves[path] = dataclasses.replace(leaf, is_coarse=spread.coarse or is_narrow or var in behind_coarse)
    swamped = {path: spreads[path] for path, leaf in leaves.items() if leaf.standing == "swamped"}
    for path in _vanishing_leaves(program, swamped):
        is_mostly = 2 * leaves[path].unchecked > leaves[path].noisy
        leaves[path] = dataclasses.replace(leaves[path], standing="vanishing" if is_mostly else "healthy")
    for cause, decisions in groups.items():
        _add_decision_lines(sampler, leaves, decisions, cause)
    unknown = (UnknownOp(place_of(op), bool(op.hidden)) for op in model.of_kind(Kind.UNKNOWN))
    return Noise(leaves, tuple(dict.fromkeys(unknown))), {path: x.clean for path, x in spreads.items()}


def leaf_noise(spread: Spread, dtype: Any, moves: Mapping[Cause, np.ndarray]) -> LeafNoise:
    """Turn one output's spread into its noise. `moves` is the reach of each kind of decision."""
    element_limit = limits.element_limit(spread.clean.size)
    shape = spread.clean.shape
    reach = np.max(list(moves.values()), 0) if moves else None
    if not is_inexact(dtype):
        moved = spread.sigma if reach is None else np.maximum(reach, spread.sigma)
        return LeafNoise(
            None,
            0,
            element_limit,
            limits.LEAST_RMS_LIMIT,
            0.0,
            reach=Levels.of(moved) if moved.any() else None,
            causes=tuple(moves),
        )
    sigma = spread.sigma.astype(float, copy=False).reshape(-1)
    sizes = _sizes(spread)
    noisy = sigma > 0
    limit = limits.rms_limit(spread.freedom)
    usual, peak, typical = _typical_sizes(sizes, sigma)
    hidden = int(np.count_nonzero(_swamped_elements(spread, usual, peak)))
    count = int(np.count_nonzero(noisy))
    if reach is not None:
        reach = reach.reshape(-1)
        kink = (reach > 0) & (reach <= _KINK * typical)
        sigma[kink] = np.maximum(np.where(noisy[kink], sigma[kink], typical), reach[kink] / 4)
        reach[kink] = 0
    # A zero that is exact here, or nearly, may be a rougher cancellation elsewhere.
    zero = sizes <= _ZERO * sigma
    sigma[zero] = np.maximum(sigma[zero], typical)
    # No result is better than its own last digit, or than the smallest normal number, below which
    # machines differ in what they flush to zero.
    info = jnp.finfo(dtype)
    least = float(info.smallest_subnormal if info.nexp < 8 else info.tiny)
    last_digit = unit_roundoff(dtype) * (0.5 if spread.coarse else 1.0)
    sigma = np.maximum(math.sqrt(2) * np.hypot(sigma, last_digit * sizes.astype(np.float64)), least)
    return LeafNoise(
        Levels.of(sigma.reshape(shape)),
        count,
        element_limit,
        limit,
        float(f"{min(rms(sigma) / (rms(sizes) or math.inf), 1e30):.2g}"),
        "swamped" if hidden > _MOST_SWAMPED[spread.coarse] * count else "healthy",
        Levels.of(reach.reshape(shape)) if reach is not None and reach.any() else None,
        causes=tuple(cause for cause, move in moves.items() if (move > _KINK * typical).any()),
        unchecked=hidden,
    )


def _swamped_elements(spread: Spread, usual: float, peak: float) -> np.ndarray:
    """Mark the elements, flat, whose tolerance is a large share of them and of the leaf's usual size."""
    sigma, sizes = spread.sigma.reshape(-1), _sizes(spread)
    tolerance = limits.rms_limit(spread.freedom) * math.sqrt(2) * sigma.astype(float, copy=False)
    is_large = tolerance > _SWAMPED[spread.coarse] * np.maximum(sizes, usual)
    return np.asarray(is_large & (sigma > _FLOOR[spread.coarse] * peak))


def _sizes(spread: Spread) -> np.ndarray:
    return np.asarray(np.nan_to_num(np.abs(spread.clean.reshape(-1)), nan=0.0, posinf=0.0))


def _typical_sizes(sizes: np.ndarray, sigma: np.ndarray) -> tuple[float, float, float]:
    """Find the median and the largest value of the noisy elements, and a low sigma, with masks left out."""
    usable = np.flatnonzero((sigma > 0) & np.isfinite(sigma))
    if not usable.size:
        return 0.0, 0.0, 0.0
    sample = np.append(usable[:: usable.size // SAMPLE + 1], usable[sizes[usable].argmax()])
    values, first = np.unique(sizes[sample], return_index=True)
    real = ~fills(values)
    return (
        float(np.median(values[real])),
        float(values[real][-1]),
        float(np.quantile(sigma[sample[first[real]]], 0.25)),
    )


def _vanishing_leaves(program: Program, swamped: Mapping[Path, Spread]) -> Iterator[Path]:
    """Yield the leaves whose swamped elements are zero in exact arithmetic, or the same as an input's."""
    exact = run_in_float64(keep_outputs(program, swamped)) if swamped else None
    for path, spread in swamped.items():
        inputs = float_inputs(keep_outputs(program, [path])).values()
        at = _swamped_elements(spread, *_typical_sizes(_sizes(spread), spread.sigma.reshape(-1))[:2])
        at = at.reshape(spread.clean.shape)
        noise = rms(spread.sigma[at])
        if exact is None:
            # With no wider dtype to ask, a leaf vanishes if it is lost beside what it is computed from.
            if max(noise, rms(spread.clean[at])) < 1e-6 * max(map(rms, inputs), default=0):
                yield path
        elif np.isfinite(value := exact[path][at]).all():
            # Weight decay still moves a weight whose gradient is only noise, but by little beside either.
            alike = (x[at] for x in inputs if x.shape == at.shape)
            if rms(value) < 1e-5 * noise or any(
                rms_distance(value, x) < 0.01 * min(noise, rms(x)) for x in alike
            ):
                yield path


def _add_decision_lines(
    sampler: Sampler, leaves: dict[Path, LeafNoise], decisions: Sequence[Op], cause: Cause
) -> None:
    """Give each reached leaf the lines whose flips reach it, found by halving the set of lines."""
    reached = {path for path, leaf in leaves.items() if cause in leaf.causes}
    if cause == "solver":  # Its decisions only act together, so the line to show is the loop's.
        loops = list(dict.fromkeys(map(place_of, sampler.solvers)))[:_MOST_LINES]
        leaves.update(
            {p: dataclasses.replace(leaves[p], decisions=(*leaves[p].decisions, *loops)) for p in reached}
        )
        return
    lines: dict[str, list[Op]] = {}
    for op in decisions if reached else ():
        lines.setdefault(place_of(op), []).append(op)
    found: list[str] = []

    def moved_by(names: list[str]) -> list[Path]:
        if len(names) == len(lines):
            return list(reached)
        moves = sampler.reaches([op for name in names for op in lines[name]], SAMPLES // 2)
        return [
            path
            for (path, leaf), move in zip(leaves.items(), moves, strict=True)
            if move is not None
            and leaf.reach
            and np.any(move.reshape(-1) >= np.where(leaf.reach.flat() > 0, leaf.reach.flat() / 16, np.nan))
        ]

    def search(names: list[str]) -> None:
        if not names or len(found) == _MOST_LINES or not (paths := moved_by(names)):
            return
        if len(names) > 1:
            search(names[: len(names) // 2])
            search(names[len(names) // 2 :])
            return
        found.extend(names)
        for path in paths:
            leaves[path] = dataclasses.replace(leaves[path], decisions=(*leaves[path].decisions, *names))

    search(list(lines))
