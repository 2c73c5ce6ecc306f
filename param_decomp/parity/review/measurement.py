"""Measuring the comparisons of one line together: what rounding needs, and what another machine might give.

What rounding needs is the tolerance that a check would use, which allows for any correct rewrite. Another
machine changes less than that, since every machine adds and multiplies two numbers alike.
"""

import collections
import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..checks.justified import unit_of
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.rules.rule import Kind
from ..engine.rules.table import definition_of, is_exact_or_cast, kind_of
from ..engine.rules.widths import HALF, unit_roundoff
from ..noise.estimate import estimate
from ..noise.samples import SAMPLES, Sampler, distance
from ..noise.wide import run_in_float64
from ..programs import moves
from ..programs.calls import Call
from ..programs.edits import keep_outputs
from ..programs.program import Block, Op, Program
from ..programs.trace import trace
from .comparisons import Comparison, Operand
from .history import Value
from .replay import CALL_SCOPE, Replay

_SAMPLES = 16
# A value that comes with no program is allowed this many roundoffs of the format that it was stored in.
_STORED_ROUNDOFFS = 4.0
# IEEE 754 fixes the results of these, unless a compiler is given several at once.
_ALIKE_EVERYWHERE = moves.CASTS | {"add", "add_any", "sub", "mul", "div", "sqrt", "square", "name"}
# Two sides that give the same bits in so many inexact elements do the same arithmetic.
_BEYOND_CHANCE = 16
_CALL = re.compile(rf"{CALL_SCOPE}\d+")


class Unmeasurable(Exception):
    """A comparison cannot be measured. The message is the reason."""


class Elements(NamedTuple):
    """The elements of a comparison's leaves, flat and joined."""

    actual: np.ndarray
    expected: np.ndarray
    error: np.ndarray
    allowed: np.ndarray  # By the assertion.
    needed: np.ndarray  # By rounding.
    is_noisy: np.ndarray  # Whether any rounding moves the element.


class Measurement:
    """One noisy run of all that lies behind some comparisons. Raises `Untraceable`."""

    def __init__(self, comparisons: Sequence[Comparison], source_of: Callable[[Value], Value]) -> None:
        self.comparisons, self.replay = comparisons, Replay(comparisons, source_of)
        if self.replay.gaps:
            raise Unmeasurable(self.replay.gaps[0][0])
        sides = [
            x for comparison in comparisons for leaf in comparison.leaves for x in leaf.sides if x.origin
        ]
        self._paths: dict[Operand, Path] = {side: ("output", i) for i, side in enumerate(sides)}
        call = Call(self.replay.function(sides), tuple(self.replay.inputs), is_as_written=True)
        self.program = trace(call, definition_of, x64=self.replay.x64)
        if any(op.name == "io_callback" for op in self.program.block.walk()):
            raise Unmeasurable("it depends on an io_callback, whose effects must not be repeated")
        self._noise, self._clean = estimate(Sampler(self.program, samples=_SAMPLES))

    def paths(self, comparison: Comparison, side: int) -> list[Path | None]:
        """Give the program's output for one side of each leaf."""
        return [self._paths.get(leaf.sides[side]) for leaf in comparison.leaves]

    def program_of(self, comparison: Comparison, side: int) -> Program | None:
        """Return the program of one side, or None if that side is only stored or moved values."""
        program = keep_outputs(self.program, list(filter(None, self.paths(comparison, side))))
        return program if program.names and any(_rounding_ops(program.block)) else None

    def is_cut_short(self, comparison: Comparison, side: int) -> bool:
        return bool(self.replay.cut_short[side] >> self.comparisons.index(comparison) & 1)

    def elements(self, comparison: Comparison) -> Elements:
        actual, expected = comparison.side(0), comparison.side(1)
        needs, moved = [], []
        for side, values in enumerate((actual, expected)):
            operands = [leaf.sides[side] for leaf in comparison.leaves]
            needs.append(comparison.joined(map(self._needed, operands)))
            moved.append(comparison.joined(map(self._is_noisy, operands)) > 0)
            with np.errstate(all="ignore"):
                if (distance(self.clean(comparison, side), values) > 2 * needs[-1]).mean() > 0.1:
                    raise Unmeasurable("its recorded operations, run again, give other values")
        error = distance(actual, expected)
        return Elements(actual, expected, error, comparison.allowed(), np.hypot(*needs), moved[0] | moved[1])

    def clean(self, comparison: Comparison, side: int) -> np.ndarray:
        """Give one side's elements from the run without noise, in which nothing is held below float32."""
        operands = (leaf.sides[side] for leaf in comparison.leaves)
        return comparison.joined(self._clean[self._paths[x]] if x.origin else x.values for x in operands)

    def failures_elsewhere(self, comparison: Comparison, elements: Elements) -> int:
        """Count the simulated machines, of `SAMPLES`, on which the assertion would fail."""
        if self._rounds_alike(comparison, elements):
            return 0
        failures = 0
        for run in range(SAMPLES):
            actual, expected = (
                comparison.joined(self._elsewhere(x.sides[side], run) for x in comparison.leaves)
                for side in (0, 1)
            )
            failures += bool((distance(actual, expected) > comparison.allowed(expected)).any())
        return failures

    def _needed(self, side: Operand) -> np.ndarray:
        if not is_inexact(side.values.dtype):
            return np.zeros(())
        stored = (
            _STORED_ROUNDOFFS
            * unit_roundoff(side.values.dtype)
            * np.nan_to_num(np.abs(side.values).astype(float), posinf=0)
        )
        if not (side.origin and (noise := self._noise.leaves[self._paths[side]]).sigma):
            return np.asarray(stored * unit_of(side.values) / unit_roundoff(side.values.dtype))
        return np.asarray(
            np.maximum(noise.element_limit * noise.sigma.flat().reshape(side.values.shape), stored)
        )

    def _is_noisy(self, side: Operand) -> bool:
        return bool(side.origin and self._noise.leaves[self._paths[side]].noisy)

    def _rounds_alike(self, comparison: Comparison, elements: Elements) -> bool:
        """Return whether two programs give the same bits here because their arithmetic is the same."""
        programs = [self.program_of(comparison, side) for side in (0, 1)]
        if elements.error.any() or not (programs[0] and programs[1]):
            return False
        counts = [collections.Counter(_rounding_ops(x.block)) for x in programs if x]
        return counts[0] == counts[1] or np.unique(elements.actual).size >= _BEYOND_CHANCE

    def _elsewhere(self, side: Operand, run: int) -> np.ndarray:
        """Give a side's values as one simulated machine computes them."""
        if not (side.origin and is_inexact(side.values.dtype)):
            return side.values
        moved = self._moves_elsewhere[self._paths[side]][run]
        return np.asarray(side.values + moved).astype(side.values.dtype)

    @functools.cached_property
    def _moves_elsewhere(self) -> dict[Path, np.ndarray]:
        sampler = Sampler(self.program, samples=SAMPLES, quiet=_alike_everywhere(self.program.block))
        batches = [
            [x[1:].astype(np.result_type(x, np.float32)) - x[0] for x in lanes] for lanes in sampler.runs()
        ]
        found = {
            path: np.nan_to_num(np.concatenate(x))
            for path, *x in zip(self.program.names, *batches, strict=True)
        }
        # What float64 gives too was never rounded, and so is the same on any machine.
        exact = run_in_float64(self.program) or {}
        for side, path in self._paths.items():
            if path in exact:
                found[path] = np.where(exact[path] == side.values, 0, found[path])
        return found


def _rounding_ops(block: Block, trips: int = 1) -> dict[tuple[str, int], int]:
    """Count the operations that compute floats, by their name and size."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for op in block.ops:
        for body in op.bodies:
            counts.update(_rounding_ops(body, trips * op.likely_trips))
        if not (op.bodies or op.name == "name" or is_exact_or_cast(op)):
            counts[op.name, op.outputs[0].size] += trips
    return counts


def _alike_everywhere(block: Block) -> set[Op]:
    """Find the operations whose results are the same on every machine, for the same operands.

    Within one compiled call, a product and a sum may be fused, and half precision may be held wider.
    """
    call_of = {op: match[0] if (match := _CALL.search(op.scope)) else "" for op in block.walk()}
    products = {op.outputs[0]: op for op in block.walk() if op.name in ("mul", "square")}
    rounding = [op for op in block.walk() if not op.bodies and kind_of(op) is Kind.ROUNDING]
    counts = collections.Counter(call_of[op] for op in rounding)
    alike = {op for op in rounding if op.name in _ALIKE_EVERYWHERE or _sums_two(op)}
    for op in rounding:
        fused = [products[x] for x in op.inputs if x in products and call_of[products[x]] == call_of[op]]
        if op.name in ("add", "add_any", "sub") and fused:
            alike -= {op, *fused}
        if op.name != "name" and op.outputs[0].dtype in HALF and counts[call_of[op]] > 1:
            alike.discard(op)
    return alike


def _sums_two(op: Op) -> bool:
    return op.name == "reduce_sum" and op.inputs[0].size <= 2 * op.outputs[0].size
