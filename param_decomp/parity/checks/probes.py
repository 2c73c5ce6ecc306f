"""What a reference without a trace shows of its own rounding, when it is called on nudged arguments."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from ..comparison.host import flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path, is_array, is_tensor, rebuild
from ..engine.rules.widths import FLOAT32, unit_roundoff
from ..files.cache import measure_noise
from ..noise.levels import LeafNoise
from ..noise.samples import SAMPLES
from ..programs.calls import argument_leaves
from ..programs.copies import like
from ..programs.edits import keep_outputs
from ..verdict.decide import Reason
from ..verdict.judge import Judgement
from ..verdict.standard import Standard
from .justified import cap_reach, noise_of, unit_of, with_room
from .sides import Side, is_half_precision

# Each float moves by one to three steps, either way. None stays, so one on a threshold always leaves it.
_MEAN_NUDGE = 2.0
# A step that changes every result in float32, and one that crosses any boundary that its rounding could.
_CLEAR_STEP, _FLIPPING_STEP = 2.0**-12, 2.0**-20


def with_probes(
    judgement: Judgement, candidate: Side, maker: Callable[[], Side | None], most_unit: float
) -> Standard:
    """Correct a standard where a verdict rests on the candidate's noise, by what the reference shows.

    Where a leaf failed, the reference may be the imprecise side. Where it passed but for flips, the
    reference must be near a boundary there too.
    """
    standard = judgement.standard
    failed = standard.only(x.path for x in judgement.report.failed_leaves if x.path in standard.opaque)
    flipped = {
        path: leaf
        for path in standard.opaque
        if judgement.reasons.get(path) is Reason.ONLY_FLIPS
        and (leaf := standard.leaf(path))
        and not leaf.is_half_precision
    }
    if not ((failed.expected or flipped) and standard.noise and (reference := maker())):
        return standard
    jumps = _jumps(reference, standard.only(flipped).expected)
    leaves = {
        **standard.noise.leaves,
        **{path: cap_reach(flipped[path].noise, jumps[path]) for path in jumps},
    }
    standard = dataclasses.replace(standard, noise=dataclasses.replace(standard.noise, leaves=leaves))
    probed = probe_reference(reference, failed.expected, most_unit, with_conditioning=False)
    return standard.widen(_without_quantisers(probed, candidate, failed.expected))


def probe_reference(
    reference: Side, expected: Leaves, most_unit: float, with_conditioning: bool
) -> dict[Path, LeafNoise]:
    """Call a reference on arguments that are moved both ways by a rounding, and measure its noise by that.

    The mean of each such pair of calls holds only the reference's own errors, and the distance to the given
    outputs holds the problem's conditioning. An input on a threshold makes one call of every pair jump, which
    therefore moves neither the means apart nor the nearer call. Leaves that no call moves are left out.
    """
    floats = {
        path: x for path, (_, x) in expected.items() if isinstance(x, np.ndarray) and is_inexact(x.dtype)
    }
    if not floats:
        return {}
    try:
        # A round number can fit a narrow format by chance, but not again for other arguments.
        nearby = call_nudged(reference, floats, 0, _CLEAR_STEP)
        units = {
            path: min(unit_of(x), unit_of(nearby[path].astype(x.dtype)), most_unit)
            for path, x in floats.items()
        }
        step = 2 * min(units.values())
        moves = _moves(reference, floats, step, SAMPLES // 2)
        far_moves = _moves(reference, floats, _CLEAR_STEP, SAMPLES // 4 * with_conditioning)
    except Exception:  # It is the user's code, and it may insist on exact inputs.
        return {}
    noises = {}
    # Half precision cannot be nudged by less than its last digit, however fine the results are.
    dtypes = (
        to_host(x.value).dtype
        for x in argument_leaves(reference.call.args).values()
        if is_half_precision(x.value)
    )
    taken = max([step, *(2 * unit_roundoff(dtype) for dtype in dtypes)])
    for path, value in floats.items():
        with np.errstate(all="ignore"):
            means = moves[path].mean(1)
            sigma = 2**0.5 * _robust_spread(means - np.median(means.real, 0))
            if with_conditioning:
                # A sum over many ties jumps in both calls, but no further for a longer step.
                near, far = (_robust_spread(np.abs(x[path]).min(1)) for x in (moves, far_moves))
                slopes = (
                    np.minimum(near / taken, far / max(taken, _CLEAR_STEP)) * units[path] / (2 * _MEAN_NUDGE)
                )
                sigma = np.maximum(sigma, with_room(slopes, value, units[path], can_probe=True))
        if np.nan_to_num(moves[path]).any():
            noises[path] = noise_of(sigma, value, is_coarse=max(units[path], taken / 2) > FLOAT32)
    return noises


def call_nudged(side: Side, paths: Collection[Path], seed: int, step: float) -> dict[Path, np.ndarray]:
    """Call a side on nudged arguments, and give some of its leaves as flat arrays."""
    args = nudge_arguments(side.call.args, seed, step) if step else side.call.args
    leaves = argument_leaves(args) | side.with_arguments(args).expected()
    return {path: flat_float64(np.asarray(to_host(leaves[path].value))) for path in paths}


def nudge_arguments(args: tuple[Any, ...], seed: int, step: float) -> tuple[Any, ...]:
    """Move each float by about `step` of itself, or by its last digit. The opposite step moves it back."""
    return tuple(rebuild(args, lambda _, leaf: _nudge(leaf, seed, step)))


def _without_quantisers(
    probed: dict[Path, LeafNoise], candidate: Side, expected: Leaves
) -> dict[Path, LeafNoise]:
    """A nudge in half precision crosses a quantiser's steps, so it counts up to the candidate's noise."""
    program = candidate.program_or_none(expected) if candidate.has_half_precision_arguments else None
    if program is None or not (paths := probed.keys() & program.computed_paths):
        return probed
    own = measure_noise(keep_outputs(program, paths), math.inf)[0].leaves
    return probed | {
        p: probed[p].at_most(own[p]) for p in paths if own[p].sigma and own[p].fits(expected[p].value)
    }


def _moves(
    reference: Side, values: dict[Path, np.ndarray], step: float, pairs: int
) -> dict[Path, np.ndarray]:
    """Give how far each leaf moves, by pair of calls, direction and element."""
    calls = [[call_nudged(reference, values, seed, x) for x in (step, -step)] for seed in range(pairs)]
    with np.errstate(all="ignore"):
        return {
            path: np.array([[call[path] - flat_float64(value) for call in pair] for pair in calls])
            for path, value in values.items()
        }


def _jumps(reference: Side, expected: Leaves) -> dict[Path, np.ndarray]:
    """Find how far each element moves at most, for arguments within a few roundings."""
    values = {path: leaf.value for path, leaf in expected.items()}
    try:
        moves = _moves(reference, values, _FLIPPING_STEP, SAMPLES // 2) if values else {}
    except Exception:  # It is the user's code, and it may insist on exact inputs.
        return {}
    return {path: np.fmax.reduce(np.abs(x), (0, 1)) for path, x in moves.items()}


def _robust_spread(deviations: np.ndarray) -> np.ndarray:
    """Take the root mean square over samples without the largest, which may be the jump of a decision."""
    squares = np.sort(np.square(np.nan_to_num(np.abs(deviations), nan=0.0, posinf=0.0)), 0)
    return np.asarray(np.sqrt(squares[:-1].mean(0)))


def _nudge(leaf: Any, seed: int, step: float) -> Any:
    """Equal elements move alike, which keeps symmetry and ties. Whole numbers may be masks, and stay."""
    if not (is_array(leaf) or is_tensor(leaf)) or not is_inexact(
        getattr(host := to_host(leaf), "dtype", None)
    ):
        return leaf
    values = flat_float64(host).reshape(host.shape)
    distinct, places = np.unique(values, return_inverse=True)
    draws = np.random.default_rng(seed).uniform(-_MEAN_NUDGE, _MEAN_NUDGE, distinct.size)
    draws = (draws + np.sign(draws))[places].reshape(host.shape)
    size = np.copysign(max(abs(step), 2 * unit_roundoff(host.dtype)), step)
    with np.errstate(all="ignore"):
        # Floats are sparser away from zero, so a distance that fits there fits exactly on both sides.
        distances = (values * (1 + np.abs(size * draws))).astype(host.dtype).astype(values.dtype) - values
        moved = np.where(values == np.round(values), values, values + np.sign(size * draws) * distances)
    return like(leaf, moved.astype(host.dtype))
