"""Following through a jaxpr which values can differ by device, and so which collectives can.

Under `check_vma=True` JAX's types say much the same. But `pmap` and `check_vma=False` have no such types,
and a value that is merely cast to varying is still equal everywhere.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from ..programs.jax_internals import called, manual_axes, opened, scan_counts, sub_programs
from ..programs.source import source_of
from .primitives import is_collective, is_levelling, issued_by, label, named_axes
from .schedules import Schedule, agree, choice, loop, over, rows, side_by_side

# What comes from the host, or from a mutable array, can be anything.
_UNKNOWABLE = ("freeze", "get", "io_callback", "swap")
_FILLING = ("broadcast_in_dim", "empty", "empty2")


@dataclasses.dataclass(frozen=True)
class Spread:
    """How a value can differ among devices.

    It can differ along the mesh `axes`. `repeats` has each (dimension, axis) along which a `shard_map` has
    joined equal shards, so that the next one splits them into equal shards again. That is how a predicate
    reaches the backward pass. A constant array is a `filler`, which a branch returns in place of another
    branch's residual.
    """

    axes: frozenset[str] = frozenset()
    repeats: frozenset[tuple[int, str]] = frozenset()
    filler: bool = False

    def __or__(self, other: "Spread") -> "Spread":
        if self.filler or other.filler:
            return other.along(self.axes) if self.filler else self.along(other.axes)
        return Spread(self.axes | other.axes, self.repeats & other.repeats)

    def along(self, axes: Iterable[str]) -> "Spread":
        return dataclasses.replace(self, axes=self.axes.union(axes))


Result = tuple[list[Spread], Schedule]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A program's collectives, and a description of each place where devices can part ways."""

    schedule: Schedule
    faults: tuple[str, ...]
    has_abstract_mesh: bool


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where the walk is. `faults` and `meshes` are shared by the whole walk."""

    faults: dict[int, str]
    meshes: list[Any]
    callers: tuple[Any, ...] = ()
    manual: frozenset[str] = frozenset()

    def place(self) -> str | None:
        source = source_of(self.callers[-1], self.callers[:-1])
        return str(source) if source else None


def analyse(jaxpr: Any) -> Analysis:
    """Analyse a whole program, whose arguments are global arrays."""
    scope = _Scope({}, [])
    _, schedule = _walk(jaxpr, [Spread()] * len(opened(jaxpr)[0].invars), scope)
    is_abstract = any(isinstance(mesh, jax.sharding.AbstractMesh) for mesh in scope.meshes)
    return Analysis(schedule, tuple(dict.fromkeys(scope.faults.values())), is_abstract)


def _walk(program: Any, inputs: Sequence[Spread], scope: _Scope) -> Result:
    jaxpr = opened(program)[0]
    known = {id(var): spread for var, spread in zip(jaxpr.invars, inputs, strict=True)}

    def read(variables: Iterable[Any]) -> list[Spread]:
        return [known.get(id(var), Spread()) for var in variables]

    schedule: list[Any] = []
    for eqn in jaxpr.eqns:
        rule = _RULES.get(eqn.primitive.name, _other)
        outputs, issued = rule(
            eqn, read(eqn.invars), dataclasses.replace(scope, callers=(*scope.callers, eqn))
        )
        known.update(zip(map(id, eqn.outvars), outputs, strict=True))
        schedule += issued
    return read(jaxpr.outvars), tuple(schedule)


def _other(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    name, axes = eqn.primitive.name, named_axes(eqn)
    if call := called(eqn):
        program, taken = call
        operands = inputs[taken] if isinstance(taken, slice) else [inputs[i] for i in taken]
        return _walk(program, operands, scope)
    mixed = Spread(frozenset().union(*(spread.axes for spread in inputs)))
    if programs := sub_programs(eqn):
        # We do not know how this operation calls its programs, so any input can reach any of theirs.
        results = [_walk(program, [mixed] * len(program.invars), scope) for program in programs]
        mixed = mixed.along(axis for outputs, _ in results for spread in outputs for axis in spread.axes)
        return [mixed] * len(eqn.outvars), tuple(item for _, schedule in results for item in schedule)
    if is_collective(eqn):
        if not is_levelling(eqn):
            mixed = mixed.along(axes)
        elif eqn.params.get("axis_index_groups") is None:
            mixed = Spread(mixed.axes.difference(axes))
        return [mixed] * len(eqn.outvars), issued_by(eqn, scope.place())
    if name in _FILLING and all(
        s.filler or hasattr(v, "val") for s, v in zip(inputs, eqn.invars, strict=True)
    ):
        return [Spread(mixed.axes, filler=True)], ()
    added = axes if name == "axis_index" else scope.manual if name in _UNKNOWABLE else ()
    return [mixed.along(added)] * len(eqn.outvars), ()


def _shard_map(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    manual = frozenset(map(label, manual_axes(eqn.params)))
    scope.meshes.append(eqn.params["mesh"])

    def cuts(spec: Any) -> set[tuple[int, str]]:
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        named = {(index, label(axis)) for index, entry in enumerate(entries) for axis in entry}
        return {(index, axis) for index, axis in named if axis in manual}

    shards = [
        Spread(spread.axes.union(axis for _, axis in cuts(spec) - spread.repeats))
        for spread, spec in zip(inputs, eqn.params["in_specs"], strict=True)
    ]
    outputs, schedule = _walk(
        eqn.params["jaxpr"], shards, dataclasses.replace(scope, manual=scope.manual | manual)
    )
    # With check_vma=False, an output that is declared replicated need not be, and goes on differing.
    return [
        Spread(
            spread.axes.difference(axis for _, axis in cuts(spec)),
            frozenset(cut for cut in cuts(spec) if cut[1] not in spread.axes),
        )
        for spread, spec in zip(outputs, eqn.params["out_specs"], strict=True)
    ], schedule


def _pmap(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    """`pmap` where it is not built on `shard_map`."""
    axis = label(eqn.params["axis_name"])
    shards = [
        s if at is None else s.along([axis]) for s, at in zip(inputs, eqn.params["in_axes"], strict=True)
    ]
    outputs, schedule = _walk(
        eqn.params["call_jaxpr"], shards, dataclasses.replace(scope, manual=scope.manual | {axis})
    )
    return [Spread(spread.axes - {axis}) for spread in outputs], schedule


def _cond(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    axes = inputs[0].axes
    outputs, schedules = zip(*(_walk(b, inputs[1:], scope) for b in eqn.params["branches"]), strict=True)
    # Devices that meet in a collective along other axes alone have taken the same branch.
    first, *others = (over(schedule, axes) for schedule in schedules)
    for index, other in enumerate(others, 1):
        if not agree(first, other):
            titles = (
                ("branch 0", f"branch {index}") if others[1:] else ("branch 0 (false)", "branch 1 (true)")
            )
            scope.faults[id(eqn)] = (
                f"The branches differ, and the predicate can differ along {_listed(axes)}:\n"
                f"  {scope.place() or 'a cond'}\n{side_by_side(titles, first, other)}\n"
                "Move the collectives out of the branches, or have the devices agree on the predicate "
                "first, with jax.lax.pmax or psum."
            )
            break
    joined = [functools.reduce(Spread.__or__, each).along(axes) for each in zip(*outputs, strict=True)]
    return joined, choice(schedules)


def _while(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    tested, fixed = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
    carry = inputs[fixed:]
    while True:
        (predicate,), in_test = _walk(eqn.params["cond_jaxpr"], inputs[:tested] + carry, scope)
        outputs, in_body = _walk(eqn.params["body_jaxpr"], inputs[tested:fixed] + carry, scope)
        before, carry = carry, [old | new for old, new in zip(carry, outputs, strict=True)]
        if carry == before:
            break
    if exposed := over(in_test + in_body, predicate.axes):
        first = next(row for row in rows(exposed) if row.axes)
        scope.faults[id(eqn)] = (
            f"A loop holds a collective, and its predicate can differ along {_listed(predicate.axes)}:\n"
            f"  {scope.place() or 'a while_loop'}\nA device that goes round once more waits alone in "
            f"{first.text}\n  {first.place or 'in the loop'}\n"
            "Have the devices agree on the predicate, with jax.lax.pmax or psum."
        )
    return [spread.along(predicate.axes) for spread in carry], in_test + loop(in_body + in_test, None)


def _scan(eqn: Any, inputs: list[Spread], scope: _Scope) -> Result:
    fixed, carried = scan_counts(eqn)
    carry = inputs[fixed : fixed + carried]
    while True:
        outputs, body = _walk(eqn.params["jaxpr"], inputs[:fixed] + carry + inputs[fixed + carried :], scope)
        before, carry = carry, [old | new for old, new in zip(carry, outputs[:carried], strict=True)]
        if carry == before:
            return carry + outputs[carried:], loop(body, eqn.params["length"])


def _listed(axes: frozenset[str]) -> str:
    return f"mesh {'axes' if len(axes) > 1 else 'axis'} {', '.join(map(repr, sorted(axes)))}"


_RULES: dict[str, Callable[[Any, list[Spread], _Scope], Result]] = {
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
    "xla_pmap": _pmap,
}
