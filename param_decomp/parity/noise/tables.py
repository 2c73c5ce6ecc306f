"""Arrays in half precision that a program closes over, and which of them the other side lacks.

Such a table was rounded before the program ran. That does no harm if both sides hold it, as with weights.
"""

import math
from typing import Any

import numpy as np

from ..engine.arithmetic import wide
from ..engine.rules.widths import HALF, unit_roundoff
from ..engine.stepwise import Sighting, run_stepwise
from ..programs.program import Program, Var
from .levels import TableSummary
from .samples import place_of

Tables = list[tuple[Var, Any]]
"""Arrays that a program closes over, each with its variable."""


def tables_of(program: Program) -> Tables:
    """The arrays in half precision that a program closes over."""
    constants = list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :]
    return [(var, value) for var, value in constants if var.size > 1 and var.dtype in HALF]


def described(var: Var, program: Program) -> str:
    reader = next((op for op in program.block.walk() if var in op.inputs), None)
    return f"{var.dtype}{list(var.shape)}" + (f", read by {place_of(reader)}" if reader else "")


def lone_tables(own: Program, other: Program | None) -> Tables:
    """The half-precision arrays that hold fractions, and that the other side does not hold in any layout."""
    tables = [(var, table, np.asarray(table)) for var, table in tables_of(own)]
    held = [np.asarray(table) for _, table in tables_of(other)] if other else []
    known = np.concatenate([np.zeros(0, np.uint64), *(sums for table in held for sums in _line_sums(table))])
    return [
        (var, table)
        for var, table, array in tables
        if not any(np.isin(sums, known).all() for sums in _line_sums(array))
        and (array != np.round(array)).any()
    ]


def lone_on_each_side(one: Program, other: Program) -> list[Tables]:
    """Where what is left on both sides holds the same values, it was only joined or cut in another way."""
    lone = [lone_tables(one, other), lone_tables(other, one)]
    return [[], []] if _digest(lone[0]) == _digest(lone[1]) else lone


def summary(program: Program) -> TableSummary:
    """Equal for programs that hold the same tables, in any layout."""
    tables = lone_tables(program, None)
    squares = sum(float(np.square(np.asarray(table, np.float32)).sum(dtype=float)) for _, table in tables)
    norm = float(f"{math.sqrt(squares):.7g}") if math.isfinite(squares) else 0.0
    return TableSummary(_digest(tables), sum(var.size for var, _ in tables), norm)


def _digest(tables: Tables) -> int:
    return sum(int(_hashed(table).sum(dtype=np.uint64)) for _, table in tables) % 2**52


def _line_sums(table: np.ndarray) -> list[np.ndarray]:
    """For each axis, a hash of each line along it. Stacking, transposing or joining leaves one whole."""
    bits = _hashed(table)
    return [bits.sum(axis, np.uint64).reshape(-1) for axis in range(table.ndim) if table.shape[axis] > 1]


def _hashed(table: Any) -> Any:
    bits = np.asarray(table).view(np.uint16).astype(np.uint32) * np.uint32(0x9E3779B1)  # The golden ratio.
    return np.square(bits ^ (bits >> np.uint32(15)))


def unrounded_tables(tables: Tables, other: Program) -> dict[int, np.ndarray]:
    """For each table that rounds a value of the other program, that value."""
    found: dict[int, tuple[float, np.ndarray]] = {}

    def look(seen: Sighting) -> None:
        for var, table in tables:
            if seen.value.size != var.size or seen.value.dtype != np.float32:
                continue
            stored = np.asarray(table).astype(np.float32)
            # The other side's float32 arithmetic leaves errors of up to about 1e-5 in a table of angles.
            allowed = unit_roundoff(var.dtype) * np.abs(stored) + 1e-5 * np.abs(stored).max()
            for value in (seen.value.reshape(var.shape), seen.value.T.reshape(var.shape)):
                off = np.abs(value - stored)
                if (off <= allowed).all() and off.sum() < found.get(id(table), (np.inf,))[0]:
                    found[id(table)] = float(off.sum()), value

    if tables:
        run_stepwise(other, wide(32), watch=look)
    return {key: value for key, (_, value) in found.items()}
