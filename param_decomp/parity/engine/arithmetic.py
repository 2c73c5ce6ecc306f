"""An `Arithmetic`: how numbers behave in one run of a program. Both runners take one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..programs.program import Block, Op, Var
from .faults import Faults
from .host import default_device
from .noise_model import NoiseModel
from .products import cpu_lacks_algorithm, emulate_algorithm
from .quirks import Compute, Simulation
from .rules.rule import Kind
from .rules.table import kind_of, rule_of
from .rules.widths import TO_FLOAT32, TO_FLOAT64, Widths, names_algorithm

Override = Callable[[Op, Compute, list[Any], Any], Sequence[Any]]
"""What an arithmetic does to one operation.

It takes the operation, a function that computes it, its operands and its controls, and returns its results.
An override is a hashable value that is fixed before the run. Its controls hold whatever changes between runs.
"""


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """Floats are held at least `bits` wide, and operations may get noise, faults or a device's quirks.

    A run in it takes `controls`: a `Lane` for `noise`, `Switches` for `faults`, and else None.
    """

    bits: int = 0
    noise: NoiseModel | None = None
    faults: Faults | None = None
    simulation: Simulation | None = None

    @property
    def key(self) -> Hashable:
        """Return a key that is equal for arithmetics that do the same to programs of one signature."""
        return self.bits, self.noise and self.noise.key, self.faults, self.simulation and self.simulation.key

    @property
    def widths(self) -> Widths:
        return {0: {}, 32: TO_FLOAT32, 64: TO_FLOAT64}[self.bits]

    def widen(self, value: Any) -> Any:
        """Cast a value to the dtype that this arithmetic holds it in."""
        dtype = self.widths.get(getattr(value, "dtype", None))
        return value if dtype is None else value.astype(dtype)

    def input_dtype(self, var: Var) -> Any:
        """Return the dtype to convert an input to, or None for one that is held wider and may come wider."""
        return None if var.dtype in self.widths else var.dtype

    def override_for(self, op: Op) -> Override | None:
        """Return what this arithmetic does to an operation, or None if it runs as it is."""
        overrides = self.noise or self.faults or self.simulation
        return overrides.override_for(op) if overrides else None

    def controls_for(self, op: Op, controls: Any) -> Any:
        """Return the part of a run's controls that one operation's override takes."""
        overrides = self.noise or self.faults or self.simulation
        return overrides.controls_for(op, controls) if overrides else None

    def apply(
        self, op: Op, override: Override | None, operands: Sequence[Any], op_controls: Any
    ) -> Sequence[Any]:
        """Compute the results of an operation that is not control flow."""
        compute, values = functools.partial(self._compute, op), [self.widen(x) for x in operands]
        with op.primitive.context():
            return override(op, compute, values, op_controls) if override else compute(values)

    def can_widen(self, op: Op) -> bool:
        """Return False for an operation without a rule, which must run on the floats it was traced for."""
        return bool(op.bodies) or kind_of(op) is not Kind.UNKNOWN or not self.widens(op)

    def widens(self, op: Op) -> bool:
        """Return whether the operation runs at a higher precision than it was traced for."""
        widths = self.widths
        is_narrow = any(var.dtype in widths for var in (*op.inputs, *op.outputs))
        return is_narrow or bool(self.bits and names_algorithm(op))

    def _compute(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        if not (self.widens(op) or (self.bits and rule_of(op).on_matrix_unit)):
            if cpu_lacks_algorithm(op) and default_device().platform == "cpu":
                return list(emulate_algorithm(op, operands))
            return op.primitive(operands, op.params)
        return [self.widen(result) for result in rule_of(op).widen(op, operands, self.widths)]


PLAIN = Arithmetic()
"""Each operation as JAX does it."""


def wide(bits: int) -> Arithmetic:
    """Return the arithmetic in which only a quantiser rounds below float32, or below float64."""
    return Arithmetic(bits)


def noisy(block: Block, coarsest: float = math.inf) -> Arithmetic:
    """Return the arithmetic in which each operation makes the random error that its rule gives it.

    No error is coarser than `coarsest`. Half precision is held in float32 and only its noise is coarse, since
    XLA may skip any of its roundings.
    """
    return Arithmetic(32, noise=NoiseModel(block, coarsest))
