"""A problem's conditioning: how far its exact result moves when each input moves by one rounding.

That is the same for every program of one formula, however unstable, since it is measured in float64.
"""

import collections
from collections.abc import Iterator

import numpy as np

from ..comparison.host import flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.rules.rule import ROUNDING
from ..engine.rules.widths import TINY, unit_roundoff
from ..programs.edits import perturb_results, set_constants
from ..programs.program import Op, Program, Var
from ..progress import advance
from .wide import run_wide

# The result only caps a noise, with a wide margin, so it need not be known better than to a fifth.
_SAMPLES = 16
# Inputs move by this share, and the effect is scaled to one rounding. It is small enough to flip few
# decisions, and ten digits above float64's own rounding.
_STEP = 2.0**-20
_GATING_FUNCTIONS = ("tanh", "erf", "erfc", "logistic")


def conditioning(program: Program, least_unit: float) -> dict[Path, np.ndarray]:
    """Give the standard deviation of each float output, flat. Raises `NoWideRun`.

    An input's rounding is that of its dtype, or of the unit roundoff `least_unit` if that is more.
    """
    exact = {
        p: flat_float64(x) for p, x in run_wide(program, 64).items() if is_inexact(getattr(x, "dtype", None))
    }
    variances = {path: np.zeros(value.shape) for path, value in exact.items()}
    for moved, weight in _perturbed_programs(program, least_unit):
        advance()
        outputs = run_wide(moved, 64)
        for path, variance in variances.items():
            with np.errstate(all="ignore"):
                squares = np.square(np.abs(flat_float64(outputs[path]) - exact[path]) * weight)
            variance += np.where(
                np.isfinite(exact[path]), np.nan_to_num(squares, nan=np.inf, posinf=np.inf), 0
            )
    return {path: np.sqrt(variance) for path, variance in variances.items()}


def float_inputs(program: Program) -> dict[Var, np.ndarray]:
    """Gather the arguments and the arrays closed over that a program reads and that have been rounded."""
    read = {*program.block.outputs, *(var for op in program.block.ops for var in op.reads)}
    inputs = zip(program.block.inputs, program.inputs, strict=True)
    return {
        var: np.asarray(to_host(x))
        for var, x in inputs
        if var in read and is_inexact(var.dtype) and var.dtype not in TINY
    }


def _perturbed_programs(program: Program, least_unit: float) -> Iterator[tuple[Program, float]]:
    """Yield programs with moved inputs, each with the factor that makes its effect that of a rounding."""
    inputs, rng = float_inputs(program), np.random.default_rng(0)
    units = {var: max(unit_roundoff(var.dtype), least_unit) for var in inputs}
    unit = max(units.values(), default=least_unit)
    for _ in range(_SAMPLES if inputs else 0):
        moved = {
            var: x * (1 + _STEP * units[var] / unit * rng.standard_normal(x.shape))
            for var, x in inputs.items()
        }
        yield set_constants(program, moved), ROUNDING * unit / _STEP / _SAMPLES**0.5
    # Floats that are made of integers, such as positions and random draws, are inputs too.
    if sources := set(filter(_makes_floats, program.block.walk())):
        yield perturb_results(program, sources, factor=1 + _STEP), ROUNDING * least_unit / _STEP
    # The textbook forms of GELU and SiLU err by a rounding of 1 in their far tails, and that is accepted.
    if gates := _gates(program):
        yield perturb_results(program, gates, offset=_STEP), ROUNDING * unit / _STEP


def _makes_floats(op: Op) -> bool:
    is_source = op.name in ("iota", "convert_element_type", "bitcast_convert_type")
    return is_source and is_inexact(op.outputs[0].dtype) and not any(is_inexact(x.dtype) for x in op.inputs)


def _gates(program: Program) -> set[Op]:
    """Find the bounded functions that, but for constant terms and factors, only multiply another value."""
    readers: dict[Var, list[Op]] = collections.defaultdict(list)
    for op in program.block.walk():
        for var in op.inputs:
            readers[var].append(op)

    def multiplies_a_value(var: Var) -> bool:
        for op in readers[var]:
            has_other_value = any(x is not var and x.literal is None for x in op.inputs)
            if op.name == "mul" and has_other_value:
                return True
            if op.name in ("add", "mul", "div", "convert_element_type") and not has_other_value:
                return multiplies_a_value(op.outputs[0])
        return False

    return {
        op
        for op in program.block.walk()
        if op.name in _GATING_FUNCTIONS and multiplies_a_value(op.outputs[0])
    }
