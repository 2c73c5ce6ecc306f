"""Describing a leaf that did not pass: its worst element, and a coarse map of where its errors lie."""

import math
import sys

import numpy as np

from ..reports.findings import Finding, Kind
from ..reports.report import ErrorMap
from .pairs import Pair
from .tolerances import is_inexact
from .trees import signature

# The most cells that a map has: about what a figure on the HTML page can show.
_ROWS, _COLUMNS = 32, 64
MOST_ELEMENTS = 1 << 18
"""Above this an array is mapped by block, as a map by element would cost memory and a second pass."""


def how_many(pair: Pair, count: int, kind: Kind = Kind.VALUES_DIFFER, together: bool = False) -> Finding:
    """Say how many elements differ. They do so `together` if none is beyond its own limit."""
    return Finding(
        kind, count=count, size=pair.expected.size, signature=signature(pair.expected), together=together
    )


def worst_element(pair: Pair, flat_index: int, limit: str) -> Finding:
    """Give the worst index, with both values and the limit."""
    index = tuple(int(i) for i in np.unravel_index(flat_index, pair.expected.shape))
    actual, expected = pair.actual[index], pair.expected[index]
    if not is_inexact(pair.expected.dtype):
        error = None
    elif np.isfinite(actual) and np.isfinite(expected):
        error = float(abs(np.clongdouble(complex(actual)) - np.clongdouble(complex(expected))))
        error = min(error, sys.float_info.max)
    else:
        error = math.nan if np.isnan(actual) and np.isnan(expected) else math.inf
    return Finding(
        Kind.WORST_ELEMENT,
        index=index,
        actual=_text(actual),
        expected=_text(expected),
        error=error,
        limit=limit,
    )


def _text(value: object) -> str:
    return repr(value.item()) if isinstance(value, np.str_ | np.bytes_) else str(value)


def map_elements(shares: np.ndarray) -> ErrorMap:
    """Map every element's share of its limit, with the last axis across and all others down."""
    shape = shares.shape
    grid = shares.reshape(-1, shape[-1] if shape else 1)
    rows = "" if len(shape) < 2 else f"leading axes {shape[:-1]}" if shape[2:] else f"axis 0 ({shape[0]})"
    return ErrorMap(rows, f"last axis ({shape[-1]})" if shape else "", _max_pool(grid))


def map_blocks(shares: list[float], shape: tuple[int, ...]) -> ErrorMap:
    """Make a one-row map of each block's largest share."""
    return ErrorMap("", f"all of {shape} in C order", _max_pool(np.array([shares])))


def _max_pool(grid: np.ndarray) -> tuple[tuple[float, ...], ...]:
    for axis, most in enumerate((_ROWS, _COLUMNS)):
        edges = np.linspace(0, grid.shape[axis], min(most, grid.shape[axis]), endpoint=False).astype(int)
        grid = np.maximum.reduceat(grid, edges, axis)
    # JSON has no infinity, and three digits are more than a colour can show.
    return tuple(tuple(float(f"{min(cell, 1e30):.3g}") for cell in row) for row in grid.tolist())
