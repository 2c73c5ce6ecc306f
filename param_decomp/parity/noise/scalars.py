"""Numbers that a float32 program works out from its constants, and loses digits of.

optax corrects Adam's bias by 1 - 0.999 ** step. In float32 that is off by 1e-5, since 0.999 is rounded before
it cancels, while PyTorch and NumPy have it from Python in float64. No rewrite of the data's path causes that
error, so its effect is computed and taken out before the outputs are judged.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax import lax

from ..comparison.host import to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Leaf, Leaves
from ..engine.arithmetic import wide
from ..engine.facts import is_decimal
from ..engine.rules.rule import Kind
from ..engine.rules.table import kind_of
from ..engine.stepwise import SeenValue, run_stepwise
from ..programs.program import Block, Op, Program, Var
from .samples import place_of

# A decay of 0.9999 cancels to a ten-thousandth, and keeps three digits. Beyond twice that, float32 has
# changed the setting itself.
_MOST_CANCELLED = 2e4
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


@dataclasses.dataclass(frozen=True)
class _Cast:
    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
        return [lax.convert_element_type(operands[0], params["new_dtype"])]

    def context(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()


def without_lost_digits(program: Program, actual: Leaves) -> tuple[Leaves, str] | None:
    """The leaves as they would be with those numbers exact, and a note; None if there are no such numbers."""
    rewriter = _ExactScalars()
    block = rewriter.rewritten(program.block)
    if not rewriter.cancelling:
        return None
    # Both runs are in float32, and differ in those numbers alone.
    exact = dataclasses.replace(program, block=block, x64=True, unroll=None)
    worst = 0.0

    def size(seen: SeenValue) -> float:
        nonlocal worst
        own = abs(float(seen.value.item())) if seen.var.size == 1 and seen.var.dtype == _DOUBLE else 0.0
        if seen.op in rewriter.cancelling and own:
            worst = max(worst, max(seen.parents) / own)
        return own

    outputs = dict(zip(exact.names, run_stepwise(exact, wide(32), watch=size, use_numpy=True), strict=True))
    if worst > _MOST_CANCELLED:
        return None
    as_given = dict(zip(program.names, run_stepwise(program, wide(32), use_numpy=True), strict=True))
    leaves = dict(actual)
    for path, (name, value) in actual.items():
        if path in as_given and as_given[path].value.dtype == _SINGLE:
            with np.errstate(all="ignore"):
                moved = np.nan_to_num(outputs[path].value - as_given[path].value, posinf=0, neginf=0)
            leaves[path] = Leaf(name, np.asarray(to_host(value) + moved))
    note = "the candidate loses digits of a constant in float32, and the effect of that was allowed for"
    return leaves, f"{note}: {place_of(rewriter.cancelling[-1])}"


class _ExactScalars:
    """Computes in float64 each number that comes from constants and integers alone, and rounds it once."""

    def __init__(self) -> None:
        self.cancelling: list[Op] = []
        self._doubles: dict[Var, Var] = {}
        self._inexact: set[Var] = set()  # Those that a decimal went into.

    def rewritten(self, block: Block) -> Block:
        return Block(block.inputs, [new for op in block.ops for new in self._in_place_of(op)], block.outputs)

    def _in_place_of(self, op: Op) -> list[Op]:
        if op.bodies:
            return [dataclasses.replace(op, bodies=tuple(map(self.rewritten, op.bodies)))]
        floats = [var for var in op.inputs if is_inexact(var.dtype)]
        is_number = [(var.dtype, var.size) for var in op.outputs] == [(_SINGLE, 1)]
        is_constant = all(
            x.dtype == _SINGLE and (x.literal is not None or x in self._doubles) for x in floats
        )
        is_small = all(var.size == 1 for var in op.inputs)
        is_widenable = kind_of(op) in (Kind.EXACT, Kind.ROUNDING) and op.name != "bitcast_convert_type"
        if not (is_number and is_constant and is_small and is_widenable):
            return [op]
        (result,) = op.outputs
        if any(is_decimal(var) or var in self._inexact for var in floats):
            self._inexact.add(result)
        self._doubles[result] = _double(result)
        params = {
            key: _DOUBLE if isinstance(x, np.dtype) and x == _SINGLE else x for key, x in op.params.items()
        }
        inputs = [self._doubles.get(var) or _double(var) if var in floats else var for var in op.inputs]
        double = dataclasses.replace(op, params=params, inputs=inputs, outputs=[self._doubles[result]])
        self.cancelling += [double] * (op.name == "sub" and result in self._inexact)
        cast = {"name": "convert_element_type", "params": {"new_dtype": _SINGLE}, "primitive": _Cast()}
        return [double, dataclasses.replace(op, inputs=double.outputs, **cast)]  # type: ignore[arg-type]


def _double(var: Var) -> Var:
    """A literal becomes the shortest decimal that rounds to it, which is what the user wrote."""
    literal = None if var.literal is None else np.float64(str(np.float32(var.literal)))
    return Var(_DOUBLE, var.shape, jax.ShapeDtypeStruct(var.shape, _DOUBLE), literal)
