"""A `Rule`, which is one row of the table, and the `Step` on which its methods work."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from ...programs.program import Op
from ..exact.values import ExactMethod
from ..lanes import Mode, lane_zero, previous_lane
from ..namespaces import JAX, ArrayNamespace
from .widths import FLOAT32, Widen, with_wider_dtypes

# The relative error of rounding to nearest has a standard deviation of 0.43 unit roundoffs, averaged
# over significands that follow Benford's law.
ROUNDING = 0.43


class Kind(enum.Enum):
    """How an operation responds to rounding."""

    EXACT = "moves, chooses or relabels values"
    ROUNDING = "makes an error of its own"
    DECISION = "jumps when its operand crosses a boundary"
    QUANTISER = "is a decision that puts its operand on a coarse grid, on purpose"
    UNKNOWN = "has no rule"


Method = Callable[["Step"], Sequence[Any]]
"""A function that returns an operation's results with their noise."""
Example = Callable[[Any, Any], Any]
"""A JAX function of two square matrices."""
Interval = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Rule:
    """All that we know of one primitive. On integers alone, every operation is exact whatever its rule."""

    # A function that uses the primitive. The tests hold the rule to the error of each such use.
    example: Example
    # A function of the operation, where its dtypes or parameters decide.
    kind: Kind | Callable[[Op], Kind]
    # The method for when it is of the kind ROUNDING, and for when it is a DECISION or a QUANTISER.
    rounds: Method | None = None
    decides: Method | None = None
    # Where its first operand and its result lie. Noise is kept inside both, so that it makes no NaN.
    domain: Interval | None = None
    bounds: Interval | None = None
    # How it is computed on operands that are held in a wider dtype than it was traced for.
    widen: Widen = with_wider_dtypes
    # Gives a plain JAX function that it equals. That function is then traced in its place.
    definition: Callable[[Op], Callable[..., Any] | None] | None = None
    # Whether a device runs it on its matrix unit, which may round the operands and adds in float32.
    on_matrix_unit: bool = False
    # Whether its result is always whole (True) or next to never (False). None: whole if its operands are.
    gives_whole: bool | None = None
    # Whether `vmap` can batch it. If not, it runs lane by lane.
    batches: bool = True
    # Whether its operands may be swapped, and the operand that makes it do nothing.
    commutes: bool = False
    neutral: float | None = None
    # How a proof follows it. With None, its results are unknown functions of its operands, which is sound.
    exact: ExactMethod | None = None


class OperandFacts(NamedTuple):
    """What is known of an operand before the program runs."""

    is_noisy: bool  # Something upstream of it rounds.
    may_be_whole: bool
    is_literal: bool
    is_decimal: bool  # A constant that no float holds exactly, such as 0.1.
    is_power_of_two: bool
    is_from_bits: bool  # Made by a bitcast, as a random draw is.


class OpFacts(NamedTuple):
    """All that a method may know of the program around its operation."""

    operands: tuple[OperandFacts, ...]
    is_only_scaled: bool  # Its result is only ever multiplied or divided by something.
    is_gate: bool  # And that something is its own operand, as with the sigmoid in x * sigmoid(x).


@dataclasses.dataclass
class Step:
    """One operation of a noisy run, as its method sees it: one lane in JAX, and all lanes in NumPy.

    A float that is narrower than float32 is held as float32, and only its noise is coarse. `unit` is the
    unit roundoff of that noise, and `compute` gives the operation's results for any such operands.
    """

    op: Op
    rule: Rule
    facts: OpFacts
    unit: float
    operands: list[Any]
    compute: Callable[[Sequence[Any]], list[Any]]
    controls: Any  # The source of random errors: `OpControls` in JAX, and `NumpyNoise` in NumPy.
    xp: ArrayNamespace

    @property
    def storage_unit(self) -> float:
        """Return the unit roundoff of the dtype that values and accumulators are held in."""
        return min(self.unit, FLOAT32)

    @property
    def may_be_whole(self) -> bool:
        """Return whether the operands could all be whole numbers."""
        return all(operand.may_be_whole for operand in self.facts.operands)

    @functools.cached_property
    def result(self) -> Any:
        """Compute the first result, without this operation's noise."""
        return self.compute(self.operands)[0]

    def perturb(
        self,
        value: Any,
        roundoffs: Any = ROUNDING,
        *,
        size: Any = None,
        unit: float | None = None,
        axes: Sequence[int] = (),
        stream: int = 0,
    ) -> Any:
        """Add noise whose standard deviation is so many unit roundoffs of `size`, or of `value` itself.

        In JAX, equal elements get equal noise unless they lie apart along one of `axes`, and two calls on one
        value get independent noise only if their `stream` differs.
        """
        return self.controls.perturb(value, size, roundoffs, unit or self.unit, axes, stream)

    def with_operands(self, operands: list[Any]) -> "Step":
        """Return the same step on other operands."""
        return Step(self.op, self.rule, self.facts, self.unit, operands, self.compute, self.controls, self.xp)

    def decide(self, own: Any) -> Any:
        """Return the outcome of a decision that this lane, left to itself, would make as `own`."""
        original, leaders = lane_zero(own), previous_lane(own)
        followed = jnp.where((self.controls.mode == Mode.FOLLOW) & (leaders != original), leaders, own)
        return jnp.where(self.controls.mode == Mode.REPLAY, original, followed)


def is_whole(*values: Any, xp: ArrayNamespace = JAX) -> Any:
    """Return where all the values are whole numbers."""
    return functools.reduce(xp.logical_and, [value == xp.floor(value) for value in values])
