"""Labels that tell the operands of collectives apart, and that are equal across the ranks' programs."""

import functools
import operator
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..programs.program import Block, Op, Var


class Lineage(NamedTuple):
    """How a value is computed. `arguments` has a bit for each argument that it depends on.

    `expression` is a hash of all its operations and constants. It is 0 for what is made of zeros and ones
    alone: those are how a rank says whether it contributes, so they tell no two values apart.
    """

    arguments: int = 0
    expression: int = 0

    @property
    def labels(self) -> frozenset[Hashable]:
        return frozenset(label for label in zip(self._fields, self, strict=True) if label[1])


def lineages(block: Block, constants: Sequence[Any]) -> dict[Var, Lineage]:
    """Follow every value of a program, whose last inputs are the `constants` that it closes over."""
    known: dict[Var, Lineage] = {}
    arguments = [Lineage(1 << n, hash(("argument", n))) for n in range(len(block.inputs) - len(constants))]
    _follow(block, [*arguments, *map(_of_constant, constants)], known)
    return known


def _of_constant(value: Any) -> Lineage:
    # To read an array that spans processes is a collective, which the other ranks may not join.
    is_readable = getattr(value, "is_fully_addressable", True)
    if not is_readable or not isinstance(getattr(value, "dtype", np.dtype(float)), np.dtype):
        return Lineage()
    try:
        host = np.asarray(value)
    except (TypeError, RuntimeError):  # A tracer or a deleted array has no values.
        return Lineage()
    return Lineage() if ((host == 0) | (host == 1)).all() else Lineage(0, zlib.crc32(host.tobytes()))


def _follow(block: Block, inputs: Sequence[Lineage], known: dict[Var, Lineage]) -> list[Lineage]:
    def read(variables: Iterable[Var]) -> list[Lineage]:
        return [known.get(x, Lineage()) if x.literal is None else _of_constant(x.literal) for x in variables]

    known.update(zip(block.inputs, inputs, strict=True))
    for op in block.ops:
        known.update(zip(op.outputs, _of_results(op, read(op.inputs), known), strict=True))
    return read(block.outputs)


def _of_results(op: Op, inputs: list[Lineage], known: dict[Var, Lineage]) -> list[Lineage]:
    if op.name in ("shard_map", "xla_pmap"):
        return _follow((op.bodies or op.hidden)[0], inputs, known)
    if op.name == "cond":
        branches = [_follow(branch, [], known) for branch in op.bodies]
        return [_combine("cond", [*inputs, *each]) for each in zip(*branches, strict=True)]
    if op.name in ("scan", "while"):
        return _of_loop(op, inputs, known)
    if op.name == "mul" and Lineage() in inputs:
        return [max(inputs)]
    # Some versions of JAX send a whole tree in one operation.
    is_collective = "axis_name" in op.params or op.name.startswith(("psum", "pmax", "pmin"))
    if is_collective and len(inputs) == len(op.outputs):
        return [_combine(op.name, [each]) for each in inputs]
    options = repr([(key, x) for key, x in op.params.items() if isinstance(x, int | float | str | tuple)])
    for block in op.hidden:
        _follow(block, [_combine((op.name, n), inputs) for n in range(len(block.inputs))], known)
    return [_combine((op.name, options, n), inputs) for n in range(len(op.outputs))]


def _of_loop(op: Op, inputs: list[Lineage], known: dict[Var, Lineage]) -> list[Lineage]:
    """A carry keeps the expression that it starts with, and gathers the arguments of every trip."""
    carry = inputs[: op.carried]
    xs = [_combine(("row", op.params["reverse"]), [x]) for x in inputs[op.carried :]]
    while True:
        *_, outputs = (_follow(body, carry + xs, known) for body in op.bodies)
        grown = [
            Lineage(a.arguments | b.arguments, a.expression) for a, b in zip(carry, outputs, strict=False)
        ]
        if grown == carry:
            return [_combine(op.name, [x, *carry[n : n + 1]]) for n, x in enumerate(outputs)]
        carry = grown


def _combine(step: Hashable, parts: Sequence[Lineage]) -> Lineage:
    expressions = [part.expression for part in parts]
    arguments = functools.reduce(operator.or_, (part.arguments for part in parts), 0)
    return Lineage(arguments, hash((step, *expressions)) if any(expressions) else 0)
