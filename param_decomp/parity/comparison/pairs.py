"""Matching two sides before any array is compared: leaves by path, shape and dtype, and their containers."""

import dataclasses
import enum
import functools
import inspect
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.report import LeafReport
from .host import Keys, Unreadable, to_host
from .tolerances import is_inexact
from .trees import MUTABLE_LEAVES, Leaves, Path, is_array, open_node, signature, static_data

_SCALARS = (bool, int, float, complex)
# A Python scalar may take an array's dtype if both are of one kind (bool, integer, float or complex), or if
# it is an integer and the array holds floats. Each entry is the scalar's kind and then the array's.
_PROMOTIONS = ("bb", "ii", "ff", "cc", "if")

_PLAIN = (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)
# Leaves that are not arrays and yet are results, so that a check of nothing else has compared something.
_DATA = (str, bytes, frozenset, *MUTABLE_LEAVES)


class Pair(NamedTuple):
    """Two host arrays of one shape and dtype."""

    path: Path
    name: str
    actual: np.ndarray
    expected: np.ndarray


def pairs(actual: Leaves, expected: Leaves) -> Iterator[Pair | LeafReport]:
    """Give each path a `Pair` to compare, or its verdict where there are no arrays to compare."""
    for path, (name, wanted) in expected.items():
        if path in actual:
            yield _pair(path, name, actual[path].value, wanted)
        else:
            yield LeafReport.broken(path, name, Finding(Kind.MISSING, expected=_describe(wanted)))
    for path, (name, found) in actual.items():
        if path not in expected:
            yield LeafReport.broken(path, name, Finding(Kind.EXTRA, found=_describe(found)))


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """Return a name that ignores byte order and the width of strings."""
    return {"U": "str", "T": "str", "S": "bytes"}.get(dtype.kind) or str(
        dtype if dtype.fields is not None else dtype.name
    )


def _pair(path: Path, name: str, actual: Any, expected: Any) -> Pair | LeafReport:
    side = "actual"
    try:
        actual = to_host(actual)
        side = "expected"
        expected = to_host(expected)
    except Unreadable as error:
        return LeafReport.broken(path, name, Finding(Kind.UNREADABLE, side=side, problem=str(error)))
    if isinstance(actual, Keys) and isinstance(expected, Keys):
        if actual.impl != expected.impl:
            finding = Finding(Kind.DTYPE, found=f"key<{actual.impl}>", expected=f"key<{expected.impl}>")
            return LeafReport.broken(path, name, finding)
        actual, expected = actual.data, expected.data
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        actual, expected = as_array(actual, like=expected), as_array(expected, like=actual)
        if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
            return _compare_objects(path, name, actual, expected)
    faults = []
    if actual.shape != expected.shape:
        faults.append(Finding(Kind.SHAPE, found=actual.shape, expected=expected.shape))
    if actual.dtype != expected.dtype and dtype_name(actual.dtype) != dtype_name(expected.dtype):
        faults.append(
            Finding(Kind.DTYPE, found=dtype_name(actual.dtype), expected=dtype_name(expected.dtype))
        )
    if faults:
        return LeafReport.broken(path, name, *faults)
    if expected.dtype.kind == "O" and any(map(is_array, (*actual.flat, *expected.flat))):
        return LeafReport.broken(path, name, Finding(Kind.OBJECT_ARRAY))
    if not expected.size or not expected.itemsize:  # float0, an integer's gradient, has no bytes.
        return LeafReport(path, name, "pass", 0.0)
    return Pair(path, name, actual, expected)


def as_array(value: Any, like: Any) -> Any:
    """Convert a leaf. As in JAX, a Python scalar takes the other side's dtype if its kind and size fit."""
    if not isinstance(value, _SCALARS):
        return value
    own = np.asarray(value)
    if not isinstance(like, np.ndarray) or _kind(own.dtype) + _kind(like.dtype) not in _PROMOTIONS:
        return own
    with np.errstate(all="ignore"):
        cast = own.astype(like.dtype)
    holds = np.isfinite(cast) == np.isfinite(own) if is_inexact(own.dtype) else cast.item() == value
    return cast if holds else own


def _kind(dtype: np.dtype) -> str:
    if is_inexact(dtype):
        return "c" if dtype.kind == "c" else "f"
    return "i" if "int" in dtype.name else dtype.kind


def _compare_objects(path: Path, name: str, actual: Any, expected: Any) -> LeafReport:
    has_array = any(isinstance(side, np.ndarray | Keys) for side in (actual, expected))
    if not has_array and are_same(actual, expected):
        return LeafReport(path, name, "pass", 0.0, int(isinstance(expected, _DATA)))
    is_plain = isinstance(expected, (*_DATA, enum.Enum)) or inspect.isroutine(expected)
    finding = Finding(
        Kind.OBJECTS_DIFFER,
        found=_describe(actual),
        expected=_describe(expected),
        may_hold_arrays=not (has_array or is_plain),
    )
    return LeafReport.broken(path, name, finding)


def _describe(value: Any) -> str:
    if isinstance(value, Keys):
        return f"key<{value.impl}>{list(value.data.shape[:-1])}"
    if hasattr(value, "shape") and hasattr(value, "dtype") and not dataclasses.is_dataclass(value):
        return signature(value)
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def container_faults(
    actual: Leaves, expected: Leaves, actual_leaves: Leaves, expected_leaves: Leaves
) -> list[LeafReport]:
    """Find the differences between two trees' containers, from `flatten`, that no leaf would show."""
    faults = []
    for path, (name, wanted) in expected.items():
        if path in actual:
            problems = _differences(actual[path].value, wanted)
        elif path in actual_leaves or (_is_empty(wanted) and _has_parent(path, actual)):
            found = _sort_of(actual_leaves[path].value) if path in actual_leaves else "nothing"
            problems = [Finding(Kind.CONTAINER, found=found, expected=_sort_of(wanted))]
        else:
            continue
        if problems:
            faults.append(LeafReport.broken(path, name, *problems))
    for path, (name, found) in actual.items():
        is_extra = path not in expected and _is_empty(found) and _has_parent(path, expected)
        if is_extra or path in expected_leaves:
            wanted = _sort_of(expected_leaves[path].value) if path in expected_leaves else "nothing"
            finding = Finding(Kind.CONTAINER, found=_sort_of(found), expected=wanted)
            faults.append(LeafReport.broken(path, name, finding))
    return faults


def ignored_attributes(actual: Leaves, expected: Leaves, leaves: Leaves) -> list[str]:
    """Find what differs in two trees' containers, but is neither a child nor a compared static field.

    `leaves` are the expected tree's. Functions and private attributes are meant to differ, and are left out.
    """
    names = []
    for path, (name, wanted) in expected.items():
        # A mapping's attributes are the way that it stores its items.
        if path not in actual or isinstance(wanted, Mapping):
            continue
        found = actual[path].value
        ours, theirs = getattr(found, "__dict__", {}), getattr(wanted, "__dict__", {})
        for key in theirs | ours:
            if key[:1] == "_" or (*path, key) in leaves or (*path, key) in expected:
                continue
            one, other = ours.get(key), theirs.get(key)
            if one is other or callable(other) or _is_among_children(other, wanted) or are_same(one, other):
                continue
            if key not in _static_fields(found) or key not in _static_fields(wanted):
                names.append(f"{name}.{key}")
    return names


def _is_among_children(value: Any, node: Any) -> bool:
    """Tell whether a pytree gives an attribute, or each of its items, as a child under another key."""
    whole, part = open_node(node), open_node(value)
    children = {id(child) for _, _, child in whole.children} if whole else set()
    items = {id(child) for _, _, child in part.children} if part else set()
    return id(value) in children or bool(items and items <= children)


def _differences(actual: Any, expected: Any) -> list[Finding]:
    if type(actual) is type(expected) and type(actual) in (dict, list, tuple):
        return []
    if _sort_of(actual) != _sort_of(expected):
        return [Finding(Kind.CONTAINER, found=_sort_of(actual), expected=_sort_of(expected))]
    if isinstance(expected, Mapping):
        return []
    if (data := static_data(actual)) is not None and are_same(data, static_data(expected)):
        return []
    found, wanted = _static_fields(actual), _static_fields(expected)
    return [
        Finding(Kind.STATIC_FIELD, key=key, found=repr(found[key]), expected=repr(value))
        for key, value in wanted.items()
        if key in found and found[key] != value and repr(found[key]) != repr(value)
    ]


def _static_fields(node: Any) -> dict[str, Any]:
    """Return the fields that are not children, except functions, which a rewrite is meant to change."""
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


def _sort_of(node: Any) -> str:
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
    """Compare as `==` does, but two builds of one `lambda` or `partial` are equal if their contents are."""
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
            is_same_code = one.__code__ == other.__code__ and one.__globals__ is other.__globals__
            return is_same_code and _are_same(_captured_values(one), _captured_values(other))
    equal = one == other
    return equal is True or equal is np.True_


def _captured_values(function: types.FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__defaults__, function.__kwdefaults__, cells]
