"""Following through a program which values can differ by device, and so which collectives can.

Under `check_vma=True` JAX's types say much the same. But `pmap` and `check_vma=False` have no such types,
and a value that is merely cast to varying is still equal everywhere.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from ..programs.program import Block, Op, Var
from .operands import Lineage, lineages
from .schedules import (
    Collective,
    Schedule,
    agree,
    along_axes,
    choice,
    describe_crossing,
    loop,
    rows,
    side_by_side,
)

# These name an axis but send nothing, as do the casts whose names end in "_cast".
_LOCAL = ("axis_index", "pcast", "pvary")
_REPLICATING = ("all_gather", "pbroadcast", "pmax", "pmin", "psum")
_OPTIONS = (
    "all_gather_dimension",
    "axis_index_groups",
    "concat_axis",
    "perm",
    "scatter_dimension",
    "source",
    "split_axis",
)
# What comes from the host, or from a mutable array, can be anything.
_UNKNOWABLE = ("freeze", "get", "io_callback", "swap")
_FILLING = ("broadcast_in_dim", "empty", "empty2")


@dataclasses.dataclass(frozen=True)
class Variation:
    """How a value can differ among devices.

    It can differ along the mesh `axes`. `repeats` has each (dimension, axis) along which a `shard_map` has
    joined equal shards, so that the next one splits them into equal shards again. That is how a predicate
    reaches the backward pass. A constant array is a `filler`, which a branch returns in place of another
    branch's residual.
    """

    axes: frozenset[str] = frozenset()
    repeats: frozenset[tuple[int, str]] = frozenset()
    filler: bool = False

    def __or__(self, other: "Variation") -> "Variation":
        if self.filler or other.filler:
            return other.along(self.axes) if self.filler else self.along(other.axes)
        return Variation(self.axes | other.axes, self.repeats & other.repeats)

    def along(self, axes: Iterable[str]) -> "Variation":
        return dataclasses.replace(self, axes=self.axes.union(axes))


Result = tuple[list[Variation], Schedule]


@dataclasses.dataclass(frozen=True)
class Analysis:
    """A program's collectives, and a description of each place where devices can part ways."""

    schedule: Schedule
    faults: tuple[str, ...]
    has_abstract_mesh: bool


@dataclasses.dataclass(frozen=True)
class _Scope:
    """Where the walk is: inside the `manual` mesh axes. The other fields are shared by the whole walk."""

    known: dict[Var, Variation]
    faults: dict[Op, str]
    lineages: dict[Var, Lineage]
    manual: frozenset[str] = frozenset()


def analyse(block: Block, constants: Sequence[Any]) -> Analysis:
    """Analyse a whole program, whose arguments and `constants` are global arrays."""
    scope = _Scope({}, {}, lineages(block, constants))
    _, schedule = _walk(block, [Variation()] * len(block.inputs), scope)
    is_abstract = any(isinstance(op.params.get("mesh"), jax.sharding.AbstractMesh) for op in block.walk())
    return Analysis(schedule, tuple(dict.fromkeys(scope.faults.values())), is_abstract)


def _walk(block: Block, inputs: Sequence[Variation], scope: _Scope) -> Result:
    def read(variables: Iterable[Var]) -> list[Variation]:
        return [scope.known.get(var, Variation()) for var in variables]

    scope.known.update(zip(block.inputs, inputs, strict=True))
    schedule: list[Any] = []
    for op in block.ops:
        outputs, issued = _WALKS.get(op.name, _other)(op, read(op.inputs), scope)
        scope.known.update(zip(op.outputs, outputs, strict=True))
        schedule += issued
    return read(block.outputs), tuple(schedule)


def _other(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    axes, count = _named_axes(op), len(op.outputs)
    mixed = Variation(frozenset().union(*(variation.axes for variation in inputs)))
    if op.hidden:
        # We do not know how this operation calls its programs, so any input can reach any of theirs.
        results = [_walk(block, [mixed] * len(block.inputs), scope) for block in op.hidden]
        mixed = mixed.along(
            axis for outputs, _ in results for variation in outputs for axis in variation.axes
        )
        return [mixed] * count, tuple(item for _, schedule in results for item in schedule)
    if _is_collective(op):
        if not _is_replicating(op):
            mixed = mixed.along(axes)
        elif op.params.get("axis_index_groups") is None:
            mixed = Variation(mixed.axes.difference(axes))
        return [mixed] * count, _collectives_of(op, scope)
    are_constants = (s.filler or var.literal is not None for s, var in zip(inputs, op.inputs, strict=True))
    if op.name in _FILLING and all(are_constants):
        return [Variation(mixed.axes, filler=True)], ()
    added = axes if op.name == "axis_index" else scope.manual if op.name in _UNKNOWABLE else ()
    return [mixed.along(added)] * count, ()


def _shard_map(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    manual = frozenset(map(_label, op.params["axis_names"]))

    def cuts(spec: Any) -> set[tuple[int, str]]:
        entries = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        named = {(index, _label(axis)) for index, entry in enumerate(entries) for axis in entry}
        return {(index, axis) for index, axis in named if axis in manual}

    shards = [
        Variation(variation.axes.union(axis for _, axis in cuts(spec) - variation.repeats))
        for variation, spec in zip(inputs, op.params["in_specs"], strict=True)
    ]
    outputs, schedule = _walk(op.bodies[0], shards, dataclasses.replace(scope, manual=scope.manual | manual))
    # With check_vma=False, an output that is declared replicated need not be, and goes on differing.
    return [
        Variation(
            variation.axes.difference(axis for _, axis in cuts(spec)),
            frozenset(cut for cut in cuts(spec) if cut[1] not in variation.axes),
        )
        for variation, spec in zip(outputs, op.params["out_specs"], strict=True)
    ], schedule


def _pmap(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    """Analyse a `pmap`, in versions of JAX that do not build it on `shard_map`."""
    axis = _label(op.params["axis_name"])
    shards = [
        s if at is None else s.along([axis]) for s, at in zip(inputs, op.params["in_axes"], strict=True)
    ]
    outputs, schedule = _walk(op.hidden[0], shards, dataclasses.replace(scope, manual=scope.manual | {axis}))
    return [Variation(variation.axes - {axis}) for variation in outputs], schedule


def _cond(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    axes = inputs[0].axes
    outputs, schedules = zip(*(_walk(branch, [], scope) for branch in op.bodies), strict=True)
    # Devices that meet in a collective along other axes alone have taken the same branch.
    first, *others = (along_axes(schedule, axes) for schedule in schedules)
    for index, other in enumerate(others, 1):
        titles = ("branch 0", f"branch {index}") if others[1:] else ("branch 0 (false)", "branch 1 (true)")
        describe = describe_crossing if agree(first, other) else side_by_side
        if difference := describe(titles, first, other):
            scope.faults[op] = (
                f"The branches differ, and the predicate can differ along {_format_axes(axes)}:\n"
                f"  {_place(op) or 'a cond'}\n{difference}\n"
                "Move the collectives out of the branches, or have the devices agree on the predicate "
                "first, with jax.lax.pmax or psum."
            )
            break
    joined = [functools.reduce(Variation.__or__, each).along(axes) for each in zip(*outputs, strict=True)]
    return joined, choice(schedules)


def _while(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    carry = inputs
    while True:
        (predicate,), in_test = _walk(op.bodies[0], carry, scope)
        outputs, in_body = _walk(op.bodies[1], carry, scope)
        before, carry = carry, [old | new for old, new in zip(carry, outputs, strict=True)]
        if carry == before:
            break
    if exposed := along_axes(in_test + in_body, predicate.axes):
        first = next(row for row in rows(exposed) if row.axes)
        scope.faults[op] = (
            f"A loop holds a collective, and its predicate can differ along {_format_axes(predicate.axes)}:\n"
            f"  {_place(op) or 'a while_loop'}\nA device that goes round once more waits alone in "
            f"{first.text}\n  {first.place or 'in the loop'}\n"
            "Have the devices agree on the predicate, with jax.lax.pmax or psum."
        )
    return [variation.along(predicate.axes) for variation in carry], in_test + loop(in_body + in_test, None)


def _scan(op: Op, inputs: list[Variation], scope: _Scope) -> Result:
    carried = op.carried
    carry = inputs[:carried]
    while True:
        outputs, body = _walk(op.bodies[0], carry + inputs[carried:], scope)
        before, carry = carry, [old | new for old, new in zip(carry, outputs[:carried], strict=True)]
        if carry == before:
            return carry + outputs[carried:], loop(body, op.params["length"])


def _named_axes(op: Op) -> tuple[str, ...]:
    """Return the mesh axes that an operation names. Axes given by number belong to the array."""
    axes = op.params.get("axis_name", op.params.get("axes"))
    axes = axes if isinstance(axes, tuple | list | frozenset) else (axes,)
    return tuple(_label(axis) for axis in axes if axis is not None and not isinstance(axis, numbers.Integral))


def _label(axis: object) -> str:
    return axis if isinstance(axis, str) else repr(axis)


def _is_collective(op: Op) -> bool:
    """Return whether an operation communicates.

    An unknown primitive that names an axis counts, so that a new collective is never missed.
    """
    name = op.name
    return bool(_named_axes(op)) and name not in _LOCAL and not name.endswith("_cast")


def _is_replicating(op: Op) -> bool:
    """Return whether all devices in a group hold the same value after this collective."""
    return bool(op.name.removeprefix("unreduced_").startswith(_REPLICATING))


def _collectives_of(op: Op, scope: _Scope) -> Schedule:
    """Return one collective for each operand, since JAX versions differ on whether a tree takes one
    operation.
    """
    kind, axes = op.name.removesuffix("_invariant"), _named_axes(op)
    options = "".join(f" {key}={op.params[key]}" for key in _OPTIONS if op.params.get(key) is not None)
    # A reduction is the same whatever the order of its axes; a gather or an exchange is not.
    names = ",".join(sorted(axes) if kind in ("pmax", "pmin", "psum") else axes)
    return tuple(
        Collective(
            f"{kind} over {names}: {var.dtype}[{','.join(map(str, var.shape))}]{options}",
            _place(op),
            frozenset(axes),
            scope.lineages.get(var, Lineage()).labels,
        )
        for var in op.inputs
    )


def _place(op: Op) -> str | None:
    return str(op.source) if op.source else None


def _format_axes(axes: frozenset[str]) -> str:
    return f"mesh {'axes' if len(axes) > 1 else 'axis'} {', '.join(map(repr, sorted(axes)))}"


_WALKS: dict[str, Callable[[Op, list[Variation], _Scope], Result]] = {
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
    "xla_pmap": _pmap,
}
