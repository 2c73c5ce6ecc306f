"""The ways to change a program. Each returns a new one, and leaves the old one as it is."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..comparison.trees import Path
from .dataflow import needed_ops
from .jaxprs import from_jaxpr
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
        cuts[wanted] = with_outputs(program, outputs)
    return cuts[wanted]


def with_outputs(program: Program, outputs: Mapping[Path, Var]) -> Program:
    """Have a program return other values of its block, and drop what those do not need."""
    ops = needed_ops(program.block.ops, outputs.values())
    read = {*outputs.values(), *(var for op in ops for var in op.reads)}
    inputs = {
        var: value
        for position, (var, value) in enumerate(zip(program.block.inputs, program.inputs, strict=True))
        if position < program.arguments or var in read
    }
    names = {path: program.names.get(path, "") for path in outputs}
    return _with_block(program, inputs, ops, [*outputs.values()], names)


def set_constants(program: Program, values: Mapping[Var, Any]) -> Program:
    """Give constants other values. They become inputs, so that one compilation serves every value."""
    if not values:
        return program
    inputs = dict(zip(program.block.inputs, program.inputs, strict=True)) | dict(values)
    return _with_block(program, inputs, program.block.ops, program.block.outputs, program.names)


def replace_ops(program: Program, replacements: Mapping[Op, Sequence[Op]]) -> Program:
    """Put other operations in the place of some. A block that holds none of them stays the same object."""

    def edit(block: Block) -> Block:
        ops = [new for op in block.ops for new in replacements.get(op) or [with_edited_bodies(op)]]
        return block if ops == block.ops else Block(block.inputs, ops, block.outputs)

    def with_edited_bodies(op: Op) -> Op:
        bodies = tuple(map(edit, op.bodies))
        return op if bodies == op.bodies else dataclasses.replace(op, bodies=bodies)

    return dataclasses.replace(program, block=edit(program.block), unroll=None) if replacements else program


def ops_of(
    function: Callable[..., Any], inputs: Sequence[Var], output: Var, like: Op, *settings: Hashable
) -> list[Op]:
    """Return operations that compute `output` as `function(*inputs, *settings)`, at the line of `like`.

    Raises whatever JAX raises if the function does not take such values.
    """
    with like.primitive.context():
        types = tuple(var.type for var in inputs)
        block = _traced(function, types, settings, output.dtype, like.primitive)
    names = dict(zip(block.inputs, inputs, strict=True)) | {block.outputs[0]: output}
    for var in (var for op in block.ops for var in op.outputs if var not in names):
        names[var] = dataclasses.replace(var)
    return [
        dataclasses.replace(
            like,
            name=op.name,
            params=op.params,
            primitive=op.primitive,
            inputs=[names.get(var) or dataclasses.replace(var) for var in op.inputs],
            outputs=[names[var] for var in op.outputs],
        )
        for op in block.ops
    ]


@functools.lru_cache(maxsize=1024)
def _traced(
    function: Callable[..., Any], types: Hashable, settings: Any, dtype: Any, context: Primitive
) -> Block:
    """Trace a function. Its last operation is a copy, so that the result is never one of the inputs."""
    copied = lambda *xs: jnp.copy(function(*xs, *settings)).astype(dtype)
    return from_jaxpr(jax.make_jaxpr(copied)(*types))[0]  # type: ignore[misc]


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
    return replace_ops(program, {op: [dataclasses.replace(op, primitive=wrap(op.primitive))] for op in ops})


def _with_block(
    program: Program, inputs: Mapping[Var, Any], ops: list[Op], outputs: list[Var], names: dict[Path, str]
) -> Program:
    block = Block([*inputs], ops, outputs)
    return dataclasses.replace(program, block=block, inputs=[*inputs.values()], names=names, unroll=None)
