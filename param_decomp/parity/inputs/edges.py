"""The exact values at which a run decides something, which random floats never take.

They are a threshold, a point halfway between two levels, zero for a sign, and NaN for code that asks for it.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..programs.program import Op

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to"}
# These tell apart the ways to round a half, and the ways to treat a whole number.
_LEVELS = {"round": (0.5, -0.5, 1.5), "floor": (1.0, -1.0), "ceil": (1.0, -1.0), "sign": (0.0,)}
DECISIONS = {*_COMPARISONS, *_LEVELS, "is_finite"}
# A line that spells one of these has chosen what happens at the edge. JAX's own guards have not.
_CHOSEN = re.compile(
    r"[<>]|[=!]=|round|rint|floor|ceil|\bsign\b|greater|less|equal|heaviside|searchsorted|digitize|histogram"
)
_EXPECTS_NOT_FINITE = re.compile(r"isnan|isfinite|\bnan[a-z_]|is(neg|pos)inf|[=!]= -?\w+\.inf\b")


class Operand(NamedTuple):
    """A value, the arguments behind it, and whether it only moves the entries of one of them."""

    value: np.ndarray
    paths: tuple[Path, ...]
    is_copy: bool


class Edges:
    """What the decisions of one run have shown."""

    def __init__(self) -> None:
        # The factor on an argument's last entry that reaches an edge, if the two are in proportion.
        self.factors: dict[tuple[Path, float], None] = {}
        # The values that are not finite for which an argument itself is tested.
        self.not_finite: dict[tuple[Path, float], None] = {}
        # How many elements lay exactly on an edge: at any decision, and at those that a line spells.
        self.hits = self.chosen_hits = 0

    def inspect(self, op: Op, operands: Sequence[Operand]) -> None:
        """Learn from one of the `DECISIONS`."""
        first = operands[0].value
        if not (is_inexact(first.dtype) and first.dtype.kind != "c" and all(x.value.size for x in operands)):
            return
        if np.shape(first) != np.shape(operands[-1].value) and op.inputs[0].shape == op.inputs[-1].shape:
            return  # The shards of a shard_map.
        line = op.find_library_line() or op.source
        text = line.text.partition("#")[0].replace("->", "") if line else ""
        if tested := _tested_not_finite(op, operands):
            if operands[0].is_copy and _EXPECTS_NOT_FINITE.search(text):
                self.not_finite |= dict.fromkeys((operands[0].paths[0], value) for value in tested)
            return
        hits = _count_hits(op.name, [x.value.astype(np.float64) for x in operands])
        self.hits += hits
        # Two values from one argument are at a tie, such as that for the largest, which no line settles.
        is_tie = len(operands) > 1 and not set(operands[0].paths).isdisjoint(operands[1].paths)
        if _CHOSEN.search(text) and not is_tie:
            self.chosen_hits += hits
            self.factors |= dict.fromkeys(_factors(op.name, operands))


def _tested_not_finite(op: Op, operands: Sequence[Operand]) -> Sequence[float]:
    if op.name == "is_finite":
        return math.nan, -math.inf, math.inf
    if op.name not in ("eq", "ne"):
        return ()
    if op.inputs[0] is op.inputs[1]:
        return (math.nan,)
    other = float(operands[1].value.flat[-1])
    return (other,) if math.isinf(other) else ()


def _count_hits(name: str, values: Sequence[np.ndarray]) -> int:
    if name in _COMPARISONS:
        return int(np.sum(values[0] == values[1]))
    if name == "sign":
        return int(np.sum(values[0] == 0))
    return int(np.sum(values[0] - np.floor(values[0]) == (0.5 if name == "round" else 0.0)))


def _factors(name: str, operands: Sequence[Operand]) -> Iterator[tuple[Path, float]]:
    lasts = [float(x.value.flat[-1]) for x in operands]
    for number, (operand, last) in enumerate(zip(operands, lasts, strict=True)):
        for edge in _LEVELS.get(name) or [lasts[1 - number]]:
            if last and math.isfinite(last) and math.isfinite(edge):
                yield from ((path, edge / last) for path in operand.paths)
