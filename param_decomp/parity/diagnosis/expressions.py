"""A program's operations, grouped into the `Expression`s of the source that made them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Hashable, Iterator, Sequence

from ..programs.program import Block, Op, Program, Var
from ..programs.source import Source
from .syntax import is_temporary

# The calls around an expression are tried as wholes too, up to this many levels out.
_CALL_LEVELS = 2
# The later operands of a long call are its weights.
MOST_OPERANDS = 4


@dataclasses.dataclass(eq=False)
class Expression:
    """The operations of one call or operator in the user's code, such as `jax.nn.gelu(x)` or `a + b`.

    A call of the user's own function is one too, and holds others.
    """

    ops: list[Op]
    # The inputs and the results of expressions that it could have read, oldest first.
    _scope: list[Var]
    _visible: int
    # How many of its first operation's frames lie inside it, which is 0 unless it holds other expressions.
    inner_frames: int = 0
    # The program's inputs.
    given: Container[Var] = ()
    # The calls around it, innermost first.
    calls: list["Expression"] = dataclasses.field(default_factory=list)

    @property
    def stack(self) -> list[Source]:
        return self.ops[0].stack[self.inner_frames :]

    @functools.cached_property
    def place(self) -> tuple[Hashable, ...]:
        return _place_of(self.ops[0])[self.inner_frames :]

    @functools.cached_property
    def form(self) -> tuple[str, ...]:
        return tuple(op.name for op in self.ops)

    @functools.cached_property
    def operands(self) -> list[Var]:
        """Return the values that it reads from outside, other than literals."""
        own = {var for op in self.ops for var in op.outputs}
        read = dict.fromkeys(var for op in self.ops for var in op.inputs)
        operands = [var for var in read if var not in own and var.literal is None]
        # A call of a layer reads many weights, and what it was passed comes before those.
        return sorted(operands, key=lambda var: var in self.given) if self.inner_frames else operands

    @functools.cached_property
    def values(self) -> set[Var]:
        """Return all that it reads or makes."""
        return {var for op in self.ops for var in (*op.inputs, *op.outputs)}

    @property
    def is_temporary(self) -> bool:
        return bool(self.stack) and not self.ops[0].is_backward and is_temporary(self.stack[0])

    @property
    def result(self) -> Var:
        return self.ops[-1].outputs[0]

    @property
    def earlier(self) -> list[Var]:
        return self._scope[: self._visible]

    def earlier_like(self, var: Var) -> list[Var]:
        """Return the values of a variable's shape and dtype that this expression could have read."""
        return [x for x in self.earlier if x.shape == var.shape and x.dtype == var.dtype]


class Expressions:
    """All the expressions of a program, in order."""

    def __init__(self, program: Program) -> None:
        self.all: list[Expression] = []
        self._calls: list[Expression] = []
        self._given = set(program.block.inputs)
        self.producers = {var: op for op in program.block.walk() for var in op.outputs}
        self.readers: dict[Var, list[Op]] = collections.defaultdict(list)
        for op in program.block.walk():
            for var in op.inputs:
                self.readers[var].append(op)
        self._returned = {var for op in program.block.walk() for body in op.bodies for var in body.outputs}
        self._returned.update(program.block.outputs)
        self._gather(program.block, [])
        self._alike = collections.defaultdict(list)
        for expression in (*self.all, *self._calls):
            self._alike[expression.place, expression.form].append(expression)
        self.of = {op: expression for expression in self.all for op in expression.ops}
        self.lines = {(line.file, line.line) for expression in self.all for line in expression.stack}

    def is_unused(self, var: Var) -> bool:
        return not self.readers.get(var) and var not in self._returned

    def is_returned(self, var: Var) -> bool:
        return var in self._returned

    def scopes(self, expression: Expression, needs_form: bool) -> Iterator[tuple[int, list[Expression]]]:
        """Yield ever fewer expressions that an edit of this one could stand for, down to itself alone.

        They share its innermost frames, and the number of those comes with them. An edit that `needs_form`
        fits only expressions of the same operations, on one line; any other may reach all lines.
        """
        alike = self._calls if expression.inner_frames else self.all
        alike = [x for x in alike if x.form == expression.form or not needs_form]
        for depth in range(needs_form, max(len(expression.place), needs_form) + 1):
            alike = [x for x in alike if x.place[:depth] == expression.place[:depth]]
            yield depth, alike
        yield 1, [expression]

    def repeats(self, expression: Expression, only_later: bool) -> list[Expression]:
        """Return an expression, and the others that the same calls made, as on each trip of a loop."""
        alike = self._alike[expression.place, expression.form] if expression.place else [expression]
        return alike[alike.index(expression) :] if only_later else alike

    def _gather(self, block: Block, outer: Sequence[Var]) -> None:
        scope, found = [*outer, *block.inputs], []
        for _, group in itertools.groupby(block.ops, lambda op: op if op.bodies else _place_of(op)):
            found.append(expression := Expression(list(group), scope, len(scope)))
            self.all.append(expression)
            for body in expression.ops[0].bodies:
                self._gather(body, scope)
            if expression.is_temporary:
                continue
            own = set(expression.ops)
            results = (var for op in expression.ops for var in op.outputs)
            scope += [var for var in results if self.is_unused(var) or not own.issuperset(self.readers[var])]
        for frames in range(max((len(x.place) for x in found), default=0) - 1, 0, -1):
            for _, parts in itertools.groupby(found, functools.partial(_call_around, frames)):
                self._add_call(list(parts), frames)

    def _add_call(self, parts: list[Expression], frames: int) -> None:
        """Join the expressions that share their outermost frames, unless a call further in has them all."""
        first, ops = parts[0], [op for part in parts for op in part.ops]
        is_known = len(parts) == 1 or any(len(call.ops) == len(ops) for call in first.calls)
        near = [part for part in parts if len(part.calls) < _CALL_LEVELS]
        if near and not is_known and not any(op.bodies for op in ops):
            self._calls.append(
                Expression(ops, first._scope, first._visible, len(first.place) - frames, self._given)
            )
            for part in near:
                part.calls.append(self._calls[-1])


def _call_around(frames: int, expression: Expression) -> object:
    return expression.place[-frames:] if len(expression.place) > frames else expression


def _place_of(op: Op) -> tuple[Hashable, ...]:
    return tuple((line.file, line.line, line.offset) for line in op.stack)
