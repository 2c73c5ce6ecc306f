"""Noisy runs that make their own decisions, one operation at a time.

They bound what flips can do to a program's outputs, where the full measurement of that would cost many first
calls: for a solver, whose noisy copy is slow to compile, and for a model that decides only early.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..comparison.trees import Path
from ..engine.arithmetic import PLAIN, Arithmetic
from ..engine.costs import costs_of, max_steps
from ..engine.lanes import Lane, Mode, seeds
from ..engine.noise_model import NoiseModel
from ..engine.stepwise import RunValue, StepwiseRunner, TooManySteps, run_stepwise
from ..programs.dataflow import downstream
from ..programs.edits import with_outputs
from ..programs.program import Op, Program, Var
from .samples import FLIP_GAINS, distance

# An exact tie falls the same way in all of so many runs once in 65,536 checks.
_RUNS = 16
# The start of a program is run alone if it reads no argument, or takes under this share of over a second.
_SHARE_OF_START, _LARGE = 0.1, 1.0


def furthest_moves(program: Program) -> dict[Path, float] | None:
    """Return the most that flips moved any element of each output, or None if that is not cheap to see."""
    model, ops = NoiseModel(program.block), program.block.ops
    decided = [var for op in ops if op in model.decisions for var in op.outputs]
    try:
        if any(op.name == "while" for op in program.block.walk()):
            return _furthest_moves(program)
        if model.decisions.keys() <= set(ops):
            start = with_outputs(program, {("decision", i): var for i, var in enumerate(decided)})
            whole, part = (costs_of(x.block, True, _RUNS).with_numpy for x in (program, start))
            is_cheap = whole > _LARGE and part < _SHARE_OF_START * whole
            is_table = downstream(start.block, start.block.inputs[: start.arguments]).isdisjoint(decided)
            if (is_cheap or is_table) and not any(_furthest_moves(start).values()):
                return dict.fromkeys(program.names, 0.0)
    except TooManySteps:
        pass
    return None


def _furthest_moves(program: Program) -> dict[Path, float]:
    most = max_steps(program.block, is_noisy=True) // _RUNS * 2
    clean = [x.value for x in run_stepwise(program, PLAIN, use_numpy=True, max_steps=most)]
    moves = np.zeros(len(clean))
    for outputs in _free_runs(program, 2 * most):
        each = (distance(np.asarray(x.value), np.asarray(y)) for x, y in zip(outputs, clean, strict=True))
        moves = np.maximum(moves, [float(x.max(initial=0)) for x in each])
    return dict(zip(program.names, moves.tolist(), strict=True))


def _free_runs(program: Program, most_steps: int) -> Iterator[list[RunValue]]:
    model, is_noisy = NoiseModel(program.block), np.arange(2, dtype=np.float32)
    modes = np.full((2, len(model.decisions)), Mode.OWN, np.int8)
    for run in range(_RUNS):
        lane = Lane(seeds(2 * run, 2), is_noisy * FLIP_GAINS[0], is_noisy * FLIP_GAINS[1], modes)
        yield _FreeRunner(Arithmetic(32, noise=model), lane, use_numpy=True, max_steps=most_steps).run(
            program
        )


class _FreeRunner(StepwiseRunner):
    """Goes on from the noisy result of each operation alone, so that all later decisions follow from it."""

    def show(self, op: Op | None, var: Var, lanes: Any, parents: Sequence[Any]) -> RunValue:
        return RunValue(lanes[-1:], None)
