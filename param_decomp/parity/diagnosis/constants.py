"""Constants that may be wrong, and fitting one to the reference."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.host import rms
from ..comparison.tolerances import is_inexact
from ..engine.masks import LEAST_FILL
from ..programs import moves
from ..programs.program import Op, Program, Var
from .changes import (
    Change,
    Chooser,
    Dial,
    Maker,
    Namer,
    Rank,
    on_constants,
    on_operand,
    on_result,
    with_number,
)
from .expressions import Expression
from .syntax import operand_name

# The fit goes on only if a constant's slope explains this share of the error's square.
_EXPLAINED = 0.25
# Each step of the fit is a run. A constant that enters linearly needs one, and a divisor up to ten.
_STEPS = 11
# A slope is measured by a move of this many sigmas at least.
_CLEAR = 30.0
_DIGITS_WRITTEN = 4
_BOUNDS: dict[str, Callable[[Any, Any], Any]] = {
    "at least": jnp.maximum,
    "at most": jnp.minimum,
    "clipped to plus or minus": lambda x, bound: jnp.clip(x, -bound, bound),
}
_COMPARISONS = {"lt", "le", "gt", "ge"}
_SUMS = moves.LAYOUT_CHANGES | {"add", "sub", "add_any"}
_PRODUCTS = moves.LAYOUT_CHANGES | {"mul", "div", "dot_general", "neg", "reduce_sum", "slice"}

Residual = Callable[[float], np.ndarray | None]
"""Gives the errors in sigmas for a value of a constant, or None if the program cannot run with it."""


def scalars_of(program: Program) -> dict[Var, float]:
    """Return the real and whole constants of one element, whether written in or closed over."""
    values: dict[Var, Any] = {var: var.literal for op in program.block.walk() for var in op.inputs}
    values |= dict(list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :])
    numbers = (var for var in values if isinstance(var.dtype, np.dtype) and var.dtype.kind in "iufV")
    return {
        var: np.asarray(values[var]).item() for var in numbers if var.size == 1 and values[var] is not None
    }


def constant_dials(expression: Expression, scalars: Mapping[Var, float]) -> Iterator[Dial]:
    """Yield a dial for each constant of an expression, and one for all the uses of a number together."""
    uses = [
        (index, op, i)
        for index, op in enumerate(expression.ops)
        for i, var in enumerate(op.inputs)
        if var in scalars
    ]
    values = [scalars[op.inputs[i]] for _, op, i in uses]
    for number, ((index, op, i), old) in enumerate(zip(uses, values, strict=True)):
        if math.isnan(old):
            continue
        dial = functools.partial(_constant_dial, op, i, old)
        if values.count(old) > 1:
            yield dial(
                True,
                lambda new, x, each, var, at=(index, i): new if var is x.ops[at[0]].inputs[at[1]] else None,
            )
        if old in values[:number]:
            continue
        is_same = functools.partial(_is_same, op.inputs[i], old, scalars)
        yield dial(False, lambda new, x, each, var, is_same=is_same: new if is_same(var) else None)
        # A decay and one minus it are both written by one number.
        is_rest = functools.partial(_is_same, op.inputs[i], 1 - old, scalars)
        if 0.5 < old < 1 and any(map(is_rest, scalars)):
            yield dial(False, functools.partial(_with_complement, is_same, is_rest))


def _is_same(like: Var, value: float, scalars: Mapping[Var, float], var: Var) -> bool:
    is_alike = var in scalars and is_inexact(var.dtype) == is_inexact(like.dtype)
    return is_alike and math.isclose(scalars[var], value, rel_tol=1e-4)


def _with_complement(
    is_same: Callable[[Var], bool],
    is_rest: Callable[[Var], bool],
    new: float,
    expression: Expression,
    op: Op,
    var: Var,
) -> float | None:
    return new if is_same(var) else 1 - new if is_rest(var) and op.name == "mul" else None


def _constant_dial(
    op: Op, operand: int, old: float, needs_form: bool, choose: Callable[..., float | None]
) -> Dial:
    dtype, inside = op.inputs[operand].dtype, op.find_library_line()
    # A library's constant is a setting only if it has a name there.
    rank = Rank.STAND_IN if inside and not operand_name(inside, operand) else Rank.OPERATION

    def set_to(new: float) -> Change:
        words = f"{written(new, dtype)} for {written(old, dtype)}"
        make = on_constants(functools.partial(choose, new))
        # Nobody would write a factor of zero, and few so long a number for a short one.
        is_long = _digits(new, dtype) > _DIGITS_WRITTEN >= _digits(old, dtype)
        own = (
            Rank.STAND_IN if new == 0 and op.name == "mul" else Rank.INSERTION if is_long else Rank.OPERATION
        )
        return Change(words, max(own, rank), op, make, needs_form, True, operand, old)

    return Dial(old, dtype, set_to)


def missing_dials(expression: Expression, name: Namer) -> Iterator[Dial]:
    """Yield a dial for a factor or a term that is missing on the result, or on an operand.

    A factor on an operand of a product is one on its result, and so is a term on an operand of a sum.
    """
    last, form = expression.ops[-1], expression.form
    if last.bodies or len(last.outputs) != 1:
        return
    for function, is_same_on_result in ((jnp.multiply, _PRODUCTS), (jnp.add, _SUMS)):
        yield from _missing(function, "the result", expression.result, last, None, on_result)
        for i, var in enumerate(expression.operands[:2]) if not is_same_on_result.issuperset(form) else ():
            reader = next(op for op in expression.ops if var in op.inputs)
            place = functools.partial(on_operand, i)
            yield from _missing(function, name(var), var, reader, reader.inputs.index(var), place)


def _missing(
    function: Callable[..., Any],
    what: str,
    var: Var,
    op: Op,
    operand: int | None,
    place: Callable[..., Maker],
) -> Iterator[Dial]:
    is_term = function is jnp.add
    if not (is_inexact(var.dtype) or (is_term and jnp.issubdtype(var.dtype, jnp.signedinteger))):
        return
    dtype = np.dtype(np.float32) if is_inexact(var.dtype) else var.dtype

    def set_to(new: float) -> Change:
        words = (
            f"{written(new, dtype)} added to {what}"
            if is_term
            else f"{what} multiplied by {written(new, dtype)}"
        )
        make = with_number(new, dtype, lambda other: place(function, other=other))
        return Change(words, Rank.INSERTION, op, make, operand=operand)

    yield Dial(0.0 if is_term else 1.0, dtype, set_to)


def missing_bounds(expression: Expression, theirs: Sequence[float]) -> Iterator[Change]:
    """Yield the result held within one of the reference's constants."""
    last, dtype = expression.ops[-1], np.dtype(np.float32)
    if not last.bodies and len(last.outputs) == 1 and is_inexact(expression.result.dtype):
        for value, (words, function) in itertools.product(theirs, _BOUNDS.items()):
            make = with_number(value, dtype, functools.partial(_on_result, function))
            yield Change(f"the result {words} {written(value, dtype)}", Rank.INSERTION, last, make)


def _on_result(function: Callable[..., Any], other: Chooser) -> Maker:
    return on_result(function, other=other)


def likely_values(dial: Dial, theirs: Sequence[float]) -> list[float]:
    """List the values to try without a fit: near whole numbers, and the reference's own constants."""
    old = dial.value
    if not is_inexact(dial.dtype):
        values = [
            old + 1,
            old - 1,
            old + 2,
            old - 2,
            0,
            -old,
            2 * old,
            old // 2,
            *(x for x in theirs if x % 1 == 0),
        ]
        limits = np.iinfo(dial.dtype)
        return [int(x) for x in dict.fromkeys(values) if x != old and limits.min <= x <= limits.max]
    # Any other number in a mask's place would only happen to work on these inputs.
    others = [x for x in theirs if (x % 1 or abs(x) > 1) and (abs(x) >= LEAST_FILL or abs(old) < LEAST_FILL)]
    fills = [-math.inf] if old < 0 or (old == 0 and theirs) else []
    # A threshold has no slope to be fitted by.
    steps = [old / 2, old * 0.75, old * 1.5, old * 2] if dial.set_to(old).op.name in _COMPARISONS else []
    values = [*others, *steps, -old, *(1 / x for x in (old, *others) if 0 < abs(x) < LEAST_FILL), *fills]
    return [x for x in dict.fromkeys(values) if not math.isclose(x, old, rel_tol=1e-7)]


def can_be_fitted(dial: Dial) -> bool:
    return is_inexact(dial.dtype) and abs(dial.value) < LEAST_FILL


def probe_steps(value: float) -> tuple[float, ...]:
    """List the moves by which to measure a slope. An epsilon may have to grow a millionfold to show."""
    return (value / 64, 16 * value, 1e-6, 1e-3) if 0 < abs(value) < 1e-3 else (value / 64 or 1e-3,)


def fit(
    dial: Dial, residual: Residual, start: np.ndarray, theirs: Sequence[float]
) -> tuple[float, int] | None:
    """Find the value at which the `residual` is least, and count the digits that were chosen for that.

    Return None unless that at least halves the error. `start` is the residual at the present value.
    """
    if (probe := _probe(dial.value, residual, start)) is None:
        return None
    best, other = (dial.value, start), probe
    for step in range(_STEPS):
        slope = (other[1] - best[1]) / (other[0] - best[0])
        if not slope.any() or (
            not step and (slope @ start) ** 2 < _EXPLAINED * (slope @ slope) * (start @ start)
        ):
            return None if not step else _rounded(best, slope, residual, start, theirs)
        value = best[0] - (slope @ best[1]) / (slope @ slope)
        # A step past zero would ask for the root of a negative epsilon, unless it is about a sign.
        if value * best[0] < 0 and abs(value) < abs(best[0]) / 4:
            value = best[0] / 64
        if value == best[0] or (errors := residual(value)) is None:
            break
        has_gained = rms(errors) < 0.9 * rms(best[1])
        best, other = ((value, errors), best) if rms(errors) < rms(best[1]) else (best, (value, errors))
        if rms(best[1]) < 1 or (step and not has_gained):
            break
    return _rounded(best, slope, residual, start, theirs)


def _probe(value: float, residual: Residual, start: np.ndarray) -> tuple[float, np.ndarray] | None:
    """Move a constant until the outputs respond."""
    for step in probe_steps(value):
        if (errors := residual(value + step)) is None:
            return None
        if np.abs(errors - start).max() > min(_CLEAR, np.abs(start).max() / 2):
            return value + step, errors
    return None


def _rounded(
    best: tuple[float, np.ndarray],
    slope: np.ndarray,
    residual: Residual,
    start: np.ndarray,
    theirs: Sequence[float],
) -> tuple[float, int] | None:
    """Choose, of the values that fit about as well as the best, the one that is most likely meant."""
    value, errors = best
    if not rms(errors) < rms(start) / 2:
        return None
    # A move of this size adds an error as large as the one that is left.
    room = max(rms(errors), 0.5) / (rms(slope) or math.inf)
    options = [(x, 0) for x in theirs] + [(0.0, 0)]
    options += [(float(f"{value:.{digits}g}"), digits) for digits in range(1, 9)]
    return next((option for option in options if abs(option[0] - value) <= room), (value, 9))


def _digits(value: float, dtype: Any) -> int:
    return len(written(abs(value), dtype).partition("e")[0].replace(".", "").strip("0"))


def written(value: float, dtype: Any) -> str:
    """Write a constant with the fewest digits that its dtype reads as the same number."""
    if not is_inexact(dtype):
        return str(int(value))
    with np.errstate(over="ignore"):
        is_held = float(np.asarray(value, dtype)) == value
        held = np.asarray(value, dtype if is_held or dtype.itemsize > 2 else np.float32)
        options = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        return repr(next(x for x in options if np.asarray(x, held.dtype) == held)).removesuffix(".0")
