"""From a jaxpr to a `Block`: calls inlined, dead code dropped, every variable unique."""

import functools
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

import jax

from . import jax_internals
from .dataflow import needed_ops
from .jax_internals import JaxPrimitive, jaxpr_and_consts
from .program import Block, Op, Var
from .repeats import ScanEquation, roll_repeated_calls
from .source import Source, is_librarys, is_users

Definitions = Callable[[Op], Callable[..., Any] | None]
"""Gives the plain JAX function that an operation equals, where that should take its place."""


def from_jaxpr(
    jaxpr: Any, definitions: Definitions | None = None, *, roll: bool = False, keep_dead: bool = False
) -> tuple[Block, list[Any]]:
    """Convert a jaxpr to a block, and return that with its constants.

    These are inputs after the function's own.

    With `roll`, a chain of calls of one jitted function becomes a scan.
    """
    reader = _Reader(definitions, roll, keep_dead)
    top = reader.block(jaxpr, [], ())
    used = set(top.free)
    kept = [(var, value) for var, value in reader.constants.values() if var in used]
    return Block([*top.inputs, *(var for var, _ in kept)], top.ops, top.outputs), [value for _, value in kept]


class _Reader:
    """Converts jaxprs to blocks.

    In each method, `callers` are the equations around the current one, outermost first.
    """

    def __init__(self, definitions: Definitions | None, roll: bool, keep_dead: bool) -> None:
        self.definitions, self.roll, self.keep_dead = definitions, roll, keep_dead
        self.constants: dict[int, tuple[Var, Any]] = {}

    def block(self, jaxpr: Any, given: Sequence[Var], callers: tuple[Any, ...]) -> Block:
        """Convert a jaxpr whose first inputs are the `given` variables of the blocks around it."""
        inputs = [_var(var.aval) for var in jaxpr_and_consts(jaxpr)[0].invars[len(given) :]]
        ops: list[Op] = []
        outputs = self.inline(jaxpr, [*given, *inputs], callers, ops)
        # Prints and logging callbacks change no value, so they go too, and are not repeated.
        return Block(inputs, ops if self.keep_dead else needed_ops(ops, outputs), outputs)

    def inline(self, closed: Any, given: Sequence[Var], callers: tuple[Any, ...], ops: list[Op]) -> list[Var]:
        """Append a jaxpr's operations to `ops`, and return its outputs."""
        jaxpr, values = jaxpr_and_consts(closed)
        names = dict(zip(jaxpr.invars, given, strict=True))
        for var, value in zip(jaxpr.constvars, values, strict=True):
            names[var] = self.constants.setdefault(id(value), (_var(var.aval), value))[0]

        def read(atom: Any) -> Var:
            return _var(atom.aval, atom.val) if jax_internals.is_literal(atom) else names[atom]

        for eqn in roll_repeated_calls(jaxpr) if self.roll and not callers else jaxpr.eqns:
            operands = [read(atom) for atom in eqn.invars]
            names.update(zip(eqn.outvars, self.results(eqn, operands, callers, ops), strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def results(self, eqn: Any, operands: list[Var], callers: tuple[Any, ...], ops: list[Op]) -> list[Var]:
        if isinstance(eqn, ScanEquation):
            return self.inline(eqn.jaxpr, operands, callers, ops)
        if call := jax_internals.called_jaxpr(eqn):
            return self.inline(call[0], [operands[i] for i in call[1]], (*callers, eqn), ops)
        op = self.operation(eqn, operands, callers)
        if self.definitions and (function := self.definitions(op)):
            return self.inline(_defining_jaxpr(op, function), operands, (*callers, eqn), ops)
        if not op.bodies:
            hidden = jax_internals.sub_programs(eqn)
            op.hidden = tuple(self.block(jaxpr, [], (*callers, eqn)) for jaxpr in hidden)
        ops.append(op)
        return op.outputs

    def operation(self, eqn: Any, operands: list[Var], callers: tuple[Any, ...]) -> Op:
        inner, params = (*callers, eqn), eqn.params
        make = functools.partial(
            Op,
            eqn.primitive.name,
            outputs=[_var(var.aval) for var in eqn.outvars],
            primitive=JaxPrimitive.of(eqn),
            find_stack=functools.partial(_stack, inner),
            find_library_line=functools.partial(_library_line, inner),
            scope="/".join(filter(None, (str(each.source_info.name_stack) for each in inner))),
        )
        match eqn.primitive.name:
            case "scan":
                fixed, carried = jax_internals.scan_counts(eqn)
                body = self.block(params["jaxpr"], operands[:fixed], inner)
                options = {key: params[key] for key in ("length", "reverse")}
                return make(options, operands[fixed:], bodies=(body,), carried=carried)
            case "while":
                split, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
                test = self.block(params["cond_jaxpr"], operands[:split], inner)
                body = self.block(params["body_jaxpr"], operands[split:end], inner)
                return make({}, operands[end:], bodies=(test, body), carried=len(eqn.outvars))
            case "cond":
                branches = tuple(self.block(branch, operands[1:], inner) for branch in params["branches"])
                return make({"platforms": params.get("branches_platforms")}, operands[:1], bodies=branches)
            case "shard_map":
                body = self.block(params["jaxpr"], [], inner)
                return make(jax_internals.shard_map_options(eqn), operands, bodies=(body,))
            case "io_callback":  # JAX cannot batch an ordered one, and its result is what we need it for.
                return make({**params, "ordered": False}, operands)
        return make(params, operands)


def _var(aval: Any, literal: Any = None) -> Var:
    return Var(getattr(aval, "dtype", None), tuple(getattr(aval, "shape", ())), aval, literal)


def _defining_jaxpr(op: Op, function: Callable[..., Any]) -> Any:
    with op.primitive.context():
        jaxpr = jax.make_jaxpr(lambda *xs: jax.tree.leaves(function(*xs)))(*(var.type for var in op.inputs))
    found, wanted = (
        ", ".join(f"{each.dtype}{list(each.shape)}" for each in side)
        for side in (jaxpr.out_avals, op.outputs)
    )
    if found != wanted:
        raise TypeError(f"The rule for {op.name} returns {found}, but the operation returns {wanted}.")
    return jax_internals.without_refs(jaxpr)[0]


def _stack(eqns: Sequence[Any]) -> list[Source]:
    """Return the user's lines behind the last of some nested equations, innermost first."""
    lines = [line for eqn in reversed(eqns) for line in _user_lines(eqn, bounded=True)]
    return lines or _user_lines(eqns[0], bounded=False)


def _user_lines(eqn: Any, bounded: bool) -> list[Source]:
    return [Source.at(*frame) for frame in _frames(eqn, bounded) if is_users(frame[0].co_filename)]


def _library_line(eqns: Sequence[Any]) -> Source | None:
    """Return the innermost line of a library, unless one of the user's lies further in."""
    for frame in (frame for eqn in reversed(eqns) for frame in _frames(eqn, bounded=True)):
        if is_users(frame[0].co_filename):
            return None
        if is_librarys(frame[0].co_filename):
            return Source.at(*frame)
    return None


def _frames(eqn: Any, bounded: bool) -> Iterator[tuple[CodeType, int, int]]:
    """Yield the frames behind an equation, innermost first.

    With `bounded`, stop where its trace began: JAX caches a jitted function's trace, so the frames beyond may
    be those of an unrelated caller.
    """
    for frame in jax_internals.frames(eqn):
        if bounded and frame[0].co_name.startswith("trace_to_jaxpr"):
            return
        yield frame
