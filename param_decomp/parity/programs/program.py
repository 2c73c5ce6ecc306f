"""A jaxpr in one form for every JAX version: calls inlined, dead code dropped, every variable unique."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Literal

from . import jax_internals as versions
from .repeats import Rolled, rolled
from .source import Source, stack_of


@dataclasses.dataclass(eq=False)
class Var:
    """One value of the program. `literal` is its value, if that is written into the program."""

    aval: Any
    literal: Any = None

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Op:
    """One operation. The `bodies` of control flow may read any variable of the blocks around them.

    | name      | inputs            | bodies                                    |
    | scan      | carry, then xs    | (carry, x) -> (carry, y)                  |
    | while     | carry             | carry -> predicate, then carry -> carry   |
    | cond      | index             | () -> outputs, for each branch            |
    | shard_map | operands          | shards -> shards                          |
    """

    eqn: Any
    callers: tuple[Any, ...]
    inputs: list[Var]
    outputs: list[Var]
    bodies: tuple["Block", ...] = ()
    carried: int = 0

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params  # type: ignore[no-any-return]

    @functools.cached_property
    def reads(self) -> list[Var]:
        """The inputs, and what the bodies read from outside."""
        return [*self.inputs, *(var for body in self.bodies for var in body.free)]

    @functools.cached_property
    def stack(self) -> list[Source]:
        """The user's lines that led here, innermost first."""
        return stack_of(self.eqn, self.callers)

    @property
    def source(self) -> Source | None:
        return self.stack[0] if self.stack else None

    @property
    def scope(self) -> str:
        """The `jax.named_scope`s and transformations around the operation."""
        names = (str(eqn.source_info.name_stack) for eqn in (*self.callers, self.eqn))
        return "/".join(name for name in names if name)

    @property
    def is_backward(self) -> bool:
        """Whether the operation belongs to a backward pass."""
        return "transpose(" in self.scope


@dataclasses.dataclass(eq=False)
class Block:
    """A straight run of operations."""

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]

    @functools.cached_property
    def free(self) -> list[Var]:
        """The variables that this block reads from the blocks around it."""
        own = {*self.inputs, *(var for op in self.ops for var in op.outputs)}
        read = dict.fromkeys([*(var for op in self.ops for var in op.reads), *self.outputs])
        return [var for var in read if var not in own and var.literal is None]

    @functools.cached_property
    def last_reads(self) -> dict[Op, list[Var]]:
        """For each operation, the block's own results that nothing needs after it."""
        last = {var: op for op in self.ops for var in op.outputs}
        last |= {var: op for op in self.ops for var in op.reads if var in last}
        done: dict[Op, list[Var]] = {op: [] for op in self.ops}
        for var in last.keys() - set(self.outputs):
            done[last[var]].append(var)
        return done

    def walk(self) -> Iterator[Op]:
        """Every operation in program order, those inside control flow too."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()


def from_jaxpr(jaxpr: Any, *, roll: bool = False) -> tuple[Block, list[Any]]:
    """The block for a traced function, and its constants, which are inputs after the function's own.

    With `roll`, a chain of calls of one jitted function becomes a scan.
    """
    constants: dict[int, tuple[Var, Any]] = {}

    def block(jaxpr: Any, given: Sequence[Var], callers: tuple[Any, ...]) -> Block:
        inputs = [Var(var.aval) for var in versions.opened(jaxpr)[0].invars[len(given) :]]
        ops: list[Op] = []
        outputs = inline(jaxpr, [*given, *inputs], callers, ops)
        return Block(inputs, _needed(ops, outputs), outputs)

    def inline(closed: Any, given: Sequence[Var], callers: tuple[Any, ...], ops: list[Op]) -> list[Var]:
        jaxpr, values = versions.opened(closed)
        names = dict(zip(jaxpr.invars, given, strict=True))
        for var, value in zip(jaxpr.constvars, values, strict=True):
            names[var] = constants.setdefault(id(value), (Var(var.aval), value))[0]

        def read(atom: Any) -> Var:
            return Var(atom.aval, atom.val) if isinstance(atom, Literal) else names[atom]

        for eqn in rolled(jaxpr) if roll and not callers else jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            if isinstance(eqn, Rolled):
                results = inline(eqn.jaxpr, operands, callers, ops)
            elif call := versions.called(eqn):
                body, taken = call
                taking = operands[taken] if isinstance(taken, slice) else [operands[i] for i in taken]
                results = inline(body, taking, (*callers, eqn), ops)
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                ops.append(operation(eqn, callers, operands, results))
            names.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def operation(eqn: Any, callers: tuple[Any, ...], operands: list[Var], results: list[Var]) -> Op:
        make = functools.partial(Op, eqn, callers, outputs=results)
        inner, params = (*callers, eqn), eqn.params
        match eqn.primitive.name:
            case "scan":
                fixed, carried = versions.scan_counts(eqn)
                body = block(params["jaxpr"], operands[:fixed], inner)
                return make(operands[fixed:], bodies=(body,), carried=carried)
            case "while":
                split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                test = block(params["cond_jaxpr"], operands[:split], inner)
                body = block(params["body_jaxpr"], operands[split:end], inner)
                return make(operands[end:], bodies=(test, body), carried=len(results))
            case "cond":
                branches = tuple(block(branch, operands[1:], inner) for branch in params["branches"])
                return make(operands[:1], bodies=branches)
            case "shard_map":
                return make(operands, bodies=(block(params["jaxpr"], [], inner),))
        return make(operands)

    top = block(jaxpr, [], ())
    used = set(top.free)
    kept = [(var, value) for var, value in constants.values() if var in used]
    return Block([*top.inputs, *(var for var, _ in kept)], top.ops, top.outputs), [value for _, value in kept]


def signature(block: Block) -> Hashable:
    """Equal for blocks that compute the same function, so that one compilation can serve both."""
    numbers: dict[Var, int] = {}

    def var(each: Var) -> Hashable:
        if each.literal is not None:
            return each.aval, np.asarray(each.literal).tobytes()
        return each.aval, numbers.setdefault(each, len(numbers))

    def op(each: Op) -> Hashable:
        params = [(k, v) for k, v in each.params.items() if not (each.bodies and _names_a_body(k))]
        inputs, outputs = tuple(map(var, each.inputs)), tuple(map(var, each.outputs))
        return each.name, tuple(params), repr(each.eqn.ctx), inputs, tuple(map(whole, each.bodies)), outputs

    def whole(each: Block) -> Hashable:
        return tuple(map(var, each.inputs)), tuple(map(op, each.ops)), tuple(map(var, each.outputs))

    return whole(block)


def _names_a_body(parameter: str) -> bool:
    return parameter.endswith("jaxpr") or parameter in ("branches", "ft_in", "ft_out")


def _needed(ops: list[Op], outputs: list[Var]) -> list[Op]:
    live, kept = set(outputs), []
    for op in reversed(ops):
        if _writes_a_ref(op) or not live.isdisjoint(op.outputs):
            live.update(op.reads)
            kept.append(op)
    return kept[::-1]


def _writes_a_ref(op: Op) -> bool:
    """Other effects (prints, logging callbacks) change no value, and are not repeated."""
    return any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in op.eqn.effects)
