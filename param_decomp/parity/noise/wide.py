"""A program's outputs when it runs in wider floats than it was written for."""

import contextlib
import weakref
from typing import Any

import jax

from ..comparison.host import to_host
from ..comparison.trees import Leaf, Leaves
from ..engine.arithmetic import Arithmetic, wide
from ..engine.compiled import CompiledRun
from ..engine.costs import costs_of, is_too_large_to_widen, max_steps
from ..engine.host import default_device, host_for
from ..engine.stepwise import TooManySteps, run_stepwise
from ..programs.program import Program
from ..programs.trace import first_line
from ..progress import stage
from .samples import place_of


class NoWideRun(Exception):
    """A program cannot be run wider. The message is the reason."""


# Judging and explaining ask for the same runs.
_known: weakref.WeakKeyDictionary[Program, dict[int, Leaves]] = weakref.WeakKeyDictionary()


def require_widenable(program: Program) -> None:
    """Raise `NoWideRun` if an operation that we cannot look into rounds to half precision.

    It is raised too for a program that must stay on a TPU, where float32 itself is not as exact as a CPU's.
    """
    if default_device().platform == "tpu" and not host_for(program):
        raise NoWideRun("it cannot leave the TPU, which has neither float64 nor exact float32 functions")
    arithmetic = wide(32)
    for op in program.block.walk():
        if not arithmetic.can_widen(op):
            raise NoWideRun(f"an operation in half precision has no rule: {place_of(op)}")


def wide_outputs(program: Program, bits: int) -> Leaves:
    """The outputs when nothing is rounded below float32 or float64. Raises `NoWideRun`."""
    known = _known.setdefault(program, {})
    if bits == 64 and default_device().platform == "tpu":
        require_widenable(program)
    if bits not in known:
        try:
            with stage(f"running in float{bits}"):
                outputs = _cheapest_run(program, wide(bits))
        except (
            jax.errors.JaxRuntimeError
        ) as error:  # A device lacks float64, or a callback refuses the values.
            raise NoWideRun(first_line(error)) from None
        named = zip(program.names.items(), outputs, strict=True)
        known[bits] = {path: Leaf(name, to_host(output)) for (path, name), output in named}
    return known[bits]


def _cheapest_run(program: Program, arithmetic: Arithmetic) -> list[Any]:
    costs = costs_of(program.block)
    if costs.with_numpy < costs.compiled or is_too_large_to_widen(program.block, arithmetic):
        with contextlib.suppress(TooManySteps):
            most = max_steps(program.block, is_noisy=False)
            return [x.value for x in run_stepwise(program, arithmetic, use_numpy=True, max_steps=most)]
    return CompiledRun(program, arithmetic)()


def in_float64(program: Program) -> Leaves | None:
    """The outputs in float64; None where that cannot run, or is no wider than the program itself."""
    try:
        return wide_outputs(program, 64) if any(map(wide(64).widens, program.block.walk())) else None
    except NoWideRun:
        return None
