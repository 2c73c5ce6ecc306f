"""What one call of an assertion compared: the values of its two sides, and where each came from."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..comparison.host import flat_float64, rms
from ..noise.samples import distance
from .forms import Tolerance
from .history import Export, Value
from .sites import Frame, Route


@dataclasses.dataclass(frozen=True)
class Origin:
    """Recorded values that hold a side's elements. `index` picks those from them all, flat and joined."""

    values: tuple[Value, ...]
    index: np.ndarray | None = None


@dataclasses.dataclass(eq=False)
class Operand:
    """One side of a leaf. `export` is set if the side is an array that was made of a recorded value."""

    values: np.ndarray
    origin: Origin | None = None
    export: Export | None = None


@dataclasses.dataclass(eq=False)
class Leaf:
    """Two arrays that an assertion compared. Its flat arrays are in float64, after broadcasting."""

    sides: tuple[Operand, Operand]  # The actual values, and the expected ones.
    tolerance: Tolerance

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return np.broadcast_shapes(*(side.values.shape for side in self.sides))

    def flat(self, values: Any) -> np.ndarray:
        return flat_float64(np.broadcast_to(values, self.shape))


@dataclasses.dataclass(eq=False)
class Comparison:
    """One call of an assertion, or of a wrapper that makes one for each leaf of a tree.

    `problem` says why its leaves were not kept. `moment` is its place among the history's serials.
    """

    line: Frame
    route: Route
    tolerance: Tolerance
    moment: int
    leaves: list[Leaf] = dataclasses.field(default_factory=list)
    has_passed: bool = True
    has_floats: bool = False
    problem: str = ""

    def joined(self, arrays: Iterator[Any] | list[Any]) -> np.ndarray:
        """Join one array for each leaf into a flat one."""
        return np.concatenate([leaf.flat(x) for leaf, x in zip(self.leaves, arrays, strict=True)])

    def side(self, number: int) -> np.ndarray:
        return self.joined(leaf.sides[number].values for leaf in self.leaves)

    def relative_error(self) -> float:
        """Give the error as a share of the larger side. A NaN on one side alone makes it infinite."""
        actual, expected = self.side(0), self.side(1)
        error = distance(actual, expected)
        return math.inf if np.isinf(error).any() else rms(error) / (max(rms(actual), rms(expected)) or 1.0)

    def allowed(self, expected: np.ndarray | None = None) -> np.ndarray:
        """Give the error that the assertion allows in each element, beside these expected values."""
        sizes = np.nan_to_num(np.abs(self.side(1) if expected is None else expected), posinf=0.0)
        parts = np.split(sizes, np.cumsum([np.prod(leaf.shape, dtype=int) for leaf in self.leaves])[:-1])
        return np.concatenate([leaf.tolerance.allowed(x) for leaf, x in zip(self.leaves, parts, strict=True)])
