"""The noise of one program: which method of which rule each operation gets, and with what facts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.custom_batching import sequential_vmap

from ..accelerators import Accelerator
from ..programs.program import Block, Op
from .facts import Facts
from .lanes import Lane, Mode, OpControls
from .namespaces import JAX
from .quirks import Compute, Quirk, noisy_quirks
from .rules.rule import Kind, OpFacts, Step
from .rules.table import UNKNOWN, kind_of, rule_of
from .rules.widths import roundoff_of


@dataclasses.dataclass(frozen=True)
class OpNoise:
    """The `Override` that adds one operation's noise.

    Operations with equal overrides and signatures share compiled code.
    """

    kind: Kind
    facts: OpFacts | None = None
    unit: float = 0.0
    quirk: Quirk | None = None

    def __call__(
        self, op: Op, compute: Compute, operands: list[Any], op_controls: OpControls
    ) -> Sequence[Any]:
        rule = UNKNOWN if self.kind is Kind.UNKNOWN else rule_of(op)
        if not rule.batches and operands:
            compute = _lane_by_lane(compute)
        if self.facts is None:
            return compute(operands)
        method = rule.decides if self.kind in (Kind.DECISION, Kind.QUANTISER) else rule.rounds
        assert method is not None, f"The rule for {op.name} has no method for the kind {self.kind.name}."
        step = Step(op, rule, self.facts, self.unit, operands, compute, op_controls, JAX)
        return self.quirk.run_with_noise(step, method) if self.quirk else method(step)


class NoiseModel:
    """A program's operations, sorted by kind. None of its roundings counts as coarser than `coarsest`.

    The errors of a `device` come on top of a CPU's.
    """

    def __init__(self, block: Block, coarsest: float = math.inf, device: Accelerator | None = None) -> None:
        self.coarsest = coarsest
        self.quirks = noisy_quirks(block, device, coarsest)
        # Devices that add the same noise to a program share its compilation.
        self.key = coarsest, tuple(map(self.quirks.get, block.walk()))
        self.kinds = {op: kind_of(op) for op in block.walk() if not op.bodies}
        self.numbers = {op: number for number, op in enumerate(self.kinds)}
        self.decisions = {op: i for i, op in enumerate(self.of_kind(Kind.DECISION, Kind.QUANTISER))}
        self.facts = Facts(block, self.kinds, coarsest, {op for op, x in self.quirks.items() if x.is_coarse})

    def of_kind(self, *kinds: Kind) -> list[Op]:
        return [op for op, kind in self.kinds.items() if kind in kinds]

    def override_for(self, op: Op) -> OpNoise | None:
        """Return an operation's noise, or None if it runs as it is."""
        kind = self.kinds[op]
        if kind is Kind.EXACT or not all(var.size for var in (*op.inputs, *op.outputs)):
            return None if rule_of(op).batches else OpNoise(Kind.EXACT)
        return OpNoise(kind, self.facts.of(op), min(roundoff_of(op), self.coarsest), self.quirks.get(op))

    def controls_for(self, op: Op, lane: Lane) -> OpControls:
        """Return one operation's controls, for one lane or for an axis of them."""
        number, shape = self.numbers[op], np.shape(lane.seed)
        # The golden ratio, made odd.
        salt = np.full(shape, ((number + 1) * 0x9E3779B9 | 1) % 2**32, np.uint32)
        mode = (
            lane.modes[..., self.decisions[op]] if op in self.decisions else np.full(shape, Mode.OWN, np.int8)
        )
        gains = lane.fine_gain, lane.coarse_gain
        if lane.enabled_ops is not None:
            gains = gains[0] * lane.enabled_ops[..., number], gains[1] * lane.enabled_ops[..., number]
        return OpControls(lane.seed, salt, *gains, mode)


def _lane_by_lane(compute: Compute) -> Compute:
    return lambda operands: list(sequential_vmap(lambda *xs: compute(xs))(*operands))
