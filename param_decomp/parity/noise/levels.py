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
"""Noise hides the value of a swamped leaf. It does so too for a vanishing one, which in exact arithmetic is
zero, or the same as an input."""
Cause = Literal["branch", "quantiser", "solver"]
"""A kind of decision. Those of a solver lie in a while loop, and any that is no quantiser's is a branch."""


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
        """Return the sizes at `index`, flat."""
        sizes: np.ndarray = self.table.take(self.codes[index].reshape(-1))
        return sizes


@dataclasses.dataclass(frozen=True, eq=False)
class LeafNoise:
    """One output's noise. `sigma` is the standard deviation of the difference of two correct programs."""

    sigma: Levels | None  # None for an exact dtype.
    noisy: int  # How many elements the noise moved.
    element_limit: float  # In sigmas, on the largest error,
    rms_limit: float  # and on their root mean square.
    relative: float  # The root mean square of sigma over that of the values.
    standing: Standing = "healthy"
    reach: Levels | None = None  # How far flipped decisions can move each element.
    decisions: tuple[str, ...] = ()  # The lines of those decisions.
    causes: tuple[Cause, ...] = ()  # Their kinds.
    is_coarse: bool = False  # Whether half precision or an accelerator goes into it.
    unchecked: int = 0  # How many elements the noise swamps.

    def fits(self, value: Any) -> bool:
        """Whether this could be the noise of such a value."""
        if not isinstance(value, np.ndarray):
            return False
        return self._shapes <= {value.shape} and (self.sigma is not None) == is_inexact(value.dtype)

    def with_sigma(self, sigma: np.ndarray) -> "LeafNoise":
        """Return this noise with another sigma, which may be flat."""
        assert self.sigma is not None
        return dataclasses.replace(self, sigma=Levels.of(sigma.reshape(self.sigma.codes.shape)))

    def at_least(self, other: "LeafNoise") -> "LeafNoise":
        """Take the larger of two noises for each element. Noise of another shape or dtype is ignored."""
        if len(self._shapes | other._shapes) > 1 or (self.sigma is None) != (other.sigma is None):
            return self
        return dataclasses.replace(
            other,
            sigma=_larger(self.sigma, other.sigma),
            reach=_larger(self.reach, other.reach),
            standing="vanishing" if self.standing == "vanishing" else other.standing,
            decisions=tuple(dict.fromkeys((*other.decisions, *self.decisions))),
            causes=tuple(sorted({*self.causes, *other.causes})),
            is_coarse=self.is_coarse or other.is_coarse,
        )

    def at_most(self, other: "LeafNoise") -> "LeafNoise":
        """Take the smaller of two sigmas for each element. The leaf is swamped only if both swamp it."""
        assert self.sigma is not None and other.sigma is not None
        sigma = np.minimum(self.sigma.flat(), other.sigma.flat())
        return dataclasses.replace(
            self.with_sigma(sigma),
            relative=min(self.relative, other.relative),
            standing=other.standing if self.standing != "healthy" else "healthy",
            unchecked=min(self.unchecked, other.unchecked),
        )

    @property
    def _shapes(self) -> set[tuple[int, ...]]:
        return {levels.codes.shape for levels in (self.sigma, self.reach) if levels is not None}


class UnknownOp(NamedTuple):
    """An operation without a rule, and whether it holds a program that was not followed."""

    place: str
    has_program: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Noise:
    """The noise of each of a program's outputs."""

    leaves: Mapping[Path, LeafNoise]
    unknown_ops: tuple[UnknownOp, ...] = ()

    def describe(self, path: Path) -> str:
        """Put one leaf's noise in a few words."""
        leaf = self.leaves.get(path)
        if leaf is None:
            return "not measured"
        words = ["exact" if leaf.sigma is None else f"{leaf.relative:.1e} of its size"]
        if leaf.standing != "healthy":
            words.append(leaf.standing)
        return ", ".join([*words, "fragile"] if leaf.reach else words)


def _larger(one: Levels | None, other: Levels | None) -> Levels | None:
    if one is None or other is None or one is other:
        return one or other
    return Levels.of(np.maximum(one.flat(), other.flat()).reshape(one.codes.shape))
