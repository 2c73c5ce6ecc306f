"""One operation of a noisy run, with all that a rule needs to shake it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs.program import Op
from .facts import Facts
from .lanes import Lane, before, clean, shaken

# The relative error of rounding to nearest has a standard deviation of 0.43 unit roundoffs, averaged
# over significands that follow Benford's law.
ROUNDING = 0.43


def unit_roundoff(dtype: Any) -> float:
    """Half the distance from 1 to the next number."""
    return float(jnp.finfo(dtype).eps) / 2


FLOAT32 = unit_roundoff(np.float32)


def roundoff_of(op: Op, coarsest: float) -> float:
    """The unit roundoff of an operation's result, or of its operands if it has no inexact result."""
    dtype = next((var.dtype for var in (*op.outputs, *op.inputs) if is_inexact(var.dtype)), None)
    if dtype is None:
        return 0.0
    own = 2.0 ** -(op.params["mantissa_bits"] + 1) if op.name == "reduce_precision" else 0.0
    return min(max(unit_roundoff(dtype), own), coarsest)


@dataclasses.dataclass(frozen=True)
class Step:
    """`operands` are widened: a dtype below float32 is held as float32, and only its noise is coarse."""

    op: Op
    operands: list[Any]
    compute: Callable[[Sequence[Any]], list[Any]]
    facts: Facts
    lane: Lane
    salt: int
    unit: float
    follows: Any

    @property
    def held_unit(self) -> float:
        """The unit roundoff of the dtype that the values are held in, which is also that of accumulators."""
        return min(self.unit, FLOAT32)

    @property
    def may_be_whole(self) -> bool:
        """Whether the operands could all be whole numbers."""
        floats = [var for var in self.op.inputs if is_inexact(var.dtype)]
        return all(self.facts.may_be_whole(var) and var.dtype.kind != "c" for var in floats)

    @functools.cached_property
    def result(self) -> Any:
        """The first result, without this operation's noise."""
        return self.compute(self.operands)[0]

    def shake(
        self,
        value: Any,
        roundoffs: Any = ROUNDING,
        *,
        size: Any = None,
        unit: float | None = None,
        axes: Sequence[int] = (),
        stream: int = 0,
    ) -> Any:
        """`value` with noise of so many unit roundoffs of `size`. Two draws differ by their `stream`."""
        unit = unit or self.unit
        gain = self.lane.coarse_gain if unit > FLOAT32 else self.lane.fine_gain
        salt = np.uint32((self.salt + stream * 0x3C6EF372) % 2**32)
        return shaken(value, size, roundoffs * np.float32(unit), gain, self.lane.seed, salt, tuple(axes))

    def decide(self, own: Any) -> Any:
        """In a noisy lane, lane 0's decision. Others decide for themselves, or take over a leader's flips."""
        original, leaders = clean(own), before(own)
        followed = jnp.where(self.follows & (leaders != original), leaders, own)
        return jnp.where(self.lane.fine_gain > 0, original, followed)


Rule = Callable[[Step], Sequence[Any]]


def is_whole(*values: Any) -> Any:
    """Where all the values are whole numbers."""
    return functools.reduce(jnp.logical_and, (value == jnp.floor(value) for value in values))
