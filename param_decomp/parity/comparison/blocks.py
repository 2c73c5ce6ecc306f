"""Walking an array in pieces, so that a comparison's memory does not grow with its arrays."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .tolerances import is_long

# Four float32 pieces of this size stay in cache, and each NumPy call still outlasts its own overhead.
BLOCK = 1 << 16


def blocks(shape: tuple[int, ...], size: int = BLOCK) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """(flat offset, index) of consecutive pieces in C order, none above `size` elements."""
    axis = 0
    while math.prod(shape[axis:]) > size:
        axis += 1
    if axis == 0:
        yield 0, (Ellipsis,)
        return
    inner, length = math.prod(shape[axis:]), shape[axis - 1]
    step = size // inner
    for row, outer in enumerate(np.ndindex(shape[: axis - 1])):
        for start in range(0, length, step):
            yield (row * length + start) * inner, (*outer, slice(start, start + step))


def widened(piece: np.ndarray) -> np.ndarray:
    """A flat copy in float64 or complex128, which hold every narrower float exactly."""
    if is_long(piece.dtype):
        return piece.reshape(-1).copy()
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN raises the flag.
        return piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64).reshape(-1)
