"""A coarse picture of where in an array the errors lie."""

from typing import NamedTuple

import numpy as np

_ROWS, _COLUMNS = 32, 64
MOST_ELEMENTS = 1 << 18
"""Above this an array is mapped by block, as a map by element would cost memory and a second pass."""


class ErrorMap(NamedTuple):
    """The largest share of the tolerance in each cell, and what the two axes stand for."""

    rows: str
    columns: str
    cells: tuple[tuple[float, ...], ...]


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
