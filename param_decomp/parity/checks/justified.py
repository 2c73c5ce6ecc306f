"""The noise for outputs that come with no operations: those of NumPy, stored values and constants.

The candidate's own noise is only used as far as the problem justifies it, so an unstable candidate cannot
widen its own tolerance.
"""

import dataclasses
import math

import numpy as np

from ..comparison.host import flat_float64, rms, rms_distance
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaves, Path
from ..engine.rules.widths import FLOAT32, HALF, TINY, unit_roundoff
from ..files.cache import measure_noise
from ..noise.conditioning import Conditioning, conditioning, float_inputs, rounding_of
from ..noise.estimate import leaf_noise
from ..noise.levels import LeafNoise, Levels, Noise, UnknownOp
from ..noise.samples import Spread
from ..noise.wide import NoWideRun
from ..programs.edits import keep_outputs
from ..programs.program import Program
from ..verdict.decide import CONDITIONING_ROOM, HALF_CONDITIONING_ROOM

_COARSEST = max(map(unit_roundoff, HALF))
# What float64's own rounding leaves is 2e-9 of float32's noise, and so is under this share of it.
_FLOAT64_SHARE = 1e-7


def justified_noise(
    program: Program, expected: Leaves, most_unit: float = math.inf, can_probe: bool = False
) -> Noise:
    """Measure a program that stands in for the maker of `expected`, for the leaves that it computes alike.

    No rounding counts as coarser than that of the expected values or the inputs, so a cast down cannot widen
    the tolerance that is there to catch it, nor as coarser than `most_unit`. Raises `Untraceable`.
    If the maker `can_probe`, it has to show for itself that it is noisier than the format of its values.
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
            groups.setdefault((unit, max([unit, *map(rounding_of, inputs.values())])), []).append(path)
    leaves: dict[Path, LeafNoise] = {}
    unknown_ops: list[UnknownOp] = []
    for (unit, coarsest), paths in sorted(groups.items()):
        own, _ = measure_noise(part := keep_outputs(program, paths), coarsest)
        try:
            moves = conditioning(part, unit, by_dtype=not can_probe)
        except NoWideRun:
            continue  # Nothing bounds its noise, so it gets none.
        for path, noise in own.leaves.items():
            if noise.fits(value := expected[path].value):
                noise = _cap_sigma(noise, value, moves[path], unit, can_probe) if noise.sigma else noise
                # A stored half-precision value may have come of any flip.
                leaves[path] = cap_reach(noise, moves[path].jumps) if coarsest <= FLOAT32 else noise
        unknown_ops += own.unknown_ops
    return Noise(leaves, tuple(dict.fromkeys(unknown_ops)))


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


def _cap_sigma(
    own: LeafNoise, expected: np.ndarray, moves: Conditioning, unit: float, can_probe: bool
) -> LeafNoise:
    assert own.sigma is not None
    sigma = own.sigma.flat()
    # A leaf that only moves by noise stays unchecked, if the expected values hold that much noise too.
    if own.standing != "vanishing" or rms_distance(moves.exact, expected.reshape(-1)) < rms(sigma) / 100:
        cap = np.where(
            _is_constant(moves, sigma, unit), sigma, with_room(moves.sigma, expected, unit, can_probe)
        )
        own = own.at_most(noise_of(cap, expected, own.is_coarse))
    # Any noise is large beside zeros, which does not make it swamp them.
    return own if expected.any() else dataclasses.replace(own, standing="healthy", unchecked=0)


def _is_constant(moves: Conditioning, sigma: np.ndarray, unit: float) -> np.ndarray:
    """Mark the elements that do not depend on the inputs, as a mean of 0 or an identity does not.

    They have no conditioning, so the candidate's own noise is all there is. An unstable candidate has so much
    that anything looks constant beside it. So the element must keep half of its digits, or a zero
    half of those of the leaf's largest value.
    """
    sizes = np.abs(moves.exact)
    is_zero = sizes <= _FLOAT64_SHARE * sigma
    is_plausible = is_zero.all() | (
        sigma <= unit**0.5 * np.where(is_zero, np.fmax.reduce(sizes, initial=0), sizes)
    )
    return np.asarray(is_plausible & (moves.sigma <= _FLOAT64_SHARE * sigma) & moves.sigma.any())


def cap_reach(own: LeafNoise, jumps: np.ndarray) -> LeafNoise:
    """Allow only for the flips that a rounding of the inputs can cause."""
    if own.reach is None:
        return own
    reach = np.minimum(own.reach.flat(), jumps)
    return dataclasses.replace(own, reach=Levels.of(reach.reshape(own.reach.codes.shape)))


def with_room(moves: np.ndarray, values: np.ndarray, unit: float, can_probe: bool) -> np.ndarray:
    """Give the most noise that a conditioning of `moves` justifies, with the last digit of the values."""
    room = HALF_CONDITIONING_ROOM if can_probe and unit > FLOAT32 else CONDITIONING_ROOM
    sizes = np.nan_to_num(np.abs(flat_float64(values)), posinf=0.0)
    return np.asarray(room * np.hypot(moves, unit * sizes / 2))


def noise_of(sigma: np.ndarray, values: np.ndarray, is_coarse: bool) -> LeafNoise:
    clean = flat_float64(values).reshape(values.shape)
    spread = Spread(clean, np.where(np.isfinite(clean), sigma.reshape(values.shape), 0), 1.0, is_coarse)
    return dataclasses.replace(leaf_noise(spread, values.dtype, {}), is_coarse=is_coarse)
