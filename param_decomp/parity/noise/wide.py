"""A program's outputs when it runs in wider floats than it was written for."""

from typing import Any

import jax

from ..comparison.host import to_host
from ..comparison.trees import Path
from ..engine.arithmetic import wide
from ..engine.compiled import CompiledRun
from ..programs.program import Program


def in_float64(program: Program) -> dict[Path, Any] | None:
    """The outputs when nothing is rounded below float64; None where that cannot run, or is no wider."""
    arithmetic = wide(64)
    if not any(map(arithmetic.widens, program.block.walk())):
        return None
    try:
        outputs = CompiledRun(program, arithmetic)()
    except jax.errors.JaxRuntimeError:  # The device has no float64, or a callback refuses the values.
        return None
    return dict(zip(program.names, map(to_host, outputs), strict=True))
