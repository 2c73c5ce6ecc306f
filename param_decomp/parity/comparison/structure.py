"""Whether two trees agree in all but their arrays: containers, static fields and other objects."""

import dataclasses
import enum
import functools
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..reports.report import LeafReport
from .trees import Leaves, Path, open_node, static_data

_PLAIN = (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)


def container_faults(
    actual: Leaves, expected: Leaves, actual_leaves: Leaves, expected_leaves: Leaves
) -> list[LeafReport]:
    """Differences between two trees' containers, as `flatten` collects them, that no leaf would show."""
    faults = []
    for path, (name, wanted) in expected.items():
        if path in actual:
            problems = _differences(actual[path].value, wanted)
        elif path in actual_leaves or (_is_empty(wanted) and _has_parent(path, actual)):
            found = _kind(actual_leaves[path].value) if path in actual_leaves else "nothing"
            problems = [f"structure: {found}, expected {_kind(wanted)}"]
        else:
            continue
        if problems:
            faults.append(LeafReport.broken(path, name, *problems))
    for path, (name, found) in actual.items():
        is_extra = path not in expected and _is_empty(found) and _has_parent(path, expected)
        if is_extra or path in expected_leaves:
            wanted = _kind(expected_leaves[path].value) if path in expected_leaves else "nothing"
            faults.append(LeafReport.broken(path, name, f"structure: {_kind(found)}, expected {wanted}"))
    return faults


def _differences(actual: Any, expected: Any) -> list[str]:
    if type(actual) is type(expected) and type(actual) in (dict, list, tuple):
        return []
    if _kind(actual) != _kind(expected):
        return [f"structure: {_kind(actual)}, expected {_kind(expected)}"]
    if isinstance(expected, Mapping):
        return []
    if (data := static_data(actual)) is not None and are_same(data, static_data(expected)):
        return []
    found, wanted = _static_fields(actual), _static_fields(expected)
    return [
        f"structure: static field {key} is {found[key]!r}, expected {value!r}"
        for key, value in wanted.items()
        if key in found and found[key] != value and repr(found[key]) != repr(value)
    ]


def _static_fields(node: Any) -> dict[str, Any]:
    """The fields that are not children. Functions are left out, since a rewrite is meant to change them."""
    opened = open_node(node)
    children = {key for key, _, _ in opened.children} if opened else set()
    if dataclasses.is_dataclass(node):
        fields = {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    else:
        data = static_data(node)
        auxiliary = {"(auxiliary data)": data[1]} if data else {}
        fields = auxiliary | getattr(node, "__dict__", {})
    return {k: v for k, v in fields.items() if k not in children and k[:1] != "_" and _is_plain(v)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _is_plain(list(value.items()))
    if isinstance(value, tuple | list | frozenset):
        return all(map(_is_plain, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return all(_is_plain(getattr(value, field.name, None)) for field in dataclasses.fields(value))
    is_dtype = isinstance(value, type) and (issubclass(value, np.generic) or type(value) is type(jnp.float32))
    return value is None or is_dtype or isinstance(value, _PLAIN)


def _kind(node: Any) -> str:
    if node is None:
        return "None"
    if isinstance(node, np.ndarray | jax.Array):
        return "an array"
    return "a dict" if isinstance(node, Mapping) else f"a {type(node).__name__}"


def _is_empty(node: Any) -> bool:
    opened = open_node(node)
    return opened is not None and not opened.children


def _has_parent(path: Path, containers: Leaves) -> bool:
    return not path or path[:-1] in containers


def are_same(one: Any, other: Any) -> bool:
    """As `==`, but two builds of one `lambda` or `partial` are the same if what they hold is."""
    try:
        return _are_same(one, other)
    except Exception:  # This runs the user's own __eq__, which may raise anything.
        return False


def _are_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if type(one) is type(other):
        if isinstance(one, tuple | list):
            return len(one) == len(other) and all(map(_are_same, one, other))
        if isinstance(one, dict):
            return one.keys() == other.keys() and all(_are_same(one[key], other[key]) for key in one)
        if isinstance(one, np.ndarray | jax.Array):
            return one.dtype == other.dtype and np.array_equal(one, other)
        if isinstance(one, functools.partial):
            return _are_same(*((f.func, f.args, f.keywords) for f in (one, other)))
        if isinstance(one, types.MethodType):
            return _are_same(*((f.__func__, f.__self__) for f in (one, other)))
        if isinstance(one, types.FunctionType):
            return one.__code__ is other.__code__ and _are_same(_held(one), _held(other))
    equal = one == other
    return equal is True or equal is np.True_


def _held(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, cells]
