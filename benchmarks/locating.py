"""How often `locate` names the right line in the detection programs: `python -m benchmarks.locating`.

A line is right if it belongs to a statement that the bug's name switches, or is the first line at which
the bug changes an operation, or the first that reads a result of either.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import click
import jax
import numpy as np

from param_decomp import parity
from param_decomp.parity.engine.rules.table import definition_of
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.program import Op, Program
from param_decomp.parity.programs.trace import trace

from .detection.programs import FAMILIES
from .detection.scoring import inputs


def right_lines(program: Callable[..., Any], bug: str, args: Sequence[Any]) -> set[int]:
    """The lines of `program`'s file that count as finding `bug`."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(program) or program))):
        switch = node.test if isinstance(node, ast.If) else node
        if not isinstance(node, ast.If | ast.Assign | ast.AugAssign | ast.Return) or not node.col_offset:
            continue
        if any(isinstance(part, ast.Constant) and part.value == bug for part in ast.walk(switch)):
            last = node.body[-1] if isinstance(node, ast.If) else node
            lines.update(range(node.lineno, (last.end_lineno or last.lineno) + 1))
    calls = (Call(functools.partial(program, v=v), tuple(args)) for v in (bug, ""))
    ours, reference = [_forms(trace(call, definition_of).unrolled) for call in calls]
    theirs = itertools.chain(reference.values(), itertools.repeat(None))
    changed = (op for (op, form), other in zip(ours.items(), theirs, strict=False) if form != other)
    faulty = {*itertools.islice(changed, 1), *(op for op in ours if lines & {s.line for s in op.stack[:2]})}
    results = {var for op in faulty for var in op.outputs}
    readers = (op for op in ours if op not in faulty and not results.isdisjoint(op.inputs))
    return lines | {op.source.line for op in (*faulty, *itertools.islice(readers, 1)) if op.source}


def _forms(traced: Program) -> dict[Op, object]:
    """Each operation with what a bug could change in it: its kind, line, constants and operands."""
    constants = dict(zip(traced.block.inputs, traced.inputs, strict=True))
    ops = [op for op in traced.block.walk() if not op.bodies]
    numbers = {var: number for number, var in enumerate(var for op in ops for var in op.outputs)}
    operand = lambda var: (var.shape, numbers.get(var), np.asarray(constants.get(var, var.literal)).tobytes())
    return {op: (op.name, op.source, [operand(var) for var in op.inputs]) for op in ops}


@click.command()
@click.option("--family", "names", multiple=True, type=click.Choice(list(FAMILIES)), help="Default: all.")
def main(names: tuple[str, ...]) -> None:
    """Print each miss, then the totals."""
    found, silent = [], []
    for family in (FAMILIES[name] for name in names or FAMILIES):
        dtype = "float32" if "float32" in family.dtypes else "complex64"
        args = jax.device_put(inputs(family, dtype, family.scales[1], seed=0))
        reference = jax.jit(family.program)
        for variant in (*family.rewrites, *family.bugs):
            divergence = parity.locate(
                jax.jit(functools.partial(family.program, v=variant)), reference, *args
            )
            if variant in family.rewrites:
                silent.append(divergence is None)
            else:
                found.append(
                    bool(divergence) and divergence.line in right_lines(family.program, variant, args)
                )
            if not (silent if variant in family.rewrites else found)[-1]:
                click.echo(f"missed: {family.name} / {variant}: {divergence}")
    click.echo(f"The right line for {sum(found)} of {len(found)} bugs.")
    click.echo(f"None for {sum(silent)} of {len(silent)} harmless rewrites.")


if __name__ == "__main__":
    main()
