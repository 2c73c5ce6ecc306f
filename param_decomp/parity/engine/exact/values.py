"""`Exact`, an array in the exact arithmetic, and the `ExactStep` on which a rule's method works."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...programs.program import Op
from . import constants
from .terms import Oracle, Terms, join, where, whole

# They say where or how precisely an operation runs, or repeat what its name says.
_IDLE_PARAMETERS = {"accuracy", "out_sharding", "sharding", "update_jaxpr", "update_consts"}


class Exponent(NamedTuple):
    """A number with its exponential. Whichever it is, exp(x) = exp(x - log) * exp."""

    log: Terms
    exp: Terms


@dataclasses.dataclass(frozen=True, eq=False)
class Exact:
    """The terms of an array, and what else is known of it.

    A boolean's terms are 0 or 1. An integer's may have overflowed: they are right modulo its dtype's range.
    """

    terms: Terms
    # The array itself, if no argument affects it, and for float32 the same as computed in float64.
    known: np.ndarray | None = None
    wide: np.ndarray | None = None
    # It is 1 where the element is minus infinity. The terms there mean nothing.
    masked: Terms | None = None
    # The maxima and logarithms that were added to it, which `exp` takes out.
    shift: Exponent | None = None
    # The exponential of those, which is a factor of it, and which `log` takes out.
    scale: Exponent | None = None
    # The part of either that was subtracted last. A row shares its maximum, if not the rest of its shift.
    offset: Exponent | None = None
    # Bounds on an integer's terms.
    span: tuple[float, float] = (-math.inf, math.inf)
    is_nonnegative: bool = False

    def map(self, move: Callable[[np.ndarray], Any]) -> "Exact":
        """Rearrange the elements, by a function of arrays with a leading axis of lanes."""
        return merge(move, [self])


def constant(array: np.ndarray, oracle: Oracle) -> Exact:
    """Return the value of a known array."""
    if array.dtype.kind in "biu":
        span = (int(array.min()), int(array.max())) if array.size else (0, 0)
        return Exact(whole(array), array, span=span)
    if array.dtype.kind == "c":
        words = [part.astype(np.float64).view(np.int64) for part in (array.real, array.imag)]
        halves = [whole(word >> bits) for word in words for bits in (0, 32)]
        return Exact(oracle.elementwise("complex constant", *halves), array)
    if not is_real(array.dtype):
        return constant(array.astype(np.int64), oracle)
    numbers = array.astype(np.float64)
    is_finite, is_masked = np.isfinite(numbers), numbers == -np.inf
    residues, wide = constants.read(np.where(is_finite, array, np.zeros((), array.dtype)))
    terms = Terms(residues[None])
    if not (is_finite | is_masked).all():
        terms = where(
            is_finite | is_masked, terms, oracle.elementwise("not finite", whole(np.isnan(numbers)))
        )
    masked = whole(is_masked) if is_masked.any() else None
    wide = np.where(is_finite, wide, numbers)
    return Exact(terms, array, wide, masked, is_nonnegative=bool((numbers >= 0).all()))


@functools.cache
def is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def merge(move: Callable[..., Any], parts: Sequence[Exact]) -> Exact:
    """Make a value each of whose elements is one of the parts'. `move` takes an array for each part."""

    def filled(terms: Sequence[Terms | None], default: int) -> Terms:
        defaults = (Terms(np.broadcast_to(np.int64(default), (1, *part.terms.shape))) for part in parts)
        return join(move, [x or other for x, other in zip(terms, defaults, strict=True)])

    def exponent(found: Sequence[Exponent | None]) -> Exponent | None:
        if not any(found):
            return None
        return Exponent(*(filled([x[i] if x else None for x in found], i) for i in (0, 1)))

    def arrays(found: Sequence[Any]) -> Any:
        return None if any(x is None for x in found) else move(*(x[None] for x in found))[0, ...]

    masks = [part.masked for part in parts]
    masked = filled(masks, 0) if any(masks) else None
    return Exact(
        join(move, [part.terms for part in parts]),
        arrays([part.known for part in parts]),
        arrays([part.wide for part in parts]),
        masked if masked and (masked.degree or masked.residues.any()) else None,
        exponent([part.shift for part in parts]),
        exponent([part.scale for part in parts]),
        exponent([part.offset for part in parts]),
        (min(part.span[0] for part in parts), max(part.span[1] for part in parts)),
        all(part.is_nonnegative for part in parts),
    )


def flatten(value: Exact, oracle: Oracle) -> Terms:
    """Return terms that tell all of a value, with an unknown in the place of minus infinity."""
    if value.masked is None:
        return value.terms
    infinity = oracle.array("minus infinity", (1,) * len(value.terms.shape))
    return value.terms + value.masked.as_choice() * (infinity - value.terms)


@dataclasses.dataclass(frozen=True)
class ExactStep:
    """One operation of an exact run. `numpy` computes it on arrays with a leading axis of lanes."""

    op: Op
    operands: list[Exact]
    oracle: Oracle
    numpy: Callable[..., Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.op.outputs[0].shape

    @property
    def name(self) -> Hashable:
        """Return all that tells this operation's function from another, but for the operands' shapes."""
        params = tuple(item for item in sorted(self.op.params.items()) if item[0] not in _IDLE_PARAMETERS)
        return self.op.name, params, tuple(var.dtype for var in (*self.op.inputs, *self.op.outputs))

    @functools.cached_property
    def aligned(self) -> list[Exact]:
        """Return the operands of an elementwise operation, with axes added to the scalars."""
        rank = len(self.shape)
        return [
            x if len(x.terms.shape) == rank else x.map(lambda a: a.reshape(len(a), *[1] * rank))
            for x in self.operands
        ]

    def unknown_elements(self) -> list[Exact]:
        """Treat the operation as an unknown elementwise function."""
        return [Exact(self.oracle.elementwise(self.name, *(flatten(x, self.oracle) for x in self.aligned)))]

    def unknown_arrays(self, name: Hashable = None) -> list[Exact]:
        """Treat each element of each result as an unknown function of everything. This is always sound."""
        operands = [flatten(x, self.oracle) for x in self.operands]
        return [
            Exact(self.oracle.array((name or self.name, number), var.shape, *operands))
            for number, var in enumerate(self.op.outputs)
        ]


ExactMethod = Callable[[ExactStep], Sequence[Exact]]
"""A function that gives an operation's results in the exact arithmetic."""
