"""What a run of a program would cost with each runner, to choose the cheaper.

The figures are seconds on two cores of an x86-64 server. Only their ratios matter, and no choice depends on a
clock, so a check takes the same path every time.
"""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from ..programs import moves
from ..programs.program import Block, Op
from .arithmetic import Arithmetic
from .numpy_ops import numpy_op_for

# This many weights take half a gigabyte in float64.
_MOST_WIDENED = 1 << 26
_VIEWS = moves.REARRANGES | {"slice"}


class _Rates(NamedTuple):
    compile_program: float  # Compiling any program at all.
    compile_each_op: float  # What each operation in it adds to that.
    compile_single_op: float  # Compiling one operation by itself.
    call: float  # Calling such an operation.
    numpy_call: float  # Calling an operation in NumPy.
    element: float  # Each element of a lane, in compiled code.
    numpy_element: float  # Each element of a lane, in NumPy.


_PLAIN = _Rates(0.03, 1.5e-3, 0.015, 1e-4, 2e-5, 5e-10, 1e-9)
_NOISY = _Rates(0.15, 1e-2, 0.05, 2e-4, 5e-5, 1.5e-9, 2e-9)


class Costs(NamedTuple):
    compiling: float
    running: float  # The compiled program.
    stepwise: float  # With each kind of operation compiled by itself.
    with_numpy: float

    @property
    def compiled(self) -> float:
        return self.compiling + self.running


def costs_of(block: Block, is_noisy: bool = False, lanes: int = 1, runs: int = 1) -> Costs:
    """Estimate the seconds that each runner needs for so many runs, of so many lanes each."""
    rates, steps = _NOISY if is_noisy else _PLAIN, list(_ops_with_trips(block, 1))
    elements = runs * lanes * sum(trips * _elements_written(op) for op, trips in steps)
    others = [(op, trips) for op, trips in steps if not numpy_op_for(op)]

    def cost_of_single_ops(some: list[tuple[Op, int]]) -> float:
        kinds, calls = len({op.signature for op, _ in some}), sum(trips for _, trips in some)
        return rates.compile_single_op * kinds + rates.call * runs * calls

    calls = rates.numpy_call * runs * sum(trips for _, trips in steps)
    return Costs(
        rates.compile_program + rates.compile_each_op * len(steps),
        rates.element * elements,
        cost_of_single_ops(steps) + rates.numpy_element * elements,
        cost_of_single_ops(others) + calls + rates.numpy_element * elements,
    )


def is_too_large_to_widen(block: Block, arithmetic: Arithmetic) -> bool:
    """Return whether memory rules out a compiled run, which may widen all the weights at once."""
    return sum(var.size for var in block.inputs if var.dtype in arithmetic.widths) > _MOST_WIDENED


def max_steps(block: Block, is_noisy: bool) -> int:
    """Return the number of operations after which a stepwise run has cost twice as much as compiling."""
    if not any(op.name == "while" for op in block.walk()):
        return sys.maxsize  # Its cost was known.
    return int(2 * costs_of(block, is_noisy).compiling / (_NOISY if is_noisy else _PLAIN).numpy_call)


def _ops_with_trips(block: Block, trips: int) -> Iterator[tuple[Op, int]]:
    """Yield each operation that is not control flow, with how often it runs."""
    for op in block.ops:
        if not op.bodies:
            yield op, trips
        for body in op.bodies:
            yield from _ops_with_trips(body, trips * op.likely_trips)


def _elements_written(op: Op) -> int:
    """Count an operation's output elements. A view of a weight costs next to nothing with either runner."""
    return 0 if op.name in _VIEWS else sum(var.size for var in op.outputs)
