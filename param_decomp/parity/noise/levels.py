"""A program's measured noise, in the compact form in which it is both stored and judged."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path

# Steps of a quarter octave are within 9% of the value, which is less than the sampling error.
_STEPS = 4

Standing = Literal["healthy", "swamped", "vanishing"]
"""Noise hides a swamped leaf's value. A vanishing leaf is zero, or unchanged, in exact arithmetic."""
Cause = Literal["branch", "quantiser", "solver"]
"""A kind of decision. Those of a solver lie in a while loop, and any that is no quantiser's is a branch."""


class TableSummary(NamedTuple):
    """The half-precision arrays that a program closes over. Their rounding moves it by `reach` sigmas."""

    digest: int = 0
    size: int = 0
    norm: float = 0.0
    reach: float = 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Levels:
    """Sizes on a logarithmic scale: code 0 is zero, the dtype's last is infinity, c is 2^((c + base) / 4)."""

    codes: np.ndarray
    base: int

    @classmethod
    def of(cls, sizes: np.ndarray) -> "Levels":
        with np.errstate(divide="ignore"):
            steps = np.rint(np.log2(sizes, dtype=np.float64) * _STEPS)
        usable = np.isfinite(steps)
        base = int(steps.min(where=usable, initial=2**14)) - 1 if usable.any() else 0
        dtype = np.uint8 if steps.max(where=usable, initial=base) - base < 255 else np.uint16
        return cls(np.clip(steps - base, 0, np.iinfo(dtype).max).astype(dtype), base)

    @functools.cached_property
    def table(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            table: np.ndarray = np.exp2((np.arange(np.iinfo(self.codes.dtype).max + 1) + self.base) / _STEPS)
        table[0], table[-1] = 0.0, np.inf
        return table

    def flat(self, index: Any = ...) -> np.ndarray:
        """The sizes at `index`, flat."""
        sizes: np.ndarray = self.table.take(self.codes[index].reshape(-1))
        return sizes


@dataclasses.dataclass(frozen=True, eq=False)
class LeafNoise:
    """`sigma` is the standard deviation of the difference between two correct programs."""

    sigma: Levels | None  # None for an exact dtype.
    noisy: int  # How many elements the noise moved.
    rms_limit: float
    relative: float  # The root mean square of sigma over that of the values.
    standing: Standing = "healthy"
    reach: Levels | None = None  # How far flipped decisions can move each element.
    decisions: tuple[str, ...] = ()  # The lines of those decisions.
    causes: tuple[Cause, ...] = ()  # Their kinds.

    def fits(self, value: np.ndarray) -> bool:
        """Whether this could be the noise of such an array."""
        shapes = {levels.codes.shape for levels in (self.sigma, self.reach) if levels is not None}
        return shapes <= {value.shape} and (self.sigma is not None) == is_inexact(value.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """Each leaf's noise, and the limit on any one element, in sigmas."""

    leaves: Mapping[Path, LeafNoise]
    element_limit: float
    notes: tuple[str, ...] = ()  # For every report.
    warnings: tuple[str, ...] = ()  # For whoever records the noise.
    # Whether any output has the noise of half precision, or of an accelerator. Early pins do not say.
    is_coarse: bool | None = None

    def describe(self, path: Path) -> str:
        """One leaf's noise in a few words."""
        leaf = self.leaves.get(path)
        if leaf is None:
            return "not measured"
        size = "exact" if leaf.sigma is None else f"{leaf.relative:.1e} of its size"
        flags = [leaf.standing] * (leaf.standing != "healthy") + ["fragile"] * (leaf.reach is not None)
        return ", ".join([size, *flags])
