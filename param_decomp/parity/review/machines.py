"""Running a recorded program as other machines might.

Each is a correct way to compute the program, and none adds noise. So what every machine computes alike stays
alike: an exact sum, a lone product, or a step that both sides take.
"""

import collections
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import PLAIN, wide
from ..engine.rules.widths import HALF
from ..engine.stepwise import RunValue, StepwiseRunner
from ..programs.program import Op, Program, Var
from .replay import CALL_SCOPE

# With this many orders, an assertion that fails on every third machine is found nine times in ten.
_ORDERS = 6
_CALL = re.compile(rf"{CALL_SCOPE}\d+")


class _RoundingRunner(StepwiseRunner):
    """Computes each operation in float64, and rounds its results once, unless they are `held`."""

    def __init__(self, held: Collection[Var] = ()) -> None:
        super().__init__(wide(64), use_numpy=True)
        self._held = held

    def show(self, op: Op | None, var: Var, lanes: Any, parents: Sequence[Any]) -> RunValue:
        is_rounded = is_inexact(var.dtype) and var not in self._held
        return RunValue(
            np.asarray(lanes).astype(var.dtype).astype(lanes.dtype) if is_rounded else lanes, None
        )


class _ReorderingRunner(StepwiseRunner):
    """Adds the terms of each sum and matrix product in another order, which is the same for equal lengths."""

    def __init__(self, seed: int) -> None:
        super().__init__(PLAIN, use_numpy=True)
        self._order = functools.cache(lambda length: np.random.default_rng(seed).permutation(length))

    def operation(self, op: Op, operands: list[RunValue]) -> Sequence[RunValue]:
        summed = (
            op.params["dimension_numbers"][0]
            if op.name == "dot_general"
            else [op.params["axes"]]
            if op.name == "reduce_sum"
            else []
        )
        operands = list(operands)
        for position, axis in ((position, axis) for position, axes in enumerate(summed) for axis in axes):
            lanes = operands[position].lanes
            operands[position] = RunValue(lanes.take(self._order(lanes.shape[axis + 1]), axis + 1), None)
        return super().operation(op, operands)


def _fusable(program: Program) -> set[Var]:
    """Find what a compiler need not round within one call: a product that is added, and half precision."""
    call_of = {op: match[0] if (match := _CALL.search(op.scope)) else "" for op in program.block.walk()}
    readers: dict[Var, list[Op]] = collections.defaultdict(list)
    for op in call_of:
        for var in op.inputs:
            readers[var].append(op)

    def is_fusable(op: Op, var: Var) -> bool:
        if op.origin or not readers[var] or any(call_of[x] != call_of[op] for x in readers[var]):
            return False
        is_added = all(x.name in ("add", "add_any", "sub") for x in readers[var])
        return var.dtype in HALF or (op.name == "mul" and is_added)

    return {var for op in call_of for var in op.outputs if is_fusable(op, var)} - set(program.block.outputs)


def run_elsewhere(program: Program) -> Iterator[tuple[str, dict[Path, np.ndarray]]]:
    """Yield each machine's outputs, after the words that complete "It fails ..."."""
    machines = [
        ("with other kernels and no fused multiply-add", StepwiseRunner(PLAIN, use_numpy=True)),
        ("with each operation correctly rounded", _RoundingRunner()),
        ("with all that a compiler may fuse", _RoundingRunner(_fusable(program))),
    ]
    if any(op.name in ("dot_general", "reduce_sum") for op in program.block.walk()):
        machines += [("with its sums in another order", _ReorderingRunner(seed)) for seed in range(_ORDERS)]
    for words, runner in machines:
        yield (
            words,
            {path: np.asarray(x.value) for path, x in zip(program.names, runner.run(program), strict=True)},
        )
