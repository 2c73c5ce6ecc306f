"""The ways to change a program. Each returns a new one, and leaves the old one as it is."""

import dataclasses
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..comparison.trees import Path
from .dataflow import needed_ops
from .program import Block, Op, Primitive, Program, Var

# Runs are remembered by program, so the same cut of a program must be the same object.
_cuts: weakref.WeakKeyDictionary[Program, dict[frozenset[Path], Program]] = weakref.WeakKeyDictionary()


def keep_outputs(program: Program, paths: Collection[Path]) -> Program:
    """Cut a program down to some outputs, and to the operations and constants that those need."""
    wanted = frozenset(paths)
    if wanted.issuperset(program.names):
        return program
    cuts = _cuts.setdefault(program, {})
    if wanted not in cuts:
        outputs = {p: var for p, var in zip(program.names, program.block.outputs, strict=True) if p in wanted}
        ops = needed_ops(program.block.ops, outputs.values())
        read = {*outputs.values(), *(var for op in ops for var in op.reads)}
        inputs = {
            var: value
            for position, (var, value) in enumerate(zip(program.block.inputs, program.inputs, strict=True))
            if position < program.arguments or var in read
        }
        names = {path: program.names[path] for path in outputs}
        cuts[wanted] = _with_block(program, inputs, ops, [*outputs.values()], names)
    return cuts[wanted]


def set_constants(program: Program, values: Mapping[Var, Any]) -> Program:
    """Give constants other values. They become inputs, so that one compilation serves every value."""
    if not values:
        return program
    inputs = dict(zip(program.block.inputs, program.inputs, strict=True)) | dict(values)
    return _with_block(program, inputs, program.block.ops, program.block.outputs, program.names)


def snap_operands(program: Program, ops: Collection[Op], bits: int) -> Program:
    """Round the first operand of some operations to so many bits, which makes a near tie an exact one."""
    return _wrap_primitives(program, ops, lambda primitive: _SnappedOperand(primitive, bits))


def perturb_results(
    program: Program, ops: Collection[Op], factor: float = 1.0, offset: float = 0.0
) -> Program:
    """Multiply the results of some operations by a factor, and add an offset."""
    return _wrap_primitives(program, ops, lambda primitive: _PerturbedResult(primitive, factor, offset))


def round_to_float32(program: Program, ops: Collection[Op]) -> Program:
    """Have some operations round their results to float32, even in a wider run."""
    return _wrap_primitives(program, ops, _RoundedResult)


@dataclasses.dataclass(frozen=True)
class _Wrapper:
    primitive: Primitive

    def context(self) -> AbstractContextManager[Any]:
        return self.primitive.context()


@dataclasses.dataclass(frozen=True)
class _SnappedOperand(_Wrapper):
    bits: int

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        snapped = lax.reduce_precision(operands[0], jnp.finfo(operands[0].dtype).nexp, self.bits)
        return self.primitive([snapped, *operands[1:]], params)


@dataclasses.dataclass(frozen=True)
class _PerturbedResult(_Wrapper):
    factor: float
    offset: float

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        results = self.primitive(operands, params)
        return [
            x.astype(jnp.promote_types(x.dtype, jnp.float64)) * self.factor + self.offset for x in results
        ]


@dataclasses.dataclass(frozen=True)
class _RoundedResult(_Wrapper):
    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        return [lax.reduce_precision(x, 8, 23) for x in self.primitive(operands, params)]


def _wrap_primitives(
    program: Program, ops: Collection[Op], wrap: Callable[[Primitive], Primitive]
) -> Program:
    def edit(op: Op) -> Op:
        if op in ops:
            return dataclasses.replace(op, primitive=wrap(op.primitive))
        bodies = tuple(Block(body.inputs, [*map(edit, body.ops)], body.outputs) for body in op.bodies)
        return dataclasses.replace(op, bodies=bodies) if bodies else op

    if not ops:
        return program
    inputs = dict(zip(program.block.inputs, program.inputs, strict=True))
    return _with_block(program, inputs, [*map(edit, program.block.ops)], program.block.outputs, program.names)


def _with_block(
    program: Program, inputs: Mapping[Var, Any], ops: list[Op], outputs: list[Var], names: dict[Path, str]
) -> Program:
    block = Block([*inputs], ops, outputs)
    return dataclasses.replace(program, block=block, inputs=[*inputs.values()], names=names, unroll=None)
