"""Measuring the comparisons of one line together: what rounding needs, and what other machines give."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..checks.justified import unit_of
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.costs import costs_of
from ..engine.rules.table import definition_of, is_exact_or_cast
from ..engine.rules.widths import unit_roundoff
from ..noise.estimate import estimate
from ..noise.samples import Sampler, distance
from ..programs.calls import Call
from ..programs.edits import keep_outputs
from ..programs.program import Block, Program
from ..programs.trace import trace
from ..settings import settings
from .comparisons import Comparison, Operand
from .machines import run_elsewhere
from .origins import Origins
from .replay import Replay
from .sites import has_expected_first

_SAMPLES = 16
# A test has several lines, a line may need several runs, and an estimate may be too low.
_SHARE_OF_TIME = 0.1
# The sampler holds at least three lanes of an operation's operand and its result.
_BYTES_PER_ELEMENT = 24
# A value that comes with no program is allowed this many roundoffs of the format that it was stored in.
_STORED_ROUNDOFFS = 4.0
# Two sides that give the same bits in so many inexact elements do the same arithmetic.
_BEYOND_CHANCE = 16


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

    @property
    def is_beyond_rounding(self) -> bool:
        return bool((self.error > self.needed).any())


class Measurement:
    """The noisy runs of all that lies behind some comparisons. Raises `Untraceable` or `Unmeasurable`."""

    def __init__(self, comparisons: Sequence[Comparison], origins: Origins) -> None:
        self.comparisons, self.replay = comparisons, Replay(comparisons, origins)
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
        _require_affordable(self.program.block)
        self._noise, self._clean = estimate(Sampler(self.program, samples=_SAMPLES))

    def paths(self, comparison: Comparison, side: int) -> list[Path | None]:
        """Give the program's output for one side of each leaf."""
        return [self._paths.get(leaf.sides[side]) for leaf in comparison.leaves]

    def _program_of(self, comparison: Comparison, side: int) -> Program | None:
        """Return the program of one side, or None if that side is only stored or moved values."""
        program = keep_outputs(self.program, list(filter(None, self.paths(comparison, side))))
        return program if program.names and any(_rounding_ops(program.block)) else None

    def is_cut_short(self, comparison: Comparison, side: int) -> bool:
        return bool(self.replay.cut_short[side] >> self.comparisons.index(comparison) & 1)

    def _elements(self, comparison: Comparison) -> Elements:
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

    def case(self, comparison: Comparison) -> "Case":
        programs = self._program_of(comparison, 0), self._program_of(comparison, 1)
        return Case(comparison, self, self._elements(comparison), programs)

    @functools.cached_property
    def outputs_elsewhere(self) -> list[tuple[str, dict[Path, np.ndarray]]]:
        return list(run_elsewhere(self.program))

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


@dataclasses.dataclass(frozen=True)
class Case:
    """One measured comparison, and the program of each side that has one."""

    comparison: Comparison
    measurement: Measurement
    elements: Elements
    programs: tuple[Program | None, Program | None]

    @property
    def tested_side(self) -> int:
        """The side under test: the only one that is computed, JAX's beside PyTorch's, or else by names."""
        ranks = [bool(x) + bool(x and not any(op.origin for op in x.block.ops)) for x in self.programs]
        return (
            int(has_expected_first(self.comparison.line)) if ranks[0] == ranks[1] else ranks.index(max(ranks))
        )

    def side_in(self, outputs: Mapping[Path, Any], side: int) -> np.ndarray:
        """Give one side's elements as another run of the program has them."""
        operands = (leaf.sides[side] for leaf in self.comparison.leaves)
        pairs = zip(self.measurement.paths(self.comparison, side), operands, strict=True)
        return self.comparison.joined(
            outputs[path].astype(x.values.dtype) if path else x.values for path, x in pairs
        )

    def sides_elsewhere(self) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield each other machine, with the actual and the expected elements that it would compare."""
        for machine, outputs in () if self._rounds_alike() else self.measurement.outputs_elsewhere:
            yield machine, self.side_in(outputs, 0), self.side_in(outputs, 1)

    def _rounds_alike(self) -> bool:
        """Return whether two programs give the same bits here because their arithmetic is the same."""
        if self.elements.error.any() or not all(self.programs):
            return False
        first, second = (_rounding_ops(x.block) for x in self.programs if x)
        return first == second or np.unique(self.elements.actual).size >= _BEYOND_CHANCE


def _require_affordable(block: Block) -> None:
    """Refuse at once a program whose noisy runs would pass a limit, since XLA cannot be stopped halfway."""
    costs, limits = costs_of(block, is_noisy=True, lanes=_SAMPLES + 1), settings()
    if min(costs.compiled, costs.with_numpy) > _SHARE_OF_TIME * limits.review_seconds:
        raise Unmeasurable("measuring it would take longer than review_seconds in [tool.parity] allows")
    largest = max((var.size for op in block.walk() for var in op.outputs), default=0)
    if _BYTES_PER_ELEMENT * largest > limits.review_megabytes * 1e6:
        raise Unmeasurable(
            "measuring it would take more memory than review_megabytes in [tool.parity] allows"
        )


def _rounding_ops(block: Block, trips: int = 1) -> dict[tuple[str, int], int]:
    """Count the operations that compute floats, by their name and size."""
    counts: collections.Counter[tuple[str, int]] = collections.Counter()
    for op in block.ops:
        for body in op.bodies:
            counts.update(_rounding_ops(body, trips * op.likely_trips))
        if not (op.bodies or op.name == "name" or is_exact_or_cast(op)):
            counts[op.name, op.outputs[0].size] += trips
    return counts
