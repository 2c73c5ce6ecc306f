"""A problem's conditioning: how far its exact result moves when each input moves by one rounding.

That is the same for every program of one formula, however unstable, since it is measured in float64.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..comparison.host import flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.rules.rule import ROUNDING
from ..engine.rules.widths import TINY, unit_roundoff
from ..programs.edits import perturb_results, set_constants
from ..programs.gates import find_gates
from ..programs.program import Op, Program, Var
from ..progress import advance
from .wide import run_wide

# The result only caps a noise, with a wide margin, so it need not be known better than to a fifth.
_SAMPLES = 16
# Inputs move by this share, and the effect is scaled to one rounding. It is small enough to flip few
# decisions, and ten digits above float64's own rounding.
_STEP = 2.0**-20


class Conditioning(NamedTuple):
    """How one output moves, as flat arrays."""

    exact: np.ndarray
    sigma: np.ndarray  # The standard deviation for one rounding of each input.
    jumps: np.ndarray  # The furthest that it moved with its inputs, which shows the decisions near a tie.


def conditioning(program: Program, least_unit: float, by_dtype: bool) -> dict[Path, Conditioning]:
    """Measure each output. Raises `NoWideRun`.

    An input's rounding has the unit roundoff `least_unit` or, `by_dtype`, its dtype's if that is more.
    """
    found = {
        path: Conditioning(flat_float64(x), np.zeros(x.size), np.zeros(x.size))
        for path, x in run_wide(program, 64).items()
        if isinstance(x, np.ndarray)
    }
    for moved, weight, has_moved_inputs in _perturbed_programs(program, least_unit, by_dtype):
        advance()
        outputs = run_wide(moved, 64)
        for path, (exact, sigma, jumps) in found.items():
            with np.errstate(all="ignore"):
                moves = np.nan_to_num(np.abs(flat_float64(outputs[path]) - exact), nan=np.inf, posinf=np.inf)
                moves[~np.isfinite(exact)] = 0
                np.hypot(sigma, moves * weight, out=sigma)
            np.maximum(jumps, moves, out=jumps, where=has_moved_inputs)
    return found


def rounding_of(values: np.ndarray) -> float:
    """Give the unit roundoff of an input. Whole numbers, as in a mask, have not been rounded."""
    return 0.0 if np.array_equal(values, np.round(values.real)) else unit_roundoff(values.dtype)


def float_inputs(program: Program) -> dict[Var, np.ndarray]:
    """Gather the arguments and the arrays closed over that a program reads, if they are floats."""
    read = {*program.block.outputs, *(var for op in program.block.ops for var in op.reads)}
    inputs = zip(program.block.inputs, program.inputs, strict=True)
    return {
        var: np.asarray(to_host(x))
        for var, x in inputs
        if var in read and is_inexact(var.dtype) and var.dtype not in TINY
    }


def _perturbed_programs(
    program: Program, least_unit: float, by_dtype: bool
) -> Iterator[tuple[Program, float, bool]]:
    """Yield a moved program, the factor that makes its effect a rounding's, and whether its inputs moved."""
    inputs, rng = float_inputs(program), np.random.default_rng(0)
    units = {var: max(rounding_of(x) * by_dtype, least_unit) for var, x in inputs.items()}
    unit = max(units.values(), default=least_unit)
    for _ in range(_SAMPLES if inputs else 0):
        moved = {
            var: x * (1 + _STEP * units[var] / unit * rng.standard_normal(x.shape))
            for var, x in inputs.items()
        }
        yield set_constants(program, moved), ROUNDING * unit / _STEP / _SAMPLES**0.5, True
    # Floats that are made of integers, such as positions and random draws, are inputs too.
    if sources := set(filter(_makes_floats, program.block.walk())):
        yield perturb_results(program, sources, factor=1 + _STEP), ROUNDING * least_unit / _STEP, False
    # The textbook forms of GELU and SiLU err by a rounding of 1 in their far tails, and that is accepted.
    if gates := find_gates(program.block):
        yield perturb_results(program, gates, offset=_STEP), ROUNDING * unit / _STEP, False


def _makes_floats(op: Op) -> bool:
    is_source = op.name in ("iota", "convert_element_type", "bitcast_convert_type")
    return is_source and is_inexact(op.outputs[0].dtype) and not any(is_inexact(x.dtype) for x in op.inputs)
