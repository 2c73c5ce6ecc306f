"""Slips in what an expression reads: another value, one that is forgotten, or steps in another order."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs.program import Op, Var
from .changes import (
    Change,
    Chooser,
    Namer,
    Rank,
    axis_pairs,
    is_like,
    on_operand,
    on_result,
    operands_exchanged,
    pick,
    steps_exchanged,
)
from .expressions import MOST_OPERANDS, Expression, Expressions
from .functions import ACTIVATIONS, activation_of
from .syntax import text_of

_BEFORE_ACTIVATION = {"dot_general", "conv_general_dilated", "add", "split"}
_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], set[str]]] = {
    "the exponential": (jnp.exp, {"exp"}),
    "the logarithm": (jnp.log, {"log"}),
    "the square root": (jnp.sqrt, {"sqrt", "rsqrt"}),
    "the square": (jnp.square, {"square", "integer_pow", "pow"}),
    "the absolute value": (jnp.abs, {"abs"}),
}
_SUMMING = {"add", "sub", "reduce_sum", "cumsum"}
# The ways in which a forgotten value may belong in a result, by whether the result and the value are masks.
_JOININGS: dict[tuple[bool, bool], dict[str, Callable[[Any, Any], Any]]] = {
    (False, False): {
        "{} added to the result": jnp.add,
        "{} subtracted from the result": jnp.subtract,
        "the result multiplied by {}": jnp.multiply,
        "the result divided by {}": jnp.divide,
    },
    (False, True): {"the result multiplied by {}": jnp.multiply},
    (True, False): {"the result kept only where {} is set": jnp.logical_and},
    (True, True): {"the result kept only where {} holds": jnp.logical_and},
}
# A wrong operand is looked for among this many of the latest values, and as many neighbours of its own.
NEIGHBOURS = 6


def other_sequences(outer: Expression, expressions: Expressions) -> Iterator[Change]:
    """Yield the expression done before the one that it reads, as when a bracket is misplaced."""
    for i, var in enumerate(outer.operands[:MOST_OPERANDS]):
        inner = expressions.of.get(expressions.producers.get(var))  # type: ignore[arg-type]
        if inner and inner.result is var and is_like(var, outer.result) and not inner.ops[0].bodies:
            for j in (j for j, x in enumerate(inner.operands[:2]) if is_like(x, var)):
                words = (
                    f"{text_of(outer.stack, outer.ops[-1])} done before {text_of(inner.stack, inner.ops[-1])}"
                )
                yield Change(words, Rank.OPERAND, outer.ops[-1], steps_exchanged(i, j, expressions))


def other_operands(expression: Expression, operand: int, name: Namer) -> Iterator[Change]:
    var = expression.operands[operand]
    op = next(op for op in expression.ops if var in op.inputs)
    change = functools.partial(Change, rank=Rank.OPERAND, op=op, operand=op.inputs.index(var))
    for i, j in axis_pairs(var.shape, must_be_equal=True):
        how = "transposed" if len(var.shape) == 2 else f"transposed on axes {i} and {j}"
        yield change(f"{name(var)} {how}", make=on_operand(operand, jnp.swapaxes, i, j), rank=Rank.LAYOUT)
    if var.dtype == bool:
        yield change(f"{name(var)} negated", make=on_operand(operand, jnp.logical_not), rank=Rank.LAYOUT)
    for number, other in enumerate(expression.operands[:operand] if expression.ops[1:] else ()):
        if is_like(other, var):
            yield change(f"{name(other)} and {name(var)} exchanged", make=operands_exchanged(number, operand))
    choosers = [_latest(operand, k) for k in range(NEIGHBOURS)]
    choosers += [_neighbour(operand, sign * k) for k in range(1, NEIGHBOURS // 2 + 2) for sign in (1, -1)]
    for other, choose in _chosen(expression, choosers).items():
        if other is not var:
            is_far = any(other not in call.values for call in expression.calls[:1])
            make = on_operand(operand, pick, 1, other=choose)
            yield change(f"{name(other)} for {name(var)}", make=make, is_out_of_reach=is_far)


def insertions(expression: Expression, expressions: Expressions, name: Namer) -> Iterator[Change]:
    """Yield what may be missing after an expression: a term, a factor, an activation or a transposition."""
    result = expression.result
    change = functools.partial(Change, rank=Rank.INSERTION, op=expression.ops[-1])
    for i, j in axis_pairs(result.shape, must_be_equal=True):
        yield change(f"axes {i} and {j} of the result exchanged", make=on_result(jnp.swapaxes, i, j))
    is_shifting = {"slice", "concatenate"} <= set(expression.form)
    for axis, step in itertools.product(range(len(result.shape)), (1, -1, 2, -2)) if is_shifting else ():
        yield change(f"the result rolled by {step} along axis {axis}", make=on_result(jnp.roll, step, axis))
    for i, var in enumerate(expression.operands[:2]) if "mul" in expression.form[-2:] else ():
        if var.dtype != bool:
            make = on_operand(i, _complement)
            yield change(f"1 minus {name(var)} in its place", make=make, op=expression.ops[0], operand=i)
    kinds = (expressions.is_unused, _is_mask, lambda _: True)
    choosers = [_fitting(None, is_kind, back) for is_kind in kinds for back in range(NEIGHBOURS + 1)]
    for other, choose in _chosen(expression, choosers).items():
        for words, function in _JOININGS[result.dtype == bool, other.dtype == bool].items():
            yield change(words.format(name(other)), make=on_result(_joined, function, other=choose))
    # A factor on an operand of a sum is none on its result.
    for i, var in enumerate(expression.operands[:2]) if not _SUMMING.isdisjoint(expression.form) else ():
        choosers = [_fitting(i, is_kind, back) for is_kind in kinds for back in range(NEIGHBOURS // 2)]
        for other, choose in _chosen(expression, choosers).items():
            make = on_operand(i, _joined, operator.mul, other=choose)
            yield change(
                f"{name(var)} multiplied by {name(other)}", make=make, op=expression.ops[0], operand=i
            )
    if not is_inexact(result.dtype):
        return
    for activation in ACTIVATIONS if not _BEFORE_ACTIVATION.isdisjoint(expression.form) else ():
        yield change(f"{activation} applied to the result", make=on_result(activation_of, activation))


def missing_functions(expression: Expression, name: Namer, theirs: Sequence[Op]) -> Iterator[Change]:
    """Yield a function on an operand or the result, as for a scale that is kept as its logarithm.

    If any of the reference's operations are known, it must be one of `theirs`.
    """
    names = {op.name for op in theirs}
    for words, (function, operations) in _FUNCTIONS.items():
        if (theirs and names.isdisjoint(operations)) or not is_inexact(expression.result.dtype):
            continue
        yield Change(f"{words} of the result", Rank.INSERTION, expression.ops[-1], on_result(function))
        for i, var in enumerate(expression.operands[:2]):
            if is_inexact(var.dtype):
                op, make = next(x for x in expression.ops if var in x.inputs), on_operand(i, function)
                yield Change(
                    f"{words} of {name(var)}", Rank.INSERTION, op, make, operand=op.inputs.index(var)
                )


# Each of these finds the value in the same way in every layer.


def _latest(operand: int, back: int) -> Chooser:
    return lambda x: x.earlier_like(x.operands[operand])[-1 - back]


def _neighbour(operand: int, offset: int) -> Chooser:
    def choose(expression: Expression) -> Var:
        alike = expression.earlier_like(expression.operands[operand])
        return dict(enumerate(alike))[alike.index(expression.operands[operand]) + offset]

    return choose


def _fitting(operand: int | None, is_kind: Callable[[Var], bool], back: int) -> Chooser:
    """Choose among the latest arrays of a kind whose axes fit those of an operand, or else of the result."""

    def choose(expression: Expression) -> Var:
        own = expression.result if operand is None else expression.operands[operand]
        arrays = (x for x in reversed(expression.earlier) if isinstance(x.dtype, np.dtype) and x is not own)
        fitting = (x for x in arrays if is_kind(x) and _aligned(x.shape, own.shape) is not None)
        return next(itertools.islice(fitting, back, None))

    return choose


def _is_mask(var: Var) -> bool:
    return bool(var.dtype == bool)


def _chosen(expression: Expression, choosers: Sequence[Chooser]) -> dict[Var, Chooser]:
    found: dict[Var, Chooser] = {}
    for choose in choosers:
        try:
            found.setdefault(choose(expression), choose)
        except (LookupError, StopIteration, ValueError):  # There are fewer such values.
            continue
    return found


def _aligned(shape: tuple[int, ...], to: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return a shape that broadcasts to another, with new axes before it or else after it."""
    ones = (1,) * (len(to) - len(shape))
    options = ((*ones, *shape), (*shape, *ones)) if len(shape) <= len(to) else ()
    return next((x for x in options if all(n in (1, m) for n, m in zip(x, to, strict=True))), None)


def _joined(x: Any, other: Any, function: Callable[[Any, Any], Any]) -> Any:
    return function(x, other.reshape(_aligned(other.shape, x.shape)))


def _complement(x: Any) -> Any:
    return 1 - x
