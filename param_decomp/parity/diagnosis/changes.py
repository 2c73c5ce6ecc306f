"""A `Change` to one expression, and the few ways in which one is made."""

import dataclasses
import enum
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..programs.edits import ops_of, replace_ops, set_constants
from ..programs.program import Block, Op, Program, Var
from .expressions import Expression, Expressions

Item = TypeVar("Item")


class Edit(NamedTuple):
    """Operations that take the place of others, and values for inputs, which may be new ones."""

    ops: Mapping[Op, Sequence[Op]] = {}
    inputs: Mapping[Var, Any] = {}

    def apply(self, program: Program) -> Program:
        return set_constants(replace_ops(program, self.ops), self.inputs)


Maker = Callable[[Expression], Edit]
"""Makes the edit for an expression, or for the same one in another layer. It may raise if it does not fit."""
Chooser = Callable[[Expression], Var]
Namer = Callable[[Var], str]
"""Says what a value is, as in "`bias`" or "the result of model.py:8"."""


class Rank(enum.IntEnum):
    """How much a change supposes. Of two that both work, the one that supposes less is the likelier slip."""

    OPERATION = 0  # Another constant, integer, axis or operation, or none.
    FITTED_CONSTANT = 1
    LAYOUT = 2  # The same values in another order.
    OPERAND = 3  # Another value.
    INSERTION = 4  # An operation that the candidate lacks.
    STAND_IN = 5  # An edit that nobody would write, and that makes up for a slip nearby.


@dataclasses.dataclass(frozen=True, eq=False)
class Change:
    """A guess at a slip in `op`, and the edit that would undo it. `words` follow "with"."""

    words: str
    rank: Rank
    op: Op
    make: Maker
    needs_form: bool = True
    # Whether it is about a constant, a parameter or the choice of a function, which a name may stand for.
    is_setting: bool = False
    # The operand that it is about, and the constant that this was.
    operand: int | None = None
    constant: float | None = None
    # Whether the other value that it reads is one that its function is not known to be given.
    is_out_of_reach: bool = False
    # Whether the operand needs another shape, which it got where its axes were made.
    is_of_shape: bool = False
    # The digits that were chosen to fit the outputs, and so are no evidence.
    fitted_digits: int = 0
    # For a change of weights, gives the words and the checkpoint's name, which take long to look up.
    describe: Callable[[], tuple[str, str | None]] | None = None

    @property
    def is_of_weights(self) -> bool:
        return self.describe is not None


class Dial(NamedTuple):
    """A number that may be wrong: a constant, or a factor that is missing and so is 1 now."""

    value: float
    dtype: Any
    set_to: Callable[[float], Change]


def edit_of(change: Change, expressions: Sequence[Expression]) -> Edit:
    """Make a change in each of some expressions."""
    edits = [change.make(expression) for expression in expressions]
    return Edit(
        {op: new for edit in edits for op, new in edit.ops.items()},
        {var: value for edit in edits for var, value in edit.inputs.items()},
    )


def on_op(index: int, function: Callable[..., Any], *settings: Hashable) -> Maker:
    """Compute one operation's result as another function of its operands."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[index]
        return Edit({op: ops_of(function, op.inputs, op.outputs[0], op, *settings)})

    return make


def on_layout(index: int, function: Callable[..., Any], *settings: Hashable) -> Maker:
    """Do the same with a function whose last setting is the shape of the result."""
    return lambda x: on_op(index, function, *settings, x.ops[index].outputs[0].shape)(x)


def results_exchanged(index: int, i: int, j: int) -> Maker:
    """Have two results of one operation change places."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[index]
        return Edit({op: [dataclasses.replace(op, outputs=list(swapped(op.outputs, i, j)))]})

    return make


def operands_exchanged(i: int, j: int) -> Maker:
    """Have the expression read each of two operands in the place of the other."""

    def make(expression: Expression) -> Edit:
        first, second = expression.operands[i], expression.operands[j]
        names = {first: second, second: first}
        return Edit({op: [reading(op, names)] for op in expression.ops if names.keys() & op.inputs})

    return make


def steps_exchanged(operand: int, inner_operand: int, expressions: Expressions) -> Maker:
    """Turn `g(f(x))` into `f(g(x))`, where `g` is the expression and `f` makes that operand of it."""

    def make(outer: Expression) -> Edit:
        inner = expressions.of[expressions.producers[outer.operands[operand]]]
        between, given = dataclasses.replace(outer.result), inner.operands[inner_operand]
        first = _copies(outer.ops, {inner.result: given, outer.result: between})
        return Edit({outer.ops[-1]: first + _copies(inner.ops, {given: between, inner.result: outer.result})})

    return make


def on_returned(body: int, number: int, other: Var) -> Maker:
    """Have the body of a loop or a branch return another value."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[0]
        bodies, old = list(op.bodies), op.bodies[body]
        outputs = [other if i == number else x for i, x in enumerate(old.outputs)]
        bodies[body] = Block(old.inputs, old.ops, outputs)
        return Edit({op: [dataclasses.replace(op, bodies=tuple(bodies))]})

    return make


def on_params(index: int, **params: Any) -> Maker:
    """Give one operation other parameters."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[index]
        return Edit({op: [dataclasses.replace(op, params={**op.params, **params})]})

    return make


def unrounded(index: int) -> Maker:
    """Have a cast keep its operand's dtype, which the operations that read it then take."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[index]
        held = dataclasses.replace(op.outputs[0], dtype=op.inputs[0].dtype)
        *others, last = ops_of(lambda x: x, op.inputs, held, op)
        return Edit({op: [*others, dataclasses.replace(last, outputs=op.outputs)]})

    return make


def on_whole(operand: int, function: Callable[..., Any], *settings: Hashable) -> Maker:
    """Compute the expression's result as another function of one of its operands."""

    def make(expression: Expression) -> Edit:
        last = expression.ops[-1]
        return Edit(
            {last: ops_of(function, [expression.operands[operand]], expression.result, last, *settings)}
        )

    return make


def on_result(function: Callable[..., Any], *settings: Hashable, other: Chooser | None = None) -> Maker:
    """Pass the expression's result through a function, which may take an `other` value too."""

    def make(expression: Expression) -> Edit:
        last, before = expression.ops[-1], dataclasses.replace(expression.result)
        inputs = [before, other(expression)] if other else [before]
        renamed = dataclasses.replace(last, outputs=[before, *last.outputs[1:]])
        return Edit({last: [renamed, *ops_of(function, inputs, expression.result, last, *settings)]})

    return make


def on_operand(
    operand: int, function: Callable[..., Any], *settings: Hashable, other: Chooser | None = None
) -> Maker:
    """Pass one of the expression's operands through a function, which may take an `other` value too."""

    def make(expression: Expression) -> Edit:
        old = expression.operands[operand]
        new, readers = dataclasses.replace(old), [op for op in expression.ops if old in op.inputs]
        ops = {
            op: [dataclasses.replace(op, inputs=[new if x is old else x for x in op.inputs])]
            for op in readers
        }
        ops[readers[0]][:0] = ops_of(
            function, [old, other(expression)] if other else [old], new, readers[0], *settings
        )
        return Edit(ops)

    return make


def on_broadcast(index: int, operand: int, i: int, j: int) -> Maker:
    """Have one operation broadcast an operand after two of its axes are exchanged."""

    def make(expression: Expression) -> Edit:
        op = expression.ops[index]
        old, shape = op.inputs[operand], op.outputs[0].shape
        new = Var(old.dtype, shape, jax.ShapeDtypeStruct(shape, old.dtype))
        reader = dataclasses.replace(op, inputs=[new if k == operand else x for k, x in enumerate(op.inputs)])
        return Edit({op: [*ops_of(_broadcast_across, [old], new, op, i, j, shape), reader]})

    return make


def on_constants(choose: Callable[[Expression, Op, Var], float | None]) -> Maker:
    """Give constants the values that `choose` returns. They become inputs, so one compilation serves all."""

    def make(expression: Expression) -> Edit:
        ops, inputs = {}, {}
        for op in expression.ops:
            values = {
                i: x for i, var in enumerate(op.inputs) if (x := choose(expression, op, var)) is not None
            }
            operands = list(op.inputs)
            for i, value in values.items():
                operands[i] = dataclasses.replace(operands[i], literal=None)
                inputs[operands[i]] = held_as(operands[i], value)
            if values:
                ops[op] = [dataclasses.replace(op, inputs=operands)]
        return Edit(ops, inputs)

    return make


def with_number(value: float, dtype: Any, make: Callable[[Chooser], Maker]) -> Maker:
    """Make a change whose `other` value is a new input that holds this number."""

    def made(expression: Expression) -> Edit:
        var = Var(dtype, (), jax.ShapeDtypeStruct((), dtype))
        return Edit(make(lambda _: var)(expression).ops, {var: held_as(var, value)})

    return made


def held_as(var: Var, value: float) -> np.ndarray:
    """Give a constant for a variable. One in half precision keeps its digits, for a run that is wider."""
    is_half = var.dtype.itemsize == 2 and var.dtype.kind in "fV"
    # A number that is out of an integer's range wraps round, and an experiment then rejects it.
    with np.errstate(all="ignore"):
        return np.full(var.shape, value).astype(np.float32 if is_half else var.dtype)


def swapped(items: Sequence[Item], i: int, j: int) -> tuple[Item, ...]:
    return tuple(items[{i: j, j: i}.get(k, k)] for k in range(len(items)))


def axis_pairs(shape: Sequence[int], must_be_equal: bool = False) -> list[tuple[int, int]]:
    pairs = itertools.combinations([axis for axis, size in enumerate(shape) if size > 1], 2)
    return [(i, j) for i, j in pairs if shape[i] == shape[j] or not must_be_equal]


def is_like(one: Var, other: Var) -> bool:
    return one.shape == other.shape and one.dtype == other.dtype


def pick(*operands_and_index: Any) -> Any:
    return operands_and_index[operands_and_index[-1]]


def _broadcast_across(x: Any, i: int, j: int, shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(x.swapaxes(i, j), shape)


def reading(op: Op, names: Mapping[Var, Var]) -> Op:
    return dataclasses.replace(op, inputs=[names.get(var, var) for var in op.inputs])


def _copies(ops: Sequence[Op], names: Mapping[Var, Var]) -> list[Op]:
    """Copy operations with some variables renamed, and new ones for their other results."""
    names = {var: dataclasses.replace(var) for op in ops for var in op.outputs} | dict(names)
    return [dataclasses.replace(reading(op, names), outputs=[names[x] for x in op.outputs]) for op in ops]
