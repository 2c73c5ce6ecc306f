"""`Terms`, the residues of an array of formulas, and the `Oracle`, which gives the unknowns in them."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from . import field
from .field import PRIME

# A denominator of a higher degree would make the chance of a false proof hard to bound.
_HIGHEST_DENOMINATOR = 2**16
# Degrees can double with each operation, and beyond this one they all say the same.
_HUGE = 1e30


class Obstacle(Exception):
    """The exact arithmetic cannot follow a program. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Terms:
    """Rational functions of the unknowns, evaluated at one random point in each lane.

    `residues` is [lanes, ...], with one lane where all agree. `degree` bounds their degree if each reciprocal
    counts as a variable, and `numerator` and `denominator` bound their degrees as single fractions.
    `has_choices` says that some unknown in them takes only a few values, as a mask does.
    """

    residues: np.ndarray
    degree: float = 0
    numerator: float = 0
    denominator: float = 0
    has_choices: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.residues.shape[1:]

    def __add__(self, other: "Terms | int") -> "Terms":
        return self._combine(field.add, self._like(other))

    def __sub__(self, other: "Terms | int") -> "Terms":
        return self._combine(field.subtract, self._like(other))

    def __rsub__(self, other: int) -> "Terms":
        return self._like(other) - self

    def __neg__(self) -> "Terms":
        return 0 - self

    def __mul__(self, other: "Terms | int") -> "Terms":
        other = self._like(other)
        return self.product(other, field.multiply(self.residues, other.residues))

    def __pow__(self, exponent: int) -> "Terms":
        if exponent < 2:
            return self if exponent else self.map(np.ones_like)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def halved(self) -> "Terms":
        return self * ((PRIME + 1) // 2)

    def equals(self, other: "Terms | int") -> np.ndarray:
        """Return where two formulas agree in every lane."""
        return np.asarray((self.residues == self._like(other).residues).all(0))

    def map(self, move: Callable[[np.ndarray], Any]) -> "Terms":
        """Rearrange the residues."""
        return Terms(move(self.residues), self.degree, self.numerator, self.denominator, self.has_choices)

    def as_choice(self) -> "Terms":
        return dataclasses.replace(self, has_choices=True)

    def product(self, other: "Terms", residues: np.ndarray) -> "Terms":
        """Describe residues that are products of these terms with the other's."""
        return Terms(
            residues,
            min(self.degree + other.degree, _HUGE),
            min(self.numerator + other.numerator, _HUGE),
            min(self.denominator + other.denominator, _HUGE),
            self.has_choices or other.has_choices,
        )

    def sums(self, count: int, residues: np.ndarray) -> "Terms":
        """Describe residues that are each a sum of at most `count` of these terms."""
        below = min(self.denominator * count, _HUGE)
        return Terms(residues, self.degree, min(self.numerator + below, _HUGE), below, self.has_choices)

    def sum(self, axes: Sequence[int]) -> "Terms":
        shifted, count = tuple(axis + 1 for axis in axes), math.prod(self.shape[axis] for axis in axes)
        return self.sums(count, field.linear(lambda x: x.sum(shifted), self.residues))

    def _like(self, other: "Terms | int") -> "Terms":
        return other if isinstance(other, Terms) else whole(np.full((1,) * len(self.shape), other))

    def _combine(self, function: Callable[..., np.ndarray], other: "Terms") -> "Terms":
        return Terms(
            function(self.residues, other.residues),
            max(self.degree, other.degree),
            min(max(self.numerator + other.denominator, other.numerator + self.denominator), _HUGE),
            min(self.denominator + other.denominator, _HUGE),
            self.has_choices or other.has_choices,
        )


def whole(numbers: Any) -> Terms:
    """Return the terms of known integers or booleans."""
    array = np.asarray(numbers)[None]
    return Terms((array % np.uint64(PRIME) if array.dtype == np.uint64 else array).astype(np.int64) % PRIME)


def join(move: Callable[..., Any], parts: Sequence[Terms]) -> Terms:
    """Take each residue from one of several arrays."""
    return Terms(
        move(*(part.residues for part in parts)),
        max(part.degree for part in parts),
        max(part.numerator for part in parts),
        max(part.denominator for part in parts),
        any(part.has_choices for part in parts),
    )


def where(condition: np.ndarray, a: Terms, b: Terms) -> Terms:
    return join(functools.partial(np.where, condition), [a, b])


def blend(condition: Terms, a: Terms, b: Terms) -> Terms:
    """Choose `a` where a condition is 1 and `b` where it is 0. If it is unknown, both count."""
    if not condition.degree:
        return where(condition.residues == 1, a, b)
    return b + condition.as_choice() * (a - b)


class Oracle:
    """Gives a random residue to each unknown: an argument, or a function that the field cannot compute.

    The same question always gets the same answer. It counts the questions, to bound the chance of bad luck.
    """

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self._numbers: dict[Hashable, int] = {}
        self._questions, self._reciprocals = 0, 0.0
        self._degree = self._fraction = 1.0
        self._nonnegative: set[tuple[int, ...]] = set()

    @property
    def chance(self) -> float:
        """Bound the probability that any two different formulas among those noted agree in all lanes."""
        return self.chance_with(self.lanes)

    def chance_with(self, lanes: int) -> float:
        """Return what that bound would be in a run with so many lanes."""
        degree = 2 * min(self._fraction, self._degree * (1 + self._reciprocals))
        # Reducing a 64-bit hash makes no residue more than twice as likely as another.
        return float(self._questions**2 * min(1.0, 2 * (degree + 1) / PRIME) ** lanes)

    def note(self, terms: Terms) -> Terms:
        """Count terms that are about to be hashed or compared."""
        self._questions += math.prod(terms.shape)
        self._degree = max(self._degree, terms.degree)
        self._fraction = max(self._fraction, terms.numerator, terms.denominator)
        return terms

    def equal(self, a: Terms, b: Terms) -> np.ndarray:
        return self.note(a - b).equals(0)

    def elementwise(self, name: Hashable, *operands: Terms) -> Terms:
        """Return an unknown function of the operands, element by element."""
        residues = field.scramble(_keys(self._number(name), self.lanes), *(x.residues for x in operands))
        for terms in operands:
            self.note(terms)
        return self.note(Terms(residues, 1, 1))

    def array(self, name: Hashable, shape: tuple[int, ...], *operands: Terms) -> Terms:
        """Return an array in which each element is an unknown function of all of the operands."""
        digest = hashlib.blake2b(repr((self._number(name), shape, [x.shape for x in operands])).encode())
        for terms in operands:
            digest.update(np.broadcast_to(self.note(terms).residues, (self.lanes, *terms.shape)).tobytes())
        generator = np.random.default_rng(np.frombuffer(digest.digest(), np.uint32))
        return Terms(generator.integers(PRIME, size=(self.lanes, *shape)), 1, 1)

    def reciprocal(self, terms: Terms) -> Terms:
        """Return 1 / terms. It is an unknown function where cancelling would be unsound or too deep.

        A choice must not cancel, or `where(m, x / m, 0)` would be `x`.
        """
        size = max(terms.numerator, terms.denominator)
        if terms.has_choices or size > _HIGHEST_DENOMINATOR:
            return self.elementwise("reciprocal", terms)
        is_zero = self.note(terms).residues == 0
        if (is_zero != is_zero[:1]).any():
            raise Obstacle("a denominator came out as zero by chance")
        residues = field.invert(np.where(is_zero, 1, terms.residues))
        self._reciprocals += 2 * size * math.prod(terms.shape)
        result = Terms(residues, min(terms.degree, 1), terms.denominator, terms.numerator)
        if is_zero.any():
            return where(is_zero[0], self.elementwise("reciprocal", terms), result)
        return result

    def learn_nonnegative(self, terms: Terms) -> None:
        self._nonnegative.update(self._elements(terms))

    def is_nonnegative(self, terms: Terms) -> bool:
        """Return whether every formula has been seen as a sum of squares, in either program."""
        return self._nonnegative.issuperset(self._elements(terms))

    def _elements(self, terms: Terms) -> Any:
        return zip(*self.note(terms).residues.reshape(len(terms.residues), -1).tolist(), strict=True)

    def _number(self, name: Hashable) -> int:
        try:
            return self._numbers.setdefault(name, len(self._numbers))
        except TypeError:
            raise Obstacle("an operation has a parameter that cannot be compared") from None


@functools.lru_cache(maxsize=1024)
def _keys(number: int, lanes: int) -> np.ndarray:
    return np.random.default_rng(number).integers(2**64, size=lanes, dtype=np.uint64)
