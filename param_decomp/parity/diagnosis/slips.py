"""The slips that people make in one expression, each as the `Change` that would undo it.

These are only guesses. An experiment tells whether one is right.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..comparison.tolerances import is_inexact
from ..programs import moves
from ..programs.program import Op
from .changes import (
    Change,
    Namer,
    Rank,
    axis_pairs,
    is_like,
    on_broadcast,
    on_layout,
    on_op,
    on_params,
    on_returned,
    pick,
    results_exchanged,
    swapped,
    unrounded,
)
from .expressions import MOST_OPERANDS, Expression, Expressions
from .functions import other_functions
from .operands import NEIGHBOURS, insertions, missing_functions, other_operands, other_sequences

# The operations of each group are taken for one another.
_SIBLINGS = (
    "add sub mul",
    "mul div",
    "max min",
    "lt le gt ge",
    "eq ne",
    "and or",
    "sin cos",
    "sqrt rsqrt",
    "exp exp2 expm1",
    "log log1p",
    "floor ceil round",
    "abs square",
    "erf erfc",
)
# These are too, and take the same parameters.
_TWINS = (
    (lax.argmax_p, lax.argmin_p),
    (lax.cumsum_p, lax.cumprod_p, lax.cummax_p),
    (lax.reduce_and_p, lax.reduce_or_p),
    (lax.reduce_window_max_p, lax.reduce_window_min_p, lax.reduce_window_sum_p),
    (lax.scatter_p, lax.scatter_add_p),
)
_NOT_BROADCASTING = moves.JOINS | moves.SELECTS | {"dot_general", "pad", "reshape", "transpose"}
_ORDERED = {"sub", "div", "pow", "concatenate", "dot_general", "atan2", "stack"}
# An operator, an index or a small function such as `jnp.triu` makes no more operations than this.
_MOST_PLAIN_OPS = 12


def slips_in(
    expression: Expression, expressions: Expressions, name: Namer, theirs: Sequence[Op]
) -> Iterator[Change]:
    """Yield the changes to try in one expression. `theirs` are the reference's operations near the fault."""
    for index, op in enumerate(expression.ops) if not expression.inner_frames else ():
        yield from _other_parameters(index, op, theirs)
        yield from _other_results(index, op, expressions, name)
        if len(op.outputs) == 1 and not op.bodies:
            yield from _other_broadcasts(index, op, expression, name)
            # Nobody can change the workings of a function, so such an edit stands for a slip around it.
            is_inside = op.find_library_line() or len(expression.ops) > _MOST_PLAIN_OPS
            for change in (*_other_operations(index, op), *_other_layouts(index, op)):
                is_stand_in = is_inside and op.name not in moves.CASTS
                yield dataclasses.replace(change, rank=Rank.STAND_IN) if is_stand_in else change
    for operand in range(len(expression.operands[:MOST_OPERANDS])):
        yield from other_operands(expression, operand, name)
    if not expression.ops[-1].bodies and len(expression.ops[-1].outputs) == 1:
        yield from other_functions(expression)
        yield from other_sequences(expression, expressions)
        if not expression.inner_frames:
            yield from insertions(expression, expressions, name)
            yield from missing_functions(expression, name, theirs)


def _other_operations(index: int, op: Op) -> Iterator[Change]:
    change, (result,) = functools.partial(Change, rank=Rank.OPERATION, op=op), op.outputs
    groups = (group.split() for group in _SIBLINGS)
    for other in dict.fromkeys(x for group in groups if op.name in group for x in group if x != op.name):
        yield change(f"{other} for {op.name}", make=on_op(index, _lax_function, other))
    for twins in ({x.name: x for x in group} for group in _TWINS):
        for other in (x for x in twins if op.name in twins and x != op.name):
            yield change(f"{other} for {op.name}", make=on_op(index, _bound, twins[other], _frozen(op)))
    for i, var in enumerate(op.inputs):
        if op.name in moves.CASTS:
            if (
                is_inexact(var.dtype)
                and is_inexact(result.dtype)
                and var.dtype.itemsize > result.dtype.itemsize
            ):
                yield Change(f"no rounding to {result.dtype}", Rank.OPERATION, op, unrounded(index))
        elif is_like(var, result) and op.name not in moves.COPIES | moves.LABELS:
            yield change(f"no {_spoken(op)}", make=on_op(index, pick, i))
    if op.name == "select_n" or (op.name in _ORDERED and len(op.inputs) == 2):
        make = on_op(index, _exchanged, op.primitive, _frozen(op))
        yield change(f"the operands of {_spoken(op)} exchanged", make=make)
    for mode in ("reflect", "symmetric", "edge", "wrap") if op.name == "pad" else ():
        widths = tuple((low, high) for low, high, _ in op.params["padding_config"])
        yield change(f'padding in mode "{mode}"', make=on_op(index, _padded, widths, mode))
    for step in (1, -1) if op.name == "iota" else ():
        make = on_op(index, _shifted_count, op.primitive, _frozen(op), step)
        yield change(f"the count starting from {step}", make=make)


def _other_results(index: int, op: Op, expressions: Expressions, name: Namer) -> Iterator[Change]:
    """Yield results that are unpacked in another order, and other values for a loop's body to return."""
    for (i, first), (j, second) in itertools.combinations(enumerate(op.outputs[:NEIGHBOURS]), 2):
        if is_like(first, second):
            words = f"results {i} and {j} of {op.name} exchanged"
            yield Change(words, Rank.OPERATION, op, results_exchanged(index, i, j))
    if op.name not in ("scan", "while"):
        return
    body = op.bodies[-1]
    results = [
        x.result
        for x in dict.fromkeys(expressions.of[each] for each in body.ops)
        if x.ops[-1].outputs and not x.is_temporary
    ]
    for number, var in enumerate(body.outputs):
        others = [x for x in (*results[::-1], *body.inputs) if is_like(x, var) and x is not var]
        for other in others[:NEIGHBOURS]:
            make = on_returned(len(op.bodies) - 1, number, other)
            yield Change(f"{name(other)} returned for {name(var)}", Rank.OPERAND, op, make)


def _other_parameters(index: int, op: Op, theirs: Sequence[Op]) -> Iterator[Change]:
    options: list[dict[str, Any]] = []
    params, shape = op.params, op.inputs[0].shape if op.inputs else ()
    options += [{key: not params[key]} for key in ("reverse",) if key in params]
    if op.name == "integer_pow":
        options += [{"y": y} for y in (params["y"] + 1, params["y"] - 1, -params["y"]) if y]
    if op.name == "scan" and len(op.inputs) == len(op.outputs) == op.carried:
        options += [{"length": params["length"] + step} for step in (1, -1)]
    if op.name.startswith("cum"):
        options += [{"axis": axis} for axis in range(len(shape)) if axis != params["axis"]]
    if op.name.startswith(("reduce_", "arg")) and len(params.get("axes", ())) == 1:
        options += [
            {"axes": (axis,)} for axis in range(len(shape)) if shape[axis] == shape[params["axes"][0]]
        ]
    if op.name == "rev":
        options += [{"dimensions": (axis,)} for axis in range(len(shape))]
    for axis, (low, high, gap) in enumerate(params["padding_config"]) if op.name == "pad" else ():
        for step in dict.fromkeys((high - low, 1, -1, high, -low)) if low or high else ():
            ends = [
                (low + step, high - step, gap) if i == axis else x
                for i, x in enumerate(params["padding_config"])
            ]
            options.append({"padding_config": tuple(ends)})
    if op.name == "pad":
        options.append(
            {"padding_config": tuple((high, low, gap) for low, high, gap in params["padding_config"])}
        )
    for axis, size in enumerate(shape) if op.name == "slice" else ():
        start, limit = params["start_indices"][axis], params["limit_indices"][axis]
        for step in dict.fromkeys((1, -1, -start, size - limit, limit - start, start - limit)):
            if start + step >= 0 and limit + step <= size:
                moved = ([x + step * (i == axis) for i, x in enumerate(params[key])] for key in _SLICE_ENDS)
                options.append(dict(zip(_SLICE_ENDS, map(tuple, moved), strict=True)))
    for other in theirs:
        if other.name == op.name and not op.bodies and _shapes(other) == _shapes(op):
            options.append({key: x for key, x in other.params.items() if key in params and _is_numbers(x)})
        elif other.name == op.name:
            # These say the same in every layout.
            options += [{key: other.params[key]} for key in ("padding", "rhs_dilation") if key in params]
    differing = (tuple((key, x) for key, x in option.items() if x != params[key]) for option in options)
    for option in dict.fromkeys(filter(None, differing)):
        words = " and ".join(f"{key}={x} for {params[key]}" for key, x in option)
        yield Change(
            f"{words} in {op.name}", Rank.OPERATION, op, on_params(index, **dict(option)), is_setting=True
        )


_SLICE_ENDS = "start_indices", "limit_indices"


def _other_layouts(index: int, op: Op) -> Iterator[Change]:
    """Yield other ways to arrange the same values in the result's shape."""
    change = functools.partial(Change, rank=Rank.LAYOUT, op=op)
    if op.name not in ("reshape", "transpose", "tile", "concatenate") or op.outputs[0].size < 4:
        return
    before, after = op.inputs[0].shape, op.outputs[0].shape
    if op.name == "transpose":
        for i, j in axis_pairs(after, must_be_equal=True):
            order = swapped(op.params["permutation"], i, j)
            words = f"axes {order} for {op.params['permutation']} in transpose"
            yield change(words, make=on_params(index, permutation=order))
        yield change("a reshape for the transpose", make=on_layout(index, jnp.reshape))
    elif op.name != "reshape":
        for axis in (i for i, size in enumerate(before) if 1 < size < after[i] and not after[i] % size):
            make = on_op(index, _interleaved, op.primitive, _frozen(op), axis)
            yield change(f"the parts of {op.name} interleaved along axis {axis}", make=make)
    elif [n for n in before if n > 1] != [n for n in after if n > 1]:
        for order in _other_orders_of(before):
            yield change(
                f"axes in the order {order} before the reshape", make=on_layout(index, _merged, order)
            )
        for order in _other_orders_of(after):
            first = tuple(after[order.index(axis)] for axis in range(len(after)))
            words = f"a reshape to {first} and then axes in the order {order}"
            yield change(words, make=on_layout(index, _split, order))


def _other_broadcasts(index: int, op: Op, expression: Expression, name: Namer) -> Iterator[Change]:
    """Yield an operand that is broadcast along another axis, as when a mask for keys is put on queries."""
    shape = op.outputs[0].shape
    for operand, var in enumerate(op.inputs):
        if len(var.shape) != len(shape) or op.name in _NOT_BROADCASTING:
            continue
        for i, j in axis_pairs(shape, must_be_equal=True):
            if {var.shape[i], var.shape[j]} == {1, shape[i]}:
                new, old = (i, j) if var.shape[i] == 1 else (j, i)
                what = name(var) if var in expression.operands else f"an operand of {op.name}"
                words, make = f"{what} along axis {new} for {old}", on_broadcast(index, operand, i, j)
                yield Change(words, Rank.LAYOUT, op, make, operand=operand, is_of_shape=True)


def _other_orders_of(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """List the orders in which two axes have changed places, or one has moved past others."""
    axes, pairs = list(range(len(shape))), axis_pairs(shape)
    orders = [swapped(axes, i, j) for i, j in pairs]
    for i, j in (pair for pair in pairs if sum(n > 1 for n in shape[pair[0] : pair[1]]) > 1):
        orders.append((*axes[:i], *axes[i + 1 : j + 1], i, *axes[j + 1 :]))
        orders.append((*axes[:i], j, *axes[i:j], *axes[j + 1 :]))
    return orders


def _shapes(op: Op) -> list[tuple[int, ...]]:
    return [var.shape for var in (*op.inputs, *op.outputs)]


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, tuple) else isinstance(value, int)


def _spoken(op: Op) -> str:
    return {
        "select_n": "where",
        "dot_general": "the product",
        "rev": "reversal",
        "add_any": "sum of the gradients",
    }.get(op.name, op.name)


def _frozen(op: Op) -> tuple[tuple[str, Any], ...]:
    return tuple(op.params.items())


# The functions that edits are traced from. Their settings follow their operands.


def _lax_function(*operands_and_name: Any) -> Any:
    *operands, name = operands_and_name
    return getattr(lax, f"bitwise_{name}" if name in ("and", "or") else name)(*operands)


def _exchanged(*operands_and_op: Any) -> Any:
    *others, first, second, primitive, params = operands_and_op
    return primitive([*others, second, first], dict(params))[0]


def _bound(*operands_and_op: Any) -> Any:
    *operands, primitive, params = operands_and_op
    return primitive.bind(*operands, **dict(params))


def _interleaved(*operands_and_settings: Any) -> Any:
    *operands, primitive, params, axis = operands_and_settings
    whole, size = primitive(operands, dict(params))[0], operands[0].shape[axis]
    parts = whole.reshape(*whole.shape[:axis], -1, size, *whole.shape[axis + 1 :])
    return parts.swapaxes(axis, axis + 1).reshape(whole.shape)


def _padded(x: Any, _: Any, widths: tuple[tuple[int, int], ...], mode: str) -> Any:
    return jnp.pad(x, widths, mode)


def _shifted_count(primitive: Any, params: Any, step: int) -> Any:
    return primitive([], dict(params))[0] + step


def _merged(x: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return x.transpose(order).reshape(shape)


def _split(x: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return x.reshape([shape[order.index(axis)] for axis in range(len(shape))]).transpose(order)
