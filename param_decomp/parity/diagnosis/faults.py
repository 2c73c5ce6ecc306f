"""Small faults that can be planted in a program's operations, all switched at run time."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..tracing.interpreter import Interpreter
from ..tracing.program import Block, Op, Var


class Form(enum.Enum):
    SCALED = "result scaled"
    CONSTANT = "constant changed"
    ROUNDED = "result rounded to bfloat16"
    DROPPED = "term dropped"


@dataclasses.dataclass(frozen=True)
class Fault:
    """`operand` is the constant that changes, the term that is dropped, or the case that is always taken."""

    op: Op
    form: Form
    operand: int = 0


def possible_faults(block: Block) -> list[Fault]:
    """Every fault that can be planted in an operation with a real result and a line of the user's."""
    ops = [op for op in block.walk() if not op.bodies]
    # JAX's own guards against NaN and its arithmetic on constants are not the user's to exercise.
    settled: set[Var] = set()
    for op in ops:
        if op.name in ("is_finite", "ne", "eq") or all(
            v.literal is not None or v in settled for v in op.inputs
        ):
            settled.update(op.outputs)
    faults = []
    for op in ops:
        if op.source is None or op.name == "name" or not op.outputs or not _is_real(op.outputs[0]):
            continue
        faults.append(Fault(op, Form.SCALED))
        if op.outputs[0].dtype.itemsize > 2:
            faults.append(Fault(op, Form.ROUNDED))
        live = [var.literal is None and var not in settled for var in op.inputs]
        for i, var in enumerate(op.inputs):
            if var.literal is not None and _is_real(var) and 0 < abs(float(var.literal)) < np.inf:
                faults.append(Fault(op, Form.CONSTANT, i))
            droppable = (
                live[i] if op.name in ("add", "sub", "mul") else op.name == "select_n" and i and live[0]
            )
            if droppable and not op.is_backward:
                faults.append(Fault(op, Form.DROPPED, i))
    return faults


class FaultyInterpreter(Interpreter):
    """Plants `faults[chosen]` with relative size `size`. Both may be traced, and -1 plants none."""

    def __init__(self, faults: Sequence[Fault], chosen: Any, size: Any) -> None:
        super().__init__()
        self.chosen, self.size = chosen, size
        self.faults: dict[Op, list[tuple[int, Fault]]] = {}
        for number, fault in enumerate(faults):
            self.faults.setdefault(fault.op, []).append((number, fault))

    def apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        planted = [(self.chosen == number, fault) for number, fault in self.faults.get(op, ())]
        for active, fault in planted:
            value = operands[fault.operand] if op.inputs else None
            if fault.form is Form.CONSTANT:
                operands[fault.operand] = self._scaled(value, active)
            elif fault.form is Form.DROPPED and op.name == "select_n":
                operands[0] = _either(active, fault.operand - 1, operands[0])
            elif fault.form is Form.DROPPED:
                operands[fault.operand] = _either(active, op.name == "mul", value)
        results = self.compute(op, operands)
        for active, fault in planted:
            if fault.form is Form.SCALED:
                results[0] = self._scaled(results[0], active)
            elif fault.form is Form.ROUNDED:
                results[0] = _either(active, lax.reduce_precision(results[0], 8, 7), results[0])
        return results

    def _scaled(self, value: Any, active: Any) -> Any:
        return _either(active, value * (1 + self.size), value)


def _either(active: Any, faulty: Any, value: Any) -> Any:
    return jnp.where(active, jnp.asarray(faulty).astype(value.dtype), value)


def _is_real(var: Var) -> bool:
    return isinstance(var.dtype, np.dtype) and bool(jnp.issubdtype(var.dtype, jnp.floating))
