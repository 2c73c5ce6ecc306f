"""Running a program in wider floats than it was written for."""

import collections
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..comparison.host import rms, to_host
from ..comparison.tolerances import is_inexact
from ..comparison.trees import Path
from ..engine.arithmetic import Arithmetic, wide
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of, is_too_large_to_widen, max_steps
from ..engine.host import default_device, host_for
from ..engine.rules.table import rule_of
from ..engine.stepwise import SeenValue, TooManySteps, run_stepwise
from ..programs.dataflow import downstream
from ..programs.program import Op, Program
from ..programs.trace import first_line
from ..progress import stage
from .samples import place_of

Values = dict[Path, Any]
"""A program's outputs on the host, by path."""

_STAYS_ON_TPU = "it cannot leave the TPU, which has neither float64 nor exact float32 functions"


class NoWideRun(Exception):
    """A program cannot be run wider. The message is the reason."""


# Judging and explaining ask for the same runs.
_known: weakref.WeakKeyDictionary[Program, dict[int, Values]] = weakref.WeakKeyDictionary()


def obstacles_to_widening(program: Program) -> dict[Path, str]:
    """Give the reason for each output that cannot be computed wider.

    That is an operation in half precision that we cannot look into, or a device that is inexact in float32.
    """
    if _stays_on_tpu(program):
        return dict.fromkeys(program.names, _STAYS_ON_TPU)
    arithmetic, reasons = wide(32), dict[Path, str]()
    for op in (op for op in program.block.walk() if not arithmetic.can_widen(op)):
        reached = downstream(program.block, op.outputs)
        for path, var in zip(program.names, program.block.outputs, strict=True):
            if var in reached:
                reasons.setdefault(path, f"an operation in half precision has no rule: {place_of(op)}")
        if len(reasons) == len(program.names):
            break
    return reasons


def run_wide(program: Program, bits: int) -> Values:
    """Run a program with nothing rounded below float32 or float64. Raises `NoWideRun`."""
    known = _known.setdefault(program, {})
    if bits == 64 and _stays_on_tpu(program):
        raise NoWideRun(_STAYS_ON_TPU)
    if bits not in known:
        try:
            with stage(f"running in float{bits}"):
                outputs = _cheapest_run(program, wide(bits))
        except jax.errors.JaxRuntimeError as error:  # A device lacks float64, or a callback refuses it.
            raise NoWideRun(first_line(error)) from None
        known[bits] = dict(zip(program.names, map(to_host, outputs), strict=True))
    return known[bits]


def run_in_float64(program: Program) -> Values | None:
    """Run a program in float64. Returns None where that cannot be done, or is no wider than the program."""
    try:
        return run_wide(program, 64) if any(map(wide(64).widens, program.block.walk())) else None
    except NoWideRun:
        return None


def cancellations(program: Program, bits: int, on_step: Callable[[], None] = lambda: None) -> dict[Op, float]:
    """For each addition or subtraction, find how many times larger than its result its smaller term is."""
    terms: dict[Op, float] = collections.defaultdict(float)
    results: dict[Op, float] = collections.defaultdict(float)

    def size(seen: SeenValue) -> float:
        on_step()
        own = rms(seen.value) if is_inexact(seen.var.dtype) and not (seen.op and seen.op.bodies) else np.inf
        if seen.op and rule_of(seen.op).neutral == 0 and np.isfinite(min(own, *seen.parents)):
            terms[seen.op] += min(seen.parents)
            results[seen.op] += own
        return own

    run_stepwise(program, wide(bits), watch=size, use_numpy=True)
    return {op: terms[op] / result for op, result in results.items() if 0 < result < np.inf > terms[op]}


def _stays_on_tpu(program: Program) -> bool:
    return default_device().platform == "tpu" and not host_for(program)


def _cheapest_run(program: Program, arithmetic: Arithmetic) -> list[Any]:
    costs = costs_of(program.block)
    if costs.with_numpy < costs.compiled or is_too_large_to_widen(program.block, arithmetic):
        with contextlib.suppress(TooManySteps):
            most = max_steps(program.block, is_noisy=False)
            return [x.value for x in run_stepwise(program, arithmetic, use_numpy=True, max_steps=most)]
    return CompiledRun(program, arithmetic)()
