"""Arrays in half precision that a program closes over, and which of them the other side lacks.

Such a table was rounded before the program ran. That does no harm if both sides hold it, as with weights.
"""

import math
from typing import Any

import numpy as np

from ..comparison.host import blocks
from ..engine.arithmetic import wide
from ..engine.rules.rule import ROUNDING
from ..engine.rules.widths import HALF, unit_roundoff
from ..engine.stepwise import SeenValue, run_stepwise
from ..noise.samples import place_of
from ..programs.program import Program, Var
from .standard import TableSummary

# Lines along a kernel's window or a stack's layers are this short at most. In a large table they are nearly
# as many as its elements, and some longer axis is kept whole too.
_SHORT, _FEW_LINES = 16, 4096
# Arrays that were drawn on another CPU differ in a few roundings, which changes their norm by less than this.
_SAME_NORM = 1e-4

Tables = list[tuple[Var, Any]]
"""Arrays that a program closes over, each with its variable."""


def tables_of(program: Program) -> Tables:
    """List the arrays in half precision that a program closes over."""
    constants = list(zip(program.block.inputs, program.inputs, strict=True))[program.arguments :]
    return [(var, value) for var, value in constants if var.size > 1 and var.dtype in HALF]


def describe(var: Var, program: Program) -> str:
    """Give a table's type, and the line that first reads it."""
    reader = next((op for op in program.block.walk() if var in op.inputs), None)
    return f"{var.dtype}{list(var.shape)}" + (f", read by {place_of(reader)}" if reader else "")


def lone_tables(own: Program, other: Program | None) -> Tables:
    """List the half-precision arrays that hold fractions, and that the other side lacks in any layout."""
    tables = [(var, table) for var, table in tables_of(own) if _has_fractions(np.asarray(table))]
    if not (tables and other):
        return tables
    held = [table for _, table in tables_of(other)]
    # Most are the other side's as they are, or transposed.
    hashes = {(np.size(table), _hash_of(table)) for table in held}
    tables = [(var, table) for var, table in tables if (var.size, _hash_of(table)) not in hashes]
    known = {line for table in held if tables for sums in _line_sums(table) for line in sums.tolist()}
    return [
        (var, table)
        for var, table in tables
        if not any(known.issuperset(x.tolist()) for x in _line_sums(table))
    ]


def _has_fractions(table: np.ndarray) -> bool:
    return any((table[index] != np.round(table[index])).any() for _, index in blocks(table.shape))


def lone_on_each_side(one: Program, other: Program) -> list[Tables]:
    """List the lone tables of both. If those hold the same values in all, they were only cut otherwise."""
    if _digest(tables_of(one)) == _digest(tables_of(other)):
        return [[], []]
    lone = [lone_tables(one, other), lone_tables(other, one)]
    return [[], []] if _digest(lone[0]) == _digest(lone[1]) else lone


def summarise(program: Program) -> TableSummary:
    """Summarise a program's tables, alike for programs that hold the same ones in any layout."""
    tables = lone_tables(program, None)
    squares = sum(float(np.square(np.asarray(table, np.float32)).sum(dtype=float)) for _, table in tables)
    norm = float(f"{math.sqrt(squares):.7g}") if math.isfinite(squares) else 0.0
    return TableSummary(_digest(tables), sum(var.size for var, _ in tables), norm)


def may_differ(program: Program, pinned: TableSummary) -> bool:
    """False if it closes over the pinned reference's arrays, or over as many values with another norm."""
    ours = summarise(program)
    has_other_values = ours.size == pinned.size and not math.isclose(
        ours.norm, pinned.norm, rel_tol=_SAME_NORM
    )
    return ours.digest != pinned.digest and not has_other_values


def draw_roundings(tables: Tables, seed: int) -> dict[int, np.ndarray]:
    """Move each element by a random rounding. The results are known by each table's `id`."""
    rng = np.random.default_rng(seed)
    return {
        id(table): np.asarray(table, np.float32)
        * (1 + rng.standard_normal(var.shape, np.float32) * np.float32(ROUNDING * unit_roundoff(var.dtype)))
        for var, table in tables
    }


def _digest(tables: Tables) -> int:
    return sum(_hash_of(table) for _, table in tables) % 2**52


def _hash_of(table: Any) -> int:
    """Hash the elements in any order. It works in blocks, since the table may be most of a model."""
    flat = np.asarray(table).ravel(order="K")
    return sum(int(_hash_elements(flat[index]).sum(dtype=np.uint64)) for _, index in blocks(flat.shape))


def _line_sums(table: Any) -> list[np.ndarray]:
    """Hash each line along each long axis. Stacking, transposing or joining leaves one whole."""
    bits = _hash_elements(table)
    axes = [
        axis for axis, n in enumerate(bits.shape) if n > 1 and (n > _SHORT or bits.size // n <= _FEW_LINES)
    ]
    return [bits.sum(axis, np.uint64).reshape(-1) for axis in axes]


def _hash_elements(table: Any) -> Any:
    bits = np.asarray(table).view(np.uint16).astype(np.uint32) * np.uint32(0x9E3779B1)  # The golden ratio.
    return np.square(bits ^ (bits >> np.uint32(15)))


def unrounded_tables(tables: Tables, other: Program) -> dict[int, np.ndarray]:
    """Find the values of the other program that these tables are roundings of, by each table's `id`."""
    found: dict[int, tuple[float, np.ndarray]] = {}

    def look(seen: SeenValue) -> None:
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
        run_stepwise(other, wide(32), watch=look, use_numpy=True)
    return {key: value for key, (_, value) in found.items()}
