"""What is known of each value before the program runs."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs import moves
from ..programs.gates import find_gates
from ..programs.program import Block, Op, Var
from .rules.rule import Kind, OperandFacts, OpFacts
from .rules.table import rule_of
from .rules.widths import FLOAT32, roundoff_of

# A constant with more significant bits than half of float32's 24 was rounded when it was written: 0.1 was,
# and 0.375 was not.
_EXACT_CONSTANT_BITS = 12
_INEXACT_KINDS = (Kind.ROUNDING, Kind.UNKNOWN)


class Facts:
    """Properties of values, followed through a program. No rounding counts as coarser than `coarsest`.

    The operations in `narrowing` round below float32 although their dtypes do not say so.
    """

    def __init__(self, block: Block, kinds: Mapping[Op, Kind], coarsest: float, narrowing: set[Op]) -> None:
        self._kinds, self._coarsest, self._narrowing = kinds, coarsest, narrowing
        self.noisy: set[Var] = set()  # Downstream of any rounding.
        self.coarse: set[Var] = set()  # Downstream of a rounding below float32.
        self._fractional: set[Var] = set()  # Not worth testing for whole numbers.
        self._from_bits: set[Var] = set()
        self._decimals: set[Var] = set()
        self._readers: dict[Var, list[Op]] = collections.defaultdict(list)
        self._gates = find_gates(block)
        self._visit(block)
        for op in block.walk():
            for var in op.inputs:
                self._readers[var].append(op)

    def of(self, op: Op) -> OpFacts:
        """Return what the operation's rule may know."""
        factors = self._factors_of(op.outputs[0])
        is_gate = op in self._gates and bool(factors) and all(var.literal is None for var in factors)
        return OpFacts(tuple(map(self._of_operand, op.inputs)), bool(factors), is_gate)

    def _of_operand(self, var: Var) -> OperandFacts:
        is_real = is_inexact(var.dtype) and var.dtype.kind != "c"
        return OperandFacts(
            is_noisy=var in self.noisy,
            may_be_whole=self._may_be_whole(var) if is_real else not is_inexact(var.dtype),
            is_literal=var.literal is not None,
            is_decimal=var in self._decimals,
            is_power_of_two=is_real and var.literal is not None and abs(math.frexp(var.literal)[0]) == 0.5,
            is_from_bits=var in self._from_bits,
        )

    def _factors_of(self, var: Var) -> list[Var]:
        """Return what a value is multiplied or divided by, if that is all that is done with it."""
        readers = self._readers[var]
        if any(op.name not in ("mul", "div") or (op.name == "div" and op.inputs[1] is var) for op in readers):
            return []
        return [other for op in readers for other in op.inputs if other is not var]

    def _may_be_whole(self, var: Var) -> bool:
        if var.literal is None:
            return var not in self._fractional
        value = np.asarray(var.literal).astype(complex).real
        return bool(value == np.floor(value))

    def _visit(self, block: Block) -> None:
        for op in block.ops:
            if op.bodies:
                self._visit_control(op)
                continue
            is_inexact_op = self._kinds[op] in _INEXACT_KINDS
            floats = [var for var in op.inputs if is_inexact(var.dtype)]
            if is_inexact_op or not self.noisy.isdisjoint(op.inputs):
                self.noisy.update(op.outputs)
            is_coarse = op in self._narrowing or (
                is_inexact_op and min(roundoff_of(op), self._coarsest) > FLOAT32
            )
            if is_coarse or not self.coarse.isdisjoint(floats):
                self.coarse.update(op.outputs)
            gives_whole = rule_of(op).gives_whole
            if gives_whole is None:
                # Arithmetic needs all its operands whole. A selection may be whole from any one of them.
                gives_whole = not floats or (all if is_inexact_op else any)(map(self._may_be_whole, floats))
            if not gives_whole:
                self._fractional.update(op.outputs)
            if op.name == "bitcast_convert_type":
                self._from_bits.update(op.outputs)
            self._decimals.update(filter(is_decimal, op.inputs))
            if len(op.inputs) == 1 and op.inputs[0] in self._decimals and _passes_values_on(op):
                self._decimals.update(op.outputs)

    def _visit_control(self, op: Op) -> None:
        """Visit the bodies until nothing more is learnt, since a loop's results feed its next trip."""
        count = -1
        while count != (count := len(self.noisy) + len(self.coarse)):
            for body in op.bodies:
                self._propagate(op.inputs, body.inputs)
                self._propagate(op.bodies[-1].outputs[: op.carried], body.inputs)
                self._visit(body)
        for body in op.bodies[-1:] if op.name == "while" else op.bodies:
            self._propagate(body.outputs, op.outputs)
        self._propagate(op.inputs[: op.carried], op.outputs)

    def _propagate(self, sources: Sequence[Var], targets: Sequence[Var]) -> None:
        for known in (self.noisy, self.coarse):
            known.update(target for source, target in zip(sources, targets, strict=False) if source in known)


def maxima(block: Block) -> set[Var]:
    """Return each maximum, and the values that only move or select it.

    Softmax subtracts one to stay in range. That is meant to change nothing, and to have no gradient.
    """
    found: set[Var] = set()
    for op in block.walk():
        if op.name == "reduce_max" or (_passes_values_on(op) and not found.isdisjoint(op.inputs)):
            found.update(op.outputs)
    return found


def _passes_values_on(op: Op) -> bool:
    """Return whether an operation is a cast, or is exact whatever its operands and parameters are."""
    return rule_of(op).kind is Kind.EXACT or op.name in moves.CASTS


def is_decimal(var: Var) -> bool:
    """Return whether a variable is a constant that no float holds exactly, such as 0.1."""
    if var.literal is None or var.dtype not in (np.float32, np.float64):
        return False
    value = float(var.literal)
    is_exact = value.is_integer() or (math.frexp(value)[0] * 2**_EXACT_CONSTANT_BITS).is_integer()
    return math.isfinite(value) and not is_exact
