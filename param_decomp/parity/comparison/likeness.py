"""Telling which argument a result is a new value of: by the end of its path, and by its values."""

from typing import Any

import numpy as np

from .host import flat_float64, rms, rms_distance, to_host
from .tolerances import is_inexact
from .trees import Path

# This many elements give a root mean square to within a few percent.
_SAMPLE = 4096
# A few training steps move weights by far less than this share of their size, and unrelated arrays are
# 1.4 apart.
_NEAR = 0.5


def plain_path(path: Path) -> Path:
    """Drop the last keys that are "value". Flax NNX has one in a variable, and none in a pure dict."""
    while path[-1:] == ("value",):
        path = path[:-1]
    return path


def shared_ending(one: Path, other: Path) -> Path:
    """Return the keys in which two paths end alike."""
    count = 0
    while count < min(len(one), len(other)) and one[-1 - count] == other[-1 - count]:
        count += 1
    return one[len(one) - count :]


def ending_like(result: Path, argument: Path) -> Path:
    """Return the keys that a result shares with a leaf of an argument, below that argument's position."""
    return shared_ending(plain_path(result)[1:], plain_path(argument)[2:])


def sample_of(array: np.ndarray) -> np.ndarray:
    """Take a few thousand elements, flat. Arrays of one shape give those at the same places."""
    # An odd step does not keep to one column of a matrix whose width is a power of two.
    return np.asarray(array.flat[:: array.size // _SAMPLE | 1])


def is_update_of(result: Any, argument: Any) -> bool:
    """Return whether an array of floats is near enough to an argument to be that after a training step."""
    after, before = to_host(result), to_host(argument)
    if not all(isinstance(x, np.ndarray) and is_inexact(x.dtype) for x in (after, before)):
        return False
    if after.shape != before.shape:
        return False
    after, before = flat_float64(sample_of(after)), flat_float64(sample_of(before))
    return rms_distance(after, before) < _NEAR * rms(before)
