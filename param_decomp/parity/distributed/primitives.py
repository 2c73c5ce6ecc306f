"""JAX's collective primitives: which equations communicate, and what must agree about them."""

import numbers
from typing import Any

from .schedules import Collective, Schedule

# These name an axis but send nothing, as do the casts whose names end in "_cast".
_LOCAL = ("axis_index", "pcast", "pvary")
_LEVELLING = ("all_gather", "pbroadcast", "pmax", "pmin", "psum")
_OPTIONS = (
    "all_gather_dimension",
    "axis_index_groups",
    "concat_axis",
    "perm",
    "scatter_dimension",
    "source",
    "split_axis",
)


def named_axes(eqn: Any) -> tuple[str, ...]:
    """The mesh axes that an equation names. Axes given by number belong to the array."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes"))
    axes = axes if isinstance(axes, tuple | list | frozenset) else (axes,)
    return tuple(label(axis) for axis in axes if axis is not None and not isinstance(axis, numbers.Integral))


def label(axis: object) -> str:
    return axis if isinstance(axis, str) else repr(axis)


def is_collective(eqn: Any) -> bool:
    """An unknown primitive that names an axis counts, so that a new collective is never passed over."""
    name = eqn.primitive.name
    return bool(named_axes(eqn)) and name not in _LOCAL and not name.endswith("_cast")


def is_levelling(eqn: Any) -> bool:
    """Whether all devices in a group hold the same value after this collective."""
    return bool(eqn.primitive.name.removeprefix("unreduced_").startswith(_LEVELLING))


def issued_by(eqn: Any, place: str | None) -> Schedule:
    """One collective for each operand, since JAX versions differ on whether a tree takes one equation."""
    kind, axes = eqn.primitive.name.removesuffix("_invariant"), named_axes(eqn)
    options = "".join(f" {key}={eqn.params[key]}" for key in _OPTIONS if eqn.params.get(key) is not None)
    # A reduction is the same whatever the order of its axes; a gather or an exchange is not.
    names = ",".join(sorted(axes) if kind in ("pmax", "pmin", "psum") else axes)
    types = (f"{var.aval.dtype}[{','.join(map(str, var.aval.shape))}]" for var in eqn.invars)
    return tuple(Collective(f"{kind} over {names}: {t}{options}", place, frozenset(axes)) for t in types)
