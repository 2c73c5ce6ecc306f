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
from .kernels import kernel_for

# This many weights take half a gigabyte in float64.
_MOST_WIDENED = 1 << 26
_VIEWS = moves.REARRANGES | {"slice"}


class _Rates(NamedTuple):
    whole: float  # Compiling any program at all,
    staged: float  # and each operation in it.
    alone: float  # Compiling one operation by itself.
    call: float  # Calling that.
    kernel: float  # Calling a NumPy kernel.
    element: float  # Each element of a lane, in compiled code,
    numpy_element: float  # and in NumPy.


_PLAIN = _Rates(0.03, 1.5e-3, 0.015, 1e-4, 2e-5, 5e-10, 1e-9)
_NOISY = _Rates(0.15, 1e-2, 0.05, 2e-4, 5e-5, 1.5e-9, 2e-9)


class Costs(NamedTuple):
    compiling: float
    running: float  # The compiled program.
    stepwise: float  # With each kind of operation compiled by itself.
    with_kernels: float

    @property
    def compiled(self) -> float:
        return self.compiling + self.running


def costs_of(block: Block, is_noisy: bool = False, lanes: int = 1, runs: int = 1) -> Costs:
    """For so many runs, of so many lanes each."""
    rates, steps = _NOISY if is_noisy else _PLAIN, list(_steps(block, 1))
    elements = runs * lanes * sum(trips * _work(op) for op, trips in steps)
    others = [(op, trips) for op, trips in steps if not kernel_for(op)]

    def one_by_one(some: list[tuple[Op, int]]) -> float:
        return rates.alone * len({op.signature for op, _ in some}) + rates.call * runs * sum(
            n for _, n in some
        )

    calls = rates.kernel * runs * sum(trips for _, trips in steps)
    return Costs(
        rates.whole + rates.staged * len(steps),
        rates.element * elements,
        one_by_one(steps) + rates.numpy_element * elements,
        one_by_one(others) + calls + rates.numpy_element * elements,
    )


def widens_much(block: Block, arithmetic: Arithmetic) -> bool:
    """Whether memory rules out a compiled run, which may widen all the weights at once."""
    return sum(var.size for var in block.inputs if var.dtype in arithmetic.widths) > _MOST_WIDENED


def most_steps(block: Block, is_noisy: bool) -> int:
    """After this many operations, a stepwise run has cost twice as much as compiling would have."""
    if not any(op.name == "while" for op in block.walk()):
        return sys.maxsize  # Its cost was known.
    return int(2 * costs_of(block, is_noisy).compiling / (_NOISY if is_noisy else _PLAIN).kernel)


def _steps(block: Block, trips: int) -> Iterator[tuple[Op, int]]:
    for op in block.ops:
        if not op.bodies:
            yield op, trips
        for body in op.bodies:
            yield from _steps(body, trips * op.likely_trips)


def _work(op: Op) -> int:
    """Moving a weight costs next to nothing with either runner."""
    return 0 if op.name in _VIEWS else sum(var.size for var in op.outputs)
