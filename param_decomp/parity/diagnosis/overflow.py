"""The operation that first makes an infinity or NaN of a failing output.

One run carries with each element that is not finite the number of the operation that made it so. An
infinity that a mask makes and the program removes again takes its number with it, and is never blamed.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ..comparison.host import flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import PLAIN
from ..engine.stepwise import SeenValue, run_stepwise
from ..programs import moves
from ..programs.program import Op, Program
from .budget import Budget

# Each element of their result is an element of an operand, so they move the numbers as they move the values.
_MOVING = moves.REARRANGES | moves.SELECTS | moves.JOINS | {"pad", "rev", "select_n", "tile"}
# Each element of their result comes from the operands' in its own place. Any other operation, such as a
# product of matrices, is taken to pass on whatever its operands hold.
_ELEMENTWISE = (moves.COPIES | moves.LABELS | moves.CASTS).union(
    ("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "max", "min", "clamp", "reduce_precision"),
    ("pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p"),
    ("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "acosh", "atanh", "erf_inv", "lgamma", "digamma"),
)
# They turn an infinity into a zero, which may be just as wrong.
_INVERTING = ("div", "integer_pow", "pow", "rsqrt")
# Beside the operations' numbers: an infinity that the program was given, and a finite element. Where several
# numbers meet the least wins, and float32 holds them all exactly.
_GIVEN, _FINITE = 2.0**22, 2.0**23


class Overflow(NamedTuple):
    """An operation that leaves the finite numbers. Unless `is_too_large` it does so as 0/0 or log(0) does."""

    op: Op
    is_too_large: bool
    # The operations that made its operands, the last operand's first, since that is a division's divisor.
    causes: tuple[Op, ...] = ()


class Overflows(NamedTuple):
    """The first overflow that reaches an output as it is, and the first that does so as a divisor."""

    direct: Overflow | None
    inverted: Overflow | None


class _Value(NamedTuple):
    value: Any
    makers: np.ndarray | None  # A number for each element; None if all are finite.
    inverted: float  # The least number among the infinities that were divided by on the way here.
    op: Op | None  # The last operation on the way here that did more than rearrange it.


def find_overflows(program: Program, path: Path, wrong: np.ndarray, budget: Budget) -> Overflows:
    """Trace back the elements of an output that are not finite, of those that are marked as `wrong`."""
    found: list[Overflow] = []

    def watch(seen: SeenValue) -> _Value:
        budget.spend()
        inverted = min((parent.inverted for parent in seen.parents), default=_FINITE)
        is_moved = seen.op and seen.op.name in moves.LAYOUT_CHANGES
        op = seen.parents[0].op if is_moved else seen.op
        if not is_inexact(seen.value.dtype):
            return _Value(seen.value, None, inverted, op)
        value = np.asarray(seen.value)
        is_finite = np.isfinite(value)
        if seen.op and seen.op.name in _INVERTING and (value == 0).any():
            inverted = min(inverted, float(np.where(value == 0, _inherit(seen), _FINITE).min()))
        if is_finite.all():
            return _Value(value, None, inverted, op)
        makers = np.where(is_finite, _FINITE, _inherit(seen) if seen.op else _GIVEN).astype(np.float32)
        is_new = ~is_finite & (makers == _FINITE)
        if seen.op and (seen.op.name in _MOVING or seen.op.bodies):
            makers[is_new] = _GIVEN  # A gather's fill for an index that is out of bounds.
        elif seen.op:
            if not any(np.isnan(x.value).any() for x in seen.parents if x.makers is not None):
                is_new |= (makers == _GIVEN) & np.isnan(value)  # As a row that is all masked makes.
            if is_new.any():
                makers[is_new] = len(found)
                causes = tuple(x.op for x in reversed(seen.parents) if x.op)
                found.append(Overflow(seen.op, _is_too_large(seen, is_new), causes))
        return _Value(value, makers, inverted, op)

    outputs = run_stepwise(program, PLAIN, watch=watch, use_numpy=True)
    output: _Value = outputs[list(program.names).index(path)].annotation
    direct = _FINITE if output.makers is None else output.makers[wrong].min(initial=_FINITE)
    return Overflows(*(found[int(n)] if n < _GIVEN else None for n in (direct, output.inverted)))


def _inherit(seen: SeenValue) -> Any:
    """Return the numbers that a result's elements take from the operands."""
    op, parents, shape = seen.op, seen.parents, seen.value.shape
    assert op is not None
    holders = [parent for parent in parents if parent.makers is not None]
    if not holders:
        return _FINITE
    # Inside a shard_map the values have an axis for the devices, of which the operation knows nothing.
    is_plain = [x.value.shape for x in parents] == [x.shape for x in op.inputs] and shape == seen.var.shape
    if is_plain and op.name in _MOVING:
        operands = [_makers_of(x) if is_inexact(x.value.dtype) else x.value for x in parents]
        with op.primitive.context():
            moved = np.asarray(op.primitive(operands, op.params)[op.outputs.index(seen.var)])
        # A gather fills in NaN for an index that is out of bounds.
        return np.where(np.isfinite(moved), moved, _FINITE)
    # Minus infinity is what masks are made of, so it is blamed only where nothing else is to blame.
    ranked = [x.makers + np.where(x.value == -np.inf, 2 * _FINITE, 0.0) for x in holders]
    ranked = [np.where(x.makers == _FINITE, np.inf, rank) for x, rank in zip(holders, ranked, strict=True)]
    if is_plain and op.name in _ELEMENTWISE:
        first = functools.reduce(np.minimum, ranked)
    else:
        first = min(rank.min() for rank in ranked)
    return np.where(np.isinf(first), _FINITE, first % (2 * _FINITE))


def _makers_of(parent: _Value) -> np.ndarray:
    return np.full(parent.value.shape, _FINITE, np.float32) if parent.makers is None else parent.makers


def _is_too_large(seen: SeenValue, is_new: np.ndarray) -> bool:
    """Tell a result that is beyond its dtype's range from one at a pole, or outside a function's domain."""
    assert seen.op is not None
    is_infinite = is_new & np.isinf(seen.value)
    if seen.op.name not in _ELEMENTWISE:  # A sum that overflows both ways gives NaN.
        return bool(
            is_infinite.any() or seen.op.name in ("dot_general", "conv_general_dilated", "reduce_sum")
        )
    has_zero = (x.value == 0 for x in seen.parents if x.value.shape in ((), is_new.shape))
    return bool((is_infinite & ~functools.reduce(np.logical_or, has_zero, np.False_)).any())


def not_finite(actual: Any, expected: Any) -> np.ndarray | None:
    """Mark where a leaf is infinite or NaN and should not be. Returns None unless both sides are floats."""
    actual, expected = to_host(actual), to_host(expected)
    if not all(isinstance(side, np.ndarray) and is_inexact(side.dtype) for side in (actual, expected)):
        return None
    if actual.shape != expected.shape:
        return None
    return np.asarray(~np.isfinite(actual) & (actual != expected) & ~np.isnan(expected))


def differs_elsewhere(actual: Any, expected: Any) -> bool:
    """Tell whether most of a leaf's finite elements are off by over a tenth, which no overflow explains."""
    ours, theirs = flat_float64(to_host(actual)), flat_float64(to_host(expected))
    compared = np.isfinite(ours) & np.isfinite(theirs)
    ours, theirs = ours[compared], theirs[compared]
    return bool(2 * np.count_nonzero(np.abs(ours - theirs) > 0.1 * np.abs(theirs)) > theirs.size)
