"""Small faults that can be planted in a program's operations, all switched at run time."""

import collections
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..programs.program import Block, Op, Var
from .facts import maxima
from .quirks import Compute
from .rules.table import rule_of


class Form(enum.Enum):
    SCALED = "result scaled"
    CONSTANT = "constant changed"
    ROUNDED = "result rounded to bfloat16"
    DROPPED = "term dropped"


class Fault(NamedTuple):
    """`operand` is the constant that changes, the term that is dropped, or the case that is always taken."""

    op: Op
    form: Form
    operand: int = 0


class Switches(NamedTuple):
    """Which faults are planted, as two arrays with an entry for each.

    Comparing each fault's number with a chosen one would take a constant for each, and XLA's time to
    compile grows with the square of those.
    """

    active: Any
    factor: Any  # 1 where the fault is not planted.


@dataclasses.dataclass(frozen=True)
class OpFaults:
    """The `Override` that plants one operation's faults. Its controls are the `Switches` of each fault."""

    faults: tuple[tuple[Form, int], ...]

    def __call__(
        self, op: Op, compute: Compute, operands: list[Any], op_controls: list[Switches]
    ) -> Sequence[Any]:
        for (form, i), switch in zip(self.faults, op_controls, strict=True):
            if form is Form.CONSTANT:
                operands[i] = _scale_if_active(switch, operands[i])
            elif form is Form.DROPPED and op.name == "select_n":
                operands[0] = _replace_if_active(switch, i - 1, operands[0])
            elif form is Form.DROPPED:
                operands[i] = _replace_if_active(switch, rule_of(op).neutral, operands[i])
        results = compute(operands)
        for (form, _), switch in zip(self.faults, op_controls, strict=True):
            if form is Form.SCALED:
                results[0] = _scale_if_active(switch, results[0])
            elif form is Form.ROUNDED:
                results[0] = _replace_if_active(switch, lax.reduce_precision(results[0], 8, 7), results[0])
        return results


class Faults:
    """Every fault that can be planted in an operation that has a real result and a line of the user's."""

    def __init__(self, block: Block) -> None:
        self.numbers = {fault: number for number, fault in enumerate(_possible_faults(block))}
        self._by_op: dict[Op, list[Fault]] = collections.defaultdict(list)
        for fault in self.numbers:
            self._by_op[fault.op].append(fault)

    def switches(self, fault: Fault | None, size: float) -> Switches:
        """Return the controls that plant one fault alone, at a relative size."""
        active = np.arange(len(self.numbers)) == (self.numbers[fault] if fault else -1)
        return Switches(active, np.where(active, 1 + size, 1).astype(np.float32))

    def override_for(self, op: Op) -> OpFaults | None:
        return OpFaults(tuple(fault[1:] for fault in self._by_op[op])) if self._by_op[op] else None

    def controls_for(self, op: Op, switches: Switches) -> list[Switches]:
        numbers = (self.numbers[fault] for fault in self._by_op[op])
        return [
            Switches(*(lax.index_in_dim(x, number, keepdims=False) for x in switches)) for number in numbers
        ]


def _possible_faults(block: Block) -> list[Fault]:
    # JAX's own guards against NaN and its arithmetic on constants are not the user's to exercise.
    fixed: set[Var] = set()
    shifts, faults = maxima(block), []
    for op in (op for op in block.walk() if not op.bodies):
        live = [var.literal is None and var not in fixed for var in op.inputs]
        if op.name in ("is_finite", "ne", "eq") or not any(live):
            fixed.update(op.outputs)
        if op.source is None or op.name == "name" or not op.outputs or not _is_real(op.outputs[0]):
            continue
        faults.append(Fault(op, Form.SCALED))
        if op.outputs[0].dtype.itemsize > 2:
            faults.append(Fault(op, Form.ROUNDED))
        for i, var in enumerate(op.inputs):
            if var.literal is not None and _is_real(var) and 0 < abs(float(var.literal)) < np.inf:
                faults.append(Fault(op, Form.CONSTANT, i))
            is_term = (
                rule_of(op).neutral is not None and live[i] and not (op.name == "sub" and i and var in shifts)
            )
            if (is_term or (op.name == "select_n" and i and live[0])) and not op.is_backward:
                faults.append(Fault(op, Form.DROPPED, i))
    return faults


def _scale_if_active(switch: Switches, value: Any) -> Any:
    wide = value if value.dtype.itemsize >= 4 else value.astype(np.float32)
    return (wide * switch.factor).astype(value.dtype)


def _replace_if_active(switch: Switches, faulty: Any, value: Any) -> Any:
    return jnp.where(switch.active, jnp.asarray(faulty).astype(value.dtype), value)


def _is_real(var: Var) -> bool:
    return isinstance(var.dtype, np.dtype) and bool(jnp.issubdtype(var.dtype, jnp.floating))
