"""What is known of each value before the program runs."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..comparison.tolerances import is_inexact
from ..programs.program import Block, Op, Var

# A constant with more significant bits than this was rounded when it was written: 0.1 was, 0.375 was not.
_MEANT_BITS = 12


@dataclasses.dataclass
class Facts:
    """Sets of variables."""

    noisy: set[Var] = dataclasses.field(default_factory=set)  # Downstream of any noise.
    coarse: set[Var] = dataclasses.field(default_factory=set)  # Downstream of a rounding below float32.
    fractional: set[Var] = dataclasses.field(default_factory=set)  # Not worth testing for whole numbers.
    from_bits: set[Var] = dataclasses.field(default_factory=set)  # Made by a bitcast, as random draws are.
    decimals: set[Var] = dataclasses.field(default_factory=set)  # Constants that no float holds, such as 0.1.

    readers: dict[Var, list[Op]] = dataclasses.field(default_factory=dict)

    def factors_of(self, var: Var) -> list[Var]:
        """What a value is multiplied by, if that is all that is done with it."""
        readers = self.readers.get(var, [])
        if any(op.name not in ("mul", "div") or (op.name == "div" and op.inputs[1] is var) for op in readers):
            return []
        return [other for op in readers for other in op.inputs if other is not var]

    def may_be_whole(self, var: Var) -> bool:
        if var.literal is not None:
            value = np.asarray(var.literal).astype(complex).real
            return bool(value == np.floor(value))
        return var not in self.fractional


def analyse(
    block: Block,
    is_noisy: Callable[[Op], bool],
    is_coarse: Callable[[Op], bool],
    is_irrational: Callable[[Op], bool],
) -> Facts:
    """Follow these properties of operations through a program."""
    facts = Facts()

    def flow(sources: Sequence[Var], targets: Sequence[Var]) -> None:
        for known in (facts.noisy, facts.coarse):
            known.update(target for source, target in zip(sources, targets, strict=False) if source in known)

    def visit_control(op: Op) -> None:
        count = -1
        while count != (count := len(facts.noisy) + len(facts.coarse)):
            for body in op.bodies:
                flow(op.inputs, body.inputs)
                flow(op.bodies[-1].outputs[: op.carried], body.inputs)
                visit(body)
        for body in op.bodies[-1:] if op.name == "while" else op.bodies:
            flow(body.outputs, op.outputs)
        flow(op.inputs[: op.carried], op.outputs)

    def visit(block: Block) -> None:
        for op in block.ops:
            if op.bodies:
                visit_control(op)
                continue
            if is_noisy(op) or not facts.noisy.isdisjoint(op.inputs):
                facts.noisy.update(op.outputs)
            floats = [var for var in op.inputs if is_inexact(var.dtype)]
            if is_coarse(op) or not facts.coarse.isdisjoint(floats):
                facts.coarse.update(op.outputs)
            wholes = [facts.may_be_whole(var) for var in floats]
            # Arithmetic needs all its operands whole. A selection or a rounding may be whole from any.
            inherits = not all(wholes) and (is_noisy(op) or not any(wholes))
            if is_irrational(op) or (inherits and op.name not in ("floor", "ceil", "round", "sign")):
                facts.fractional.update(op.outputs)
            if op.name == "bitcast_convert_type":
                facts.from_bits.update(op.outputs)
            facts.decimals.update(filter(_is_decimal, op.inputs))
            if (
                op.name in ("convert_element_type", "broadcast_in_dim", "neg")
                and op.inputs[0] in facts.decimals
            ):
                facts.decimals.update(op.outputs)

    visit(block)
    for op in block.walk():
        for var in op.inputs:
            facts.readers.setdefault(var, []).append(op)
    return facts


def _is_decimal(var: Var) -> bool:
    if var.literal is None or var.dtype not in (np.float32, np.float64):
        return False
    value = float(var.literal)
    return math.isfinite(value) and not (
        value.is_integer() or (math.frexp(value)[0] * 2**_MEANT_BITS).is_integer()
    )
