"""Matching two sides' leaves by path, shape and dtype, before any value is compared."""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..reports.report import LeafReport
from .host import Keys, Unreadable, to_host
from .structure import are_same
from .tolerances import is_inexact
from .trees import Leaves, Path, is_array

_SCALARS = (bool, int, float, complex)
# A Python scalar may take an array's dtype if both are of one kind (bool, integer, float or complex), or if
# it is an integer and the array holds floats. Each entry is the scalar's kind and then the array's.
_PROMOTIONS = ("bb", "ii", "ff", "cc", "if")


class Pair(NamedTuple):
    """Two host arrays of one shape and dtype."""

    path: Path
    name: str
    actual: np.ndarray
    expected: np.ndarray


def pairs(actual: Leaves, expected: Leaves) -> Iterator[Pair | LeafReport]:
    """For each path, a `Pair` to compare, or the verdict where there are no arrays to compare."""
    for path, (name, wanted) in expected.items():
        if path in actual:
            yield _pair(path, name, actual[path].value, wanted)
        else:
            yield LeafReport.broken(path, name, f"structure: missing; expected {_described(wanted)}")
    for path, (name, found) in actual.items():
        if path not in expected:
            yield LeafReport.broken(
                path, name, f"structure: extra; found {_described(found)}, expected nothing"
            )


@functools.cache
def dtype_name(dtype: np.dtype) -> str:
    """A name that ignores byte order and the width of strings."""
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
        return LeafReport.broken(path, name, f"the {side} leaf {error}")
    if isinstance(actual, Keys) and isinstance(expected, Keys):
        if actual.impl != expected.impl:
            return LeafReport.broken(path, name, f"dtype key<{actual.impl}>, expected key<{expected.impl}>")
        actual, expected = actual.data, expected.data
    if type(actual) is not np.ndarray or type(expected) is not np.ndarray:
        actual, expected = _as_array(actual, like=expected), _as_array(expected, like=actual)
        if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
            return _compare_objects(path, name, actual, expected)
    faults = []
    if actual.shape != expected.shape:
        faults.append(f"shape {actual.shape}, expected {expected.shape}")
    if actual.dtype != expected.dtype and dtype_name(actual.dtype) != dtype_name(expected.dtype):
        faults.append(f"dtype {dtype_name(actual.dtype)}, expected {dtype_name(expected.dtype)}")
    if faults:
        return LeafReport.broken(path, name, "; ".join(faults))
    if expected.dtype.kind == "O" and any(map(is_array, (*actual.flat, *expected.flat))):
        return LeafReport.broken(path, name, "an object array that holds arrays; compare its .tolist()")
    if not expected.size or not expected.itemsize:  # float0, an integer's gradient, has no bytes.
        return LeafReport(path, name, "pass", 0.0)
    return Pair(path, name, actual, expected)


def _as_array(value: Any, like: Any) -> Any:
    """A Python scalar takes the other side's dtype, as in JAX, if that is of its kind and can hold it."""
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
    if any(isinstance(side, np.ndarray | Keys) for side in (actual, expected)):
        return LeafReport.broken(path, name, f"found {_described(actual)}, expected {_described(expected)}")
    if are_same(actual, expected):
        return LeafReport(path, name, "pass", 0.0, int(isinstance(expected, str | bytes)))
    is_plain = isinstance(expected, str | bytes | enum.Enum) or inspect.isroutine(expected)
    advice = () if is_plain else ("If it holds arrays, register it as a pytree.",)
    return LeafReport.broken(
        path, name, f"found {_described(actual)}, expected {_described(expected)}", *advice
    )


def _described(value: Any) -> str:
    if isinstance(value, Keys):
        return f"key<{value.impl}>{list(value.data.shape[:-1])}"
    if hasattr(value, "shape") and hasattr(value, "dtype") and not dataclasses.is_dataclass(value):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
