"""Timing two pieces of work side by side."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    beside: str
    measured: str
    goal: str
    holds: bool


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def ratio(
    work: Callable[[], object],
    beside: Callable[[], object],
    rounds: int = 5,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The best time of `work` over the best of `beside`. They alternate, so that load hits both."""
    pairs = [(seconds(work, clock), seconds(beside, clock)) for _ in range(rounds + 1)][1:]
    return min(pair[0] for pair in pairs) / min(pair[1] for pair in pairs)


def at_most(work: str, beside: str, measured: float, goal: float, unit: str = "x the time") -> Row:
    return Row(work, beside, f"{measured:.2f}{unit}", f"at most {goal:g}", measured <= goal)


def faster(work: str, beside: str, measured: float, goal: float) -> Row:
    return Row(work, beside, f"{1 / measured:.1f}x faster", f"at least {goal:g}", 1 / measured >= goal)
