"""Small faults that can be planted in a program's operations, all switched at run time."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..engine.interpreter import Interpreter
from ..programs.program import Block, Op, Var

_KEEP_A_MAXIMUM = ("broadcast_in_dim", "convert_element_type", "max", "reshape", "stop_gradient")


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
    # Softmax subtracts the maximum only to stay in range, so dropping that is meant to change nothing.
    maxima: set[Var] = set()
    for op in ops:
        if op.name == "reduce_max" or (op.name in _KEEP_A_MAXIMUM and maxima.intersection(op.inputs)):
            maxima.update(op.outputs)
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
            if droppable and not op.is_backward and not (op.name == "sub" and i and var in maxima):
                faults.append(Fault(op, Form.DROPPED, i))
    return faults


class Switches(NamedTuple):
    """Which faults are planted, as two arrays with an entry for each.

    Comparing each fault's number with a chosen one would take a constant for each, and XLA's time to
    compile grows with the square of those.
    """

    active: Any
    factor: Any  # 1 where the fault is not planted.

    @classmethod
    def of(cls, count: int, chosen: int | None, size: float) -> "Switches":
        """Fault number `chosen` alone, at a relative size."""
        active = np.arange(count) == chosen
        return cls(active, np.where(active, 1 + size, 1).astype(np.float32))


class FaultyInterpreter(Interpreter):
    """Plants those of `faults` that the switches, which may be traced, turn on."""

    def __init__(self, faults: Sequence[Fault], switches: Switches) -> None:
        super().__init__()
        self.switches = switches
        self.faults: dict[Op, list[tuple[int, Fault]]] = {}
        for number, fault in enumerate(faults):
            self.faults.setdefault(fault.op, []).append((number, fault))

    def apply(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        planted = self.faults.get(op, ())
        for number, fault in planted:
            value = operands[fault.operand] if op.inputs else None
            if fault.form is Form.CONSTANT:
                operands[fault.operand] = self._scaled(number, value)
            elif fault.form is Form.DROPPED and op.name == "select_n":
                operands[0] = self._either(number, fault.operand - 1, operands[0])
            elif fault.form is Form.DROPPED:
                operands[fault.operand] = self._either(number, op.name == "mul", value)
        results = self.compute(op, operands)
        for number, fault in planted:
            if fault.form is Form.SCALED:
                results[0] = self._scaled(number, results[0])
            elif fault.form is Form.ROUNDED:
                results[0] = self._either(number, lax.reduce_precision(results[0], 8, 7), results[0])
        return results

    def _scaled(self, number: int, value: Any) -> Any:
        wide = value if value.dtype.itemsize >= 4 else value.astype(np.float32)
        return (wide * lax.index_in_dim(self.switches.factor, number, keepdims=False)).astype(value.dtype)

    def _either(self, number: int, faulty: Any, value: Any) -> Any:
        active = lax.index_in_dim(self.switches.active, number, keepdims=False)
        return jnp.where(active, jnp.asarray(faulty).astype(value.dtype), value)


def _is_real(var: Var) -> bool:
    return isinstance(var.dtype, np.dtype) and bool(jnp.issubdtype(var.dtype, jnp.floating))
