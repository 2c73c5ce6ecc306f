"""The noise for outputs that come with no operations: those of NumPy, stored values and constants.

The candidate's own noise is only used as far as the problem justifies it, so an unstable candidate cannot
widen its own tolerance. A reference that can be called shows its own noise when its arguments are nudged.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ..comparison.host import flat_float64, rms, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path, is_array, is_tensor, rebuild
from ..engine.rules.widths import FLOAT32, HALF, TINY, unit_roundoff
from ..files.cache import measure_noise
from ..noise.conditioning import conditioning, float_inputs
from ..noise.estimate import leaf_noise
from ..noise.levels import LeafNoise, Noise, UnknownOp
from ..noise.samples import SAMPLES, Spread
from ..noise.wide import NoWideRun, run_wide
from ..programs.calls import argument_leaves
from ..programs.copies import like
from ..programs.edits import keep_outputs
from ..programs.program import Program
from ..verdict.decide import CONDITIONING_ROOM
from .sides import Side

_COARSEST = max(map(unit_roundoff, HALF))


def justified_noise(program: Program, expected: Leaves, most_unit: float = math.inf) -> Noise:
    """Measure a program that stands in for the maker of `expected`, for the leaves that it computes alike.

    No rounding counts as coarser than that of the expected values or the inputs, so a cast down cannot widen
    the tolerance that is there to catch it, nor as coarser than `most_unit`. Raises `Untraceable`.
    """
    groups: dict[tuple[float, float], list[Path]] = {}
    for path, var in zip(program.names, program.block.outputs, strict=True):
        if (
            path in expected
            and isinstance(value := expected[path].value, np.ndarray)
            and value.shape == var.shape
        ):
            unit = min(unit_of(value), most_unit)
            inputs = float_inputs(keep_outputs(program, [path])) if unit < min(_COARSEST, most_unit) else {}
            groups.setdefault((unit, max([unit, *(unit_roundoff(x.dtype) for x in inputs)])), []).append(path)
    leaves: dict[Path, LeafNoise] = {}
    unknown_ops: list[UnknownOp] = []
    for (unit, coarsest), paths in sorted(groups.items()):
        own, _ = measure_noise(part := keep_outputs(program, paths), coarsest)
        try:
            moves, exact = conditioning(part, unit), run_wide(part, 64)
        except NoWideRun:
            continue  # Nothing bounds its noise, so it gets none.
        for path, noise in own.leaves.items():
            value = expected[path].value
            leaves[path] = (
                _cap(noise, value, exact[path], moves[path], unit)
                if noise.fits(value) and noise.sigma
                else noise
            )
        unknown_ops += own.unknown_ops
    return Noise(leaves, tuple(dict.fromkeys(unknown_ops)))


def probe_reference(
    reference: Side, expected: Leaves, most_unit: float, with_conditioning: bool
) -> dict[Path, LeafNoise]:
    """Call a reference on arguments that are moved both ways by a rounding, and measure its noise by that.

    The mean of each such pair of calls holds only the reference's own errors, and their difference holds the
    problem's conditioning. Leaves that no call moves are left out.
    """
    floats = {
        path: x for path, (_, x) in expected.items() if isinstance(x, np.ndarray) and is_inexact(x.dtype)
    }
    units = {path: min(unit_of(x), most_unit) for path, x in floats.items()}
    step = 2 * min(units.values(), default=0.0)
    means: dict[Path, list[np.ndarray]] = {path: [] for path in floats}
    halves: dict[Path, list[np.ndarray]] = {path: [] for path in floats}
    for seed in range(SAMPLES // 2 if floats else 0):
        try:
            up, down = (call_nudged(reference, floats, seed, sign * step) for sign in (1, -1))
        except Exception:  # It is the user's code, and it may insist on exact inputs.
            return {}
        for path in floats:
            with np.errstate(all="ignore"):
                means[path].append((up[path] + down[path]) / 2)
                halves[path].append((up[path] - down[path]) / 2)
    noises = {}
    for path, value in floats.items():
        with np.errstate(all="ignore"):
            sigma = 2**0.5 * _robust_spread(np.array(means[path]) - np.mean(means[path], 0))
            moves = _robust_spread(np.array(halves[path]))
        if np.any(halves[path]) or np.ptp(np.abs(means[path]), 0).any():
            sigma = (
                np.maximum(sigma, _with_room(moves / 4, value, units[path])) if with_conditioning else sigma
            )
            noises[path] = _noise_of(sigma, value, is_coarse=units[path] > FLOAT32)
    return noises


def call_nudged(side: Side, paths: Collection[Path], seed: int, step: float) -> dict[Path, np.ndarray]:
    """Call a side on nudged arguments, and give some of its leaves as flat arrays."""
    args = nudge_arguments(side.call.args, seed, step) if step else side.call.args
    leaves = argument_leaves(args) | side.with_arguments(args).expected()
    return {path: flat_float64(np.asarray(to_host(leaves[path].value))) for path in paths}


def nudge_arguments(args: tuple[Any, ...], seed: int, step: float) -> tuple[Any, ...]:
    """Move each float by about `step` of itself, or by its last digit. The opposite step moves it back."""
    return tuple(rebuild(args, lambda _, leaf: _nudge(leaf, seed, step)))


def unit_of(values: np.ndarray) -> float:
    """Find the unit roundoff of the format that values were stored in, which may be narrower than theirs."""
    if not is_inexact(values.dtype) or values.dtype in TINY:
        return FLOAT32
    formats = (np.dtype(np.float32), *HALF) if values.dtype.kind == "f" else ()
    narrower = (x for x in formats if x.itemsize < values.dtype.itemsize and is_rounded_to(values, x))
    return max(map(unit_roundoff, (values.dtype, *narrower)))


def is_rounded_to(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether a dtype holds all the values, and some fractions among them need most of its digits."""
    with np.errstate(all="ignore"):
        if not np.array_equal(values.astype(dtype).astype(values.dtype), values, equal_nan=True):
            return False
        fractions = flat_float64(values[np.isfinite(values) & (values != np.round(values))])
    return bool((np.frexp(fractions)[0] / unit_roundoff(dtype) % 8).any())


def _cap(
    own: LeafNoise, expected: np.ndarray, exact: np.ndarray, moves: np.ndarray, unit: float
) -> LeafNoise:
    assert own.sigma is not None
    # A result that does not depend on the inputs, as a mean of 0 or an identity, has no conditioning. Then
    # float64 gives the same for any inputs, or gives nothing but its own noise.
    is_constant = rms(moves) <= 1e-3 * unit * rms(exact) and bool(np.isfinite(moves).all())
    if not expected.any():
        return dataclasses.replace(own, standing="healthy", unchecked=0)
    if is_constant or rms(exact) <= 1e-7 * rms(own.sigma.flat()):
        return own
    return own.at_most(_noise_of(_with_room(moves, expected, unit), expected, own.is_coarse))


def _with_room(moves: np.ndarray, values: np.ndarray, unit: float) -> np.ndarray:
    sizes = np.nan_to_num(np.abs(flat_float64(values)), posinf=0.0)
    return np.asarray(CONDITIONING_ROOM * np.hypot(moves, unit * sizes / 2))


def _noise_of(sigma: np.ndarray, values: np.ndarray, is_coarse: bool) -> LeafNoise:
    clean = flat_float64(values).reshape(values.shape)
    spread = Spread(clean, np.where(np.isfinite(clean), sigma.reshape(values.shape), 0), 1.0, is_coarse)
    return dataclasses.replace(leaf_noise(spread, values.dtype, {}), is_coarse=is_coarse)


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
    draws = np.random.default_rng(seed).uniform(-2, 2, distinct.size)[places].reshape(host.shape)
    size = np.copysign(max(abs(step), 2 * unit_roundoff(host.dtype)), step)
    with np.errstate(all="ignore"):
        moved = np.where(values == np.round(values), values, values * (1 + size * draws))
    return like(leaf, moved.astype(host.dtype))
