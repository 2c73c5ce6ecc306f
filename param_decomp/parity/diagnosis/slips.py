"""The slips that people make in one expression, each as the `Change` that would undo it.

These are only guesses. An experiment tells whether one is right.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..comparison.tolerances import is_inexact
from ..programs import moves
from ..programs.program import Op, Var
from .changes import (
    Change,
    Chooser,
    Rank,
    on_layout,
    on_op,
    on_operand,
    on_params,
    on_result,
    on_returned,
    on_whole,
    operands_exchanged,
    results_exchanged,
    steps_exchanged,
    swapped,
    unrounded,
)
from .expressions import Expression, Expressions
from .syntax import text_of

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
_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu's tanh approximation": functools.partial(jax.nn.gelu, approximate=True),
    "gelu's sigmoid approximation": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "softplus": jax.nn.softplus,
    "elu": jax.nn.elu,
}
_BENDS = {"tanh", "logistic", "erf", "erfc", "exp", "expm1", "log1p", "max", "min", "sin", "select_n"}
_REDUCTIONS = {name: getattr(jnp, name) for name in ("sum", "mean", "max", "min", "var", "std")}
_REDUCTIONS["logsumexp"] = jax.nn.logsumexp
_ALONG_AXIS: dict[str, Callable[..., Any]] = {
    "softmax": jax.nn.softmax,
    "log_softmax": jax.nn.log_softmax,
    "cumsum": jnp.cumsum,
}
_BEFORE_ACTIVATION = {"dot_general", "conv_general_dilated", "add", "split"}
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
_ORDERED = {"sub", "div", "pow", "concatenate", "dot_general", "atan2", "stack"}
# A wrong operand is looked for among this many of the latest values, and as many neighbours of its own.
_NEIGHBOURS = 6
# The later operands of a long call are its weights.
_MOST_OPERANDS = 4
# An operator, an index or a small function such as `jnp.triu` makes no more operations than this.
_MOST_PLAIN_OPS = 12

Namer = Callable[[Var], str]
"""Says what a value is, as in "`bias`" or "the result of model.py:8"."""


def slips_in(
    expression: Expression, expressions: Expressions, name: Namer, theirs: Sequence[Op]
) -> Iterator[Change]:
    """Yield the changes to try in one expression. `theirs` are the reference's operations near the fault."""
    for index, op in enumerate(expression.ops) if not expression.inner_frames else ():
        yield from _other_parameters(index, op, theirs)
        yield from _other_results(index, op, expressions, name)
        if len(op.outputs) == 1 and not op.bodies:
            # Nobody can change the workings of a function, so such an edit stands for a slip around it.
            is_inside = op.find_library_line() or len(expression.ops) > _MOST_PLAIN_OPS
            for change in (*_other_operations(index, op), *_other_layouts(index, op)):
                is_stand_in = is_inside and op.name not in moves.CASTS
                yield dataclasses.replace(change, rank=Rank.STAND_IN) if is_stand_in else change
    for operand in range(len(expression.operands[:_MOST_OPERANDS])):
        yield from _other_operands(expression, operand, name)
    if not expression.ops[-1].bodies and len(expression.ops[-1].outputs) == 1:
        yield from _other_functions(expression)
        yield from _other_sequences(expression, expressions)
        yield from _insertions(expression, expressions, name) if not expression.inner_frames else ()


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
        elif _is_like(var, result) and op.name not in moves.COPIES | moves.LABELS:
            yield change(f"no {_spoken(op)}", make=on_op(index, _pick, i))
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
    for (i, first), (j, second) in itertools.combinations(enumerate(op.outputs[:_NEIGHBOURS]), 2):
        if _is_like(first, second):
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
        others = [x for x in (*results[::-1], *body.inputs) if _is_like(x, var) and x is not var]
        for other in others[:_NEIGHBOURS]:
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
        for i, j in _axis_pairs(after, must_be_equal=True):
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


def _other_functions(expression: Expression) -> Iterator[Change]:
    """Yield other functions of one operand that the whole expression could have been."""
    result, names = expression.result, set(expression.form)
    telling = (op for op in expression.ops if op.name in _BENDS or op.name.startswith("reduce_"))
    op = next(telling, expression.ops[-1])
    change = functools.partial(Change, rank=Rank.OPERATION, op=op, is_setting=True)
    reduced = [
        tuple(x.params["axes"]) for x in expression.ops if x.name.startswith("reduce_") and "axes" in x.params
    ]
    is_bent = names & _BENDS and len(expression.operands) == 1
    for i, var in enumerate(expression.operands[:_MOST_OPERANDS]):
        if _is_like(var, result) and len(expression.ops) > 1:
            yield change("that call left out", make=on_whole(i, _pick, 0), is_setting=False)
        if not (is_inexact(var.dtype) and is_inexact(result.dtype)) or "dot_general" in names:
            continue
        axes = [axis for axis, size in enumerate(var.shape) if size > 1]
        if var.shape == result.shape and (reduced or "cumsum" in names):
            for function, axis in itertools.product(_ALONG_AXIS, axes):
                yield change(f"{function} along axis {axis}", make=on_whole(i, _along_axis, function, axis))
        elif var.shape == result.shape and (is_bent or expression.form == ("mul",)):
            for function in _ACTIVATIONS:
                yield change(function, make=on_whole(i, _activation, function))
        elif reduced and len(expression.operands) == 1:
            keeps, own = len(result.shape) == len(var.shape), reduced[0]
            others = [(axis,) for axis in axes] + [tuple(sorted({*own} ^ {axis})) for axis in axes]
            options = [
                *((function, own) for function in _REDUCTIONS),
                *itertools.product(("mean", "sum", "max", "var"), others),
            ]
            for function, over in dict.fromkeys(options):
                if over and (
                    keeps or result.shape == tuple(n for k, n in enumerate(var.shape) if k not in over)
                ):
                    words = (
                        f"{function} over axis {over[0]}"
                        if len(over) == 1
                        else f"{function} over axes {over}"
                    )
                    yield change(words, make=on_whole(i, _reduction, function, over, keeps))


def _other_sequences(outer: Expression, expressions: Expressions) -> Iterator[Change]:
    """Yield the expression done before the one that it reads, as when a bracket is misplaced."""
    for i, var in enumerate(outer.operands[:_MOST_OPERANDS]):
        inner = expressions.of.get(expressions.producers.get(var))  # type: ignore[arg-type]
        if inner and inner.result is var and _is_like(var, outer.result) and not inner.ops[0].bodies:
            for j in (j for j, x in enumerate(inner.operands[:2]) if _is_like(x, var)):
                words = (
                    f"{text_of(outer.stack, outer.ops[-1])} done before {text_of(inner.stack, inner.ops[-1])}"
                )
                yield Change(words, Rank.OPERAND, outer.ops[-1], steps_exchanged(i, j, expressions))


def _other_operands(expression: Expression, operand: int, name: Namer) -> Iterator[Change]:
    var = expression.operands[operand]
    op = next(op for op in expression.ops if var in op.inputs)
    change = functools.partial(Change, rank=Rank.OPERAND, op=op, operand=op.inputs.index(var))
    for i, j in _axis_pairs(var.shape, must_be_equal=True):
        how = "transposed" if len(var.shape) == 2 else f"transposed on axes {i} and {j}"
        yield change(f"{name(var)} {how}", make=on_operand(operand, jnp.swapaxes, i, j), rank=Rank.LAYOUT)
    if var.dtype == bool:
        yield change(f"{name(var)} negated", make=on_operand(operand, jnp.logical_not), rank=Rank.LAYOUT)
    for number, other in enumerate(expression.operands[:operand] if expression.ops[1:] else ()):
        if _is_like(other, var):
            yield change(f"{name(other)} and {name(var)} exchanged", make=operands_exchanged(number, operand))
    choosers = [_latest(operand, k) for k in range(_NEIGHBOURS)]
    choosers += [_neighbour(operand, sign * k) for k in range(1, _NEIGHBOURS // 2 + 2) for sign in (1, -1)]
    for other, choose in _chosen(expression, choosers).items():
        if other is not var:
            is_far = any(other not in call.values for call in expression.calls[:1])
            make = on_operand(operand, _pick, 1, other=choose)
            yield change(f"{name(other)} for {name(var)}", make=make, is_out_of_reach=is_far)


def _insertions(expression: Expression, expressions: Expressions, name: Namer) -> Iterator[Change]:
    """Yield what may be missing after an expression: a term, a factor, an activation or a transposition."""
    result = expression.result
    change = functools.partial(Change, rank=Rank.INSERTION, op=expression.ops[-1])
    for i, j in _axis_pairs(result.shape, must_be_equal=True):
        yield change(f"axes {i} and {j} of the result exchanged", make=on_result(jnp.swapaxes, i, j))
    is_shifting = {"slice", "concatenate"} <= set(expression.form)
    for axis, step in itertools.product(range(len(result.shape)), (1, -1, 2, -2)) if is_shifting else ():
        yield change(f"the result rolled by {step} along axis {axis}", make=on_result(jnp.roll, step, axis))
    for i, var in enumerate(expression.operands[:2]) if "mul" in expression.form[-2:] else ():
        if var.dtype != bool:
            make = on_operand(i, _complement)
            yield change(f"1 minus {name(var)} in its place", make=make, op=expression.ops[0], operand=i)
    kinds = (expressions.is_unused, _is_mask, lambda _: True)
    choosers = [_fitting(None, is_kind, back) for is_kind in kinds for back in range(_NEIGHBOURS + 1)]
    for other, choose in _chosen(expression, choosers).items():
        for words, function in _JOININGS[result.dtype == bool, other.dtype == bool].items():
            yield change(words.format(name(other)), make=on_result(_joined, function, other=choose))
    # A factor on an operand of a sum is none on its result.
    for i, var in enumerate(expression.operands[:2]) if not _SUMMING.isdisjoint(expression.form) else ():
        choosers = [_fitting(i, is_kind, back) for is_kind in kinds for back in range(_NEIGHBOURS // 2)]
        for other, choose in _chosen(expression, choosers).items():
            make = on_operand(i, _joined, operator.mul, other=choose)
            yield change(
                f"{name(var)} multiplied by {name(other)}", make=make, op=expression.ops[0], operand=i
            )
    if not is_inexact(result.dtype):
        return
    for activation in _ACTIVATIONS if not _BEFORE_ACTIVATION.isdisjoint(expression.form) else ():
        yield change(f"{activation} applied to the result", make=on_result(_activation, activation))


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


def _axis_pairs(shape: Sequence[int], must_be_equal: bool = False) -> list[tuple[int, int]]:
    pairs = itertools.combinations([axis for axis, size in enumerate(shape) if size > 1], 2)
    return [(i, j) for i, j in pairs if shape[i] == shape[j] or not must_be_equal]


def _other_orders_of(shape: Sequence[int]) -> list[tuple[int, ...]]:
    """List the orders in which two axes have changed places, or one has moved past others."""
    axes, pairs = list(range(len(shape))), _axis_pairs(shape)
    orders = [swapped(axes, i, j) for i, j in pairs]
    for i, j in (pair for pair in pairs if sum(n > 1 for n in shape[pair[0] : pair[1]]) > 1):
        orders.append((*axes[:i], *axes[i + 1 : j + 1], i, *axes[j + 1 :]))
        orders.append((*axes[:i], j, *axes[i:j], *axes[j + 1 :]))
    return orders


def _is_like(one: Var, other: Var) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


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


def _pick(*operands_and_index: Any) -> Any:
    return operands_and_index[operands_and_index[-1]]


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


def _joined(x: Any, other: Any, function: Callable[[Any, Any], Any]) -> Any:
    return function(x, other.reshape(_aligned(other.shape, x.shape)))


def _padded(x: Any, _: Any, widths: tuple[tuple[int, int], ...], mode: str) -> Any:
    return jnp.pad(x, widths, mode)


def _complement(x: Any) -> Any:
    return 1 - x


def _shifted_count(primitive: Any, params: Any, step: int) -> Any:
    return primitive([], dict(params))[0] + step


def _merged(x: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return x.transpose(order).reshape(shape)


def _split(x: Any, order: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    return x.reshape([shape[order.index(axis)] for axis in range(len(shape))]).transpose(order)


def _widened(x: Any) -> Any:
    """In half precision a function's own constants would be rounded."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _activation(x: Any, name: str) -> Any:
    return _ACTIVATIONS[name](_widened(x))


def _along_axis(x: Any, name: str, axis: int) -> Any:
    return _ALONG_AXIS[name](_widened(x), axis)


def _reduction(x: Any, name: str, axes: tuple[int, ...], keeps_axes: bool) -> Any:
    return _REDUCTIONS[name](_widened(x), axes, keepdims=keeps_axes)
