"""From a program's noisy runs to its `Noise`: floors, limits, swamped leaves and fragile decisions."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.host import to_host, widened
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.masks import SAMPLE, fills
from ..engine.rules.rule import Kind
from ..engine.rules.widths import FLOAT32, TINY, unit_roundoff
from ..programs.program import Op
from ..progress import advance, stage
from ..reports.report import counted
from . import limits
from .levels import Cause, LeafNoise, Levels, Noise
from .samples import SAMPLES, Sampler, Spread, place_of
from .wide import in_float64

# An element is swamped when its tolerance is this share of the leaf's values. Half precision cannot
# help a tolerance of several percent, so it is given more room.
_SWAMPED = {False: 0.1, True: 0.5}
# Noise under this share of a leaf's largest value is its floor, as off the diagonal of Q.T @ Q.
_FLOOR = {False: 1e-4, True: 0.02}
# A flip that moves an element by less than this many typical sigmas is a kink, as in a ReLU, and no jump.
_KINK = 24.0
# An element within this many sigmas of zero is zero, for all that can be told.
_ZERO = 4.0
# The search for the lines behind a flip costs a run for each, so it ends after this many.
_MOST_LINES = 4


def estimate(sampler: Sampler) -> tuple[Noise, dict[Path, np.ndarray]]:
    """The program's noise, and its outputs as the interpreter computes them without any."""
    program = sampler.program
    spreads = dict(zip(program.names, sampler.spreads(), strict=True))
    groups: dict[Cause, list[Op]] = {}
    for op, cause in () if sampler.is_rough else sampler.causes.items():
        groups.setdefault(cause, []).append(op)
    with stage("trying decisions the other way"):
        reaches = {cause: sampler.reaches(groups[cause]) for cause in sorted(groups)}
    leaves, hidden = {}, {}
    is_coarse = any(not sampler.model.facts.coarse.isdisjoint(op.inputs) for op in sampler.causes)
    is_coarse |= bool(sampler.model.quirks)  # A device's noise can hide a faint bug too.
    for i, ((path, spread), var) in enumerate(zip(spreads.items(), program.block.outputs, strict=True)):
        advance()
        if sampler.is_rough:  # Too few runs to tell how many errors there are, so the tightest limit holds.
            spread.freedom = spread.clean.size
        roundoff = unit_roundoff(var.dtype) if is_inexact(var.dtype) else 0.0
        # A narrow output hides a faint bug in its last digit, even if the program rounds nothing.
        is_coarse |= spread.coarse or (
            path in program.computed_paths and FLOAT32 < roundoff <= sampler.model.coarsest
        )
        # A run that is not rounded to its dtype is as good as the one that it is held in, and float8's
        # steps are decisions.
        is_widened = roundoff > sampler.model.coarsest or var.dtype in TINY
        moves = {cause: move for cause, found in reaches.items() if (move := found[i]) is not None}
        leaves[path], hidden[path] = _leaf(
            spread, spread.clean.dtype if is_widened else var.dtype, moves, len(spreads)
        )
    _excuse_vanishing(sampler, leaves, spreads)
    for cause, decisions in groups.items():
        _blame(sampler, leaves, decisions, cause)

    notes = list(dict.fromkeys(map(_unknown, sampler.model.of_kind(Kind.UNKNOWN))))
    warnings = []
    for path, leaf in leaves.items():
        name = program.names[path]
        if leaf.standing == "vanishing":
            notes.append(f"{name} is unchecked but for gross errors: it only moves by rounding noise")
        elif leaf.standing == "swamped":
            warnings.append(f"rounding noise swamps {name}, so every check of it is inconclusive")
        elif hidden[path]:
            notes.append(f"{name} has {counted(hidden[path], 'element')} unchecked, under too much noise")
    fragile = (line for leaf in leaves.values() if "branch" in leaf.causes for line in leaf.decisions)
    for line in dict.fromkeys(fragile):
        reached = [program.names[path] for path, leaf in leaves.items() if line in leaf.decisions]
        others = f" and {counted(len(reached) - 1, 'other leaf', 'other leaves')}" * (len(reached) > 1)
        warnings.append(
            f"a fragile decision reaches {reached[0]}{others}: {line}. Another machine may flip it; "
            "choose inputs further from the tie, or pass the decision in as an argument"
        )
    limit = limits.element_limit(sum(spread.clean.size for spread in spreads.values()))
    noise = Noise(leaves, limit, tuple(notes), (*warnings, *notes), is_coarse)
    return noise, {path: spread.clean for path, spread in spreads.items()}


def rms(values: np.ndarray) -> float:
    """The root mean square of the finite values, at any scale."""
    sizes = np.abs(widened(values))
    sizes = sizes[np.isfinite(sizes)]
    peak = float(sizes.max(initial=0))
    return peak and peak * math.sqrt(np.mean(np.square(sizes / peak)))


def _leaf(
    spread: Spread, dtype: Any, moves: Mapping[Cause, np.ndarray], leaves: int
) -> tuple[LeafNoise, int]:
    """One leaf's noise, and how many of its elements are swamped. `moves` is the reach of each cause."""
    shape = spread.clean.shape
    reach = np.max(list(moves.values()), 0) if moves else None
    if not is_inexact(dtype):
        moved = spread.sigma if reach is None else np.maximum(reach, spread.sigma)
        return LeafNoise(
            None,
            0,
            limits.LEAST_RMS_LIMIT,
            0.0,
            reach=Levels.of(moved) if moved.any() else None,
            causes=tuple(moves),
        ), 0
    sigma = spread.sigma.astype(float, copy=False).reshape(-1)
    sizes = np.nan_to_num(np.abs(spread.clean.reshape(-1)), nan=0.0, posinf=0.0)
    noisy = sigma > 0
    limit = limits.rms_limit(spread.freedom, leaves)
    usual, peak, typical = _bulk(sizes, sigma)
    drowned = limit * math.sqrt(2) * sigma > _SWAMPED[spread.coarse] * np.maximum(sizes, usual)
    hidden = int(np.count_nonzero(drowned & (sigma > _FLOOR[spread.coarse] * peak)))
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
        limit,
        float(f"{min(rms(sigma) / (rms(sizes) or math.inf), 1e30):.2g}"),
        "swamped" if 2 * hidden > count else "healthy",
        Levels.of(reach.reshape(shape)) if reach is not None and reach.any() else None,
        causes=tuple(cause for cause, move in moves.items() if (move > _KINK * typical).any()),
    ), hidden


def _bulk(sizes: np.ndarray, sigma: np.ndarray) -> tuple[float, float, float]:
    """The median and the largest value of the noisy elements, and a low sigma, with masks left out."""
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


def _excuse_vanishing(sampler: Sampler, leaves: dict[Path, LeafNoise], spreads: dict[Path, Spread]) -> None:
    """Beside healthy leaves, a swamped one is excused if exact arithmetic leaves it zero or unchanged."""
    swamped = [path for path, leaf in leaves.items() if leaf.standing == "swamped"]
    if not swamped:
        return
    healthy = [
        rms(spreads[p].clean) for p, leaf in leaves.items() if leaf.standing == "healthy" and leaf.sigma
    ]
    if not any(healthy):
        return
    exact = in_float64(sampler.program)
    for path in swamped:
        noise = rms(spreads[path].sigma)
        if exact is None:
            # Without a wider dtype to ask, a leaf vanishes if it is lost beside the healthy ones.
            vanishes = max(noise, rms(spreads[path].clean)) < 1e-6 * max(healthy)
        else:
            value = exact[path].value
            starts = [x for x in sampler.program.inputs if x.shape == value.shape and is_inexact(x.dtype)]
            changes = [value, *(value - to_host(start).astype(value.dtype) for start in starts)]
            vanishes = bool(np.isfinite(value).all()) and min(map(rms, changes)) < 0.01 * noise
        if vanishes:
            leaves[path] = dataclasses.replace(leaves[path], standing="vanishing")


def _blame(sampler: Sampler, leaves: dict[Path, LeafNoise], decisions: Sequence[Op], cause: Cause) -> None:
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


def _unknown(op: Op) -> str:
    inside = ", and the program inside it was not followed" if op.hidden else ""
    return f"an operation has no noise rule, so it was given a cautious default{inside}: {place_of(op)}"
