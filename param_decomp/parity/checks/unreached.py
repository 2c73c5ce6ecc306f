"""What a passing search did not reach, named in its report."""

import linecache
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..comparison.trees import is_array
from ..engine.rules.widths import HALF
from ..inputs.arguments import Role, with_values
from ..inputs.changes import Edit, Space, Variation
from ..programs.program import Program
from ..programs.source import Source
from ..reports.findings import Finding, Kind
from .runner import Runner
from .screen import MakeSides, Screen

# JAX sums half precision in float32 by itself, so a cast counts only where its expression asks for one.
_ASKS_FOR_FLOAT32 = re.compile(r"(float32|\bf32|\bfloat)\W*\)$|^[\w.]*float32\(", re.IGNORECASE)


def one_sided_comparisons(runners: Sequence[Runner]) -> Iterator[Finding]:
    """Name the comparisons and clips of both sides that went one way on every input that counted."""
    found = [x for runner in runners for x in runner.coverage.one_sided() if x.is_written]
    if found:
        yield Finding(Kind.ONE_SIDED, comparisons=[(str(x.source), x.describe()) for x in found])


def fixed_sizes(space: Space, screen: Screen) -> Iterator[Finding]:
    """Name the axes of size 1 that never grew, and the symbols of `shapes=` that did not."""
    axes = [
        (x.name, axis)
        for x in space.arguments.values()
        for axis, size in enumerate(x.values.shape)
        if size == 1 and not space.shapes.varies(x.path, axis)
    ]
    if axes:
        yield Finding(Kind.AXES_OF_ONE, axes=axes)

    given = space.shapes.given

    def grows(variation: Variation, symbol: str) -> bool:
        return any(x.edit is Edit.SIZE and x.symbol == symbol and x.amount > given[symbol] for x in variation)

    for symbol, size in given.items():
        if not any(grows(x, symbol) for x in screen.counted):
            error = next((text for x, text in screen.refusals.items() if grows(x, symbol)), "")
            yield Finding(Kind.SIZE_NEVER_GREW, symbol=symbol, size=size, error=error)


def lone_upcasts(
    runners: Sequence[Runner], make_sides: MakeSides, args: tuple[Any, ...], space: Space
) -> Iterator[Finding]:
    """Name a cast to float32 that only one side makes. It shows only in a trace on half precision."""
    programs = [x.program for x in runners if x.program and not x.is_pytorch]
    halves = {
        path: x.values.astype(jnp.bfloat16)
        for path, x in space.arguments.items()
        if x.role is Role.FLOATS and is_array(x.given) and x.values.dtype == np.float32
    }
    if len(programs) < 2 or not halves:
        return
    try:
        sides = make_sides(with_values(args, halves))
        ours, theirs = (_upcasts(side.without_gradients().program({})) for side in sides)
    except Exception:  # It is the user's code, which need not take half precision.
        return
    if bool(ours) != bool(theirs):
        yield Finding(Kind.LONE_UPCAST, side="candidate" if ours else "reference", place=(ours or theirs)[0])


def _upcasts(program: Program) -> list[str]:
    return [
        str(source)
        for op in program.block.walk()
        if any(x.dtype in HALF for x in op.inputs) and any(x.dtype == np.float32 for x in op.outputs)
        if (source := op.find_library_line() or op.source) and _ASKS_FOR_FLOAT32.search(_expression(source))
    ]


def _expression(source: Source) -> str:
    """Return the last line of the expression that made an operation."""
    first, last, start, end = source.span or (None,) * 4
    line = linecache.getline(source.file, last or source.line).encode()
    return line[start if first == last else 0 : end].decode(errors="ignore").strip()
