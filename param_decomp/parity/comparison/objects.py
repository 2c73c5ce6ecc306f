"""Equality of the leaves that are not arrays."""

import functools
import types
from typing import Any

import jax
import numpy as np


def are_same(one: Any, other: Any) -> bool:
    """As `==`, but two builds of one `lambda` or `partial` are the same if what they hold is."""
    try:
        return _are_same(one, other)
    except Exception:  # Any class may define any __eq__, and a closure may hold itself.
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
