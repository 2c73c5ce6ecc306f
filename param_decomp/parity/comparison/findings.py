"""How a leaf that did not pass is described: its sentences, and a coarse map of where its errors lie."""

import numpy as np

from ..reports.report import ErrorMap, counted
from .pairs import Pair
from .tolerances import is_inexact
from .trees import signature

# The most cells that a map has: about what a figure on the HTML page can show.
_ROWS, _COLUMNS = 32, 64
MOST_ELEMENTS = 1 << 18
"""Above this an array is mapped by block, as a map by element would cost memory and a second pass."""


def how_many(pair: Pair, bad: int, what: str = "differ") -> str:
    """The first line: how many elements, of what."""
    return f"{bad:,} of {counted(pair.expected.size, 'element')} {what} ({signature(pair.expected)})"


def worst_element(pair: Pair, flat_index: int, limit: str) -> str:
    """The worst index with both values and the limit, or the rule that a special value broke."""
    index = tuple(int(i) for i in np.unravel_index(flat_index, pair.expected.shape))
    actual, expected = pair.actual[index], pair.expected[index]
    values = f"worst at {index}: actual {_shown(actual)}, expected {_shown(expected)}"
    if not is_inexact(pair.expected.dtype):
        return f"{values}, limit 0 (this dtype is exact)"
    if np.isnan(actual) and np.isnan(expected):
        return f"{values}; NaN never agrees unless allow_nan=True"
    if not (np.isfinite(actual) and np.isfinite(expected)):
        return f"{values}; NaN and infinities must match in place and sign"
    error = abs(np.clongdouble(complex(actual)) - np.clongdouble(complex(expected)))
    return f"{values}, off by {float(error):.3g}, limit {limit}"


def _shown(value: object) -> str:
    return repr(value.item()) if isinstance(value, np.str_ | np.bytes_) else str(value)


def map_elements(shares: np.ndarray) -> ErrorMap:
    """A map of every element's share: the last axis across, all others down."""
    shape = shares.shape
    grid = shares.reshape(-1, shape[-1] if shape else 1)
    rows = "" if len(shape) < 2 else f"leading axes {shape[:-1]}" if shape[2:] else f"axis 0 ({shape[0]})"
    return ErrorMap(rows, f"last axis ({shape[-1]})" if shape else "", _pooled(grid))


def map_blocks(shares: list[float], shape: tuple[int, ...]) -> ErrorMap:
    """A one-row map of each block's largest share."""
    return ErrorMap("", f"all of {shape} in C order", _pooled(np.array([shares])))


def _pooled(grid: np.ndarray) -> tuple[tuple[float, ...], ...]:
    for axis, most in enumerate((_ROWS, _COLUMNS)):
        edges = np.linspace(0, grid.shape[axis], min(most, grid.shape[axis]), endpoint=False).astype(int)
        grid = np.maximum.reduceat(grid, edges, axis)
    # JSON has no infinity, and three digits are more than a colour can show.
    return tuple(tuple(float(f"{min(cell, 1e30):.3g}") for cell in row) for row in grid.tolist())
