"""How often `locate` names the right line in the detection programs: `python -m benchmarks.locating`.

A line is right if it belongs to a statement that the bug's name switches, or is the first line at which
the bug changes an operation, or the first that reads a result of either. For a bug that is planted in a
rewrite, the first change does not count. Any other line is wrong, which is worse than none.
"""

import ast
import collections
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

from .detection.family import COMPLEX, FULL, HALF, Family
from .detection.jobs import gather, jobs_option
from .detection.programs import FAMILIES
from .detection.scoring import inputs, is_identical

_OUTCOMES = ("right line", "wrong line", "cannot tell", "no difference")


def right_lines(program: Callable[..., Any], variant: str, args: Sequence[Any]) -> set[tuple[str, int]]:
    """The files and lines that count as finding a bug."""
    rewrite, _, bug = variant.rpartition(": ")
    lines = switched_lines(program, bug)
    calls = (Call(functools.partial(program, v=v), tuple(args)) for v in (variant, ""))
    ours, reference = [_forms(trace(call, definition_of).unrolled) for call in calls]
    theirs = itertools.chain(reference.values(), itertools.repeat(None))
    changed = (op for (op, form), other in zip(ours.items(), theirs, strict=False) if form != other)
    switched = (op for op in ours if lines & {(s.file, s.line) for s in op.stack[:2]})
    # A rewrite differs from the reference before its bug does, at a line that is innocent.
    faulty = set(switched) if rewrite else {*itertools.islice(changed, 1), *switched}
    results = {var for op in faulty for var in op.outputs}
    readers = (op for op in ours if op not in faulty and not results.isdisjoint(op.inputs))
    sources = (op.source for op in (*faulty, *itertools.islice(readers, 1)))
    return lines | {(source.file, source.line) for source in sources if source}


def switched_lines(program: Callable[..., Any], bug: str) -> set[tuple[str, int]]:
    """The statements of `program`'s file that hold the name of `bug`."""
    lines: set[int] = set()
    for node in ast.walk(ast.parse(inspect.getsource(inspect.getmodule(program) or program))):
        switch = node.test if isinstance(node, ast.If) else node
        if not isinstance(node, ast.If | ast.Assign | ast.AugAssign | ast.Return) or not node.col_offset:
            continue
        if any(isinstance(part, ast.Constant) and part.value == bug for part in ast.walk(switch)):
            last = node.body[-1] if isinstance(node, ast.If) else node
            lines.update(range(node.lineno, (last.end_lineno or last.lineno) + 1))
    return {(inspect.getfile(program), line) for line in lines}


def _forms(traced: Program) -> dict[Op, object]:
    """Each operation with what a bug could change in it: its kind, line, constants and operands."""
    constants = dict(zip(traced.block.inputs, traced.inputs, strict=True))
    ops = [op for op in traced.block.walk() if not op.bodies]
    numbers = {var: number for number, var in enumerate(var for op in ops for var in op.outputs)}
    operand = lambda var: (var.shape, numbers.get(var), np.asarray(constants.get(var, var.literal)).tobytes())
    return {op: (op.name, op.source, [operand(var) for var in op.inputs]) for op in ops}


def _locate_all(name: str, dtypes: Sequence[str]) -> list[tuple[str, str, str]]:
    """The dtype, group and outcome of each variant. What is amiss is printed as it comes."""
    family, results = FAMILIES[name], []
    for dtype in (dtype for dtype in family.dtypes if dtype in dtypes):
        args = jax.device_put(inputs(family, dtype, family.scales[1], seed=0))
        reference = jax.jit(family.program)
        for variant in family.variants:
            kind, candidate = family.kind(variant), jax.jit(functools.partial(family.program, v=variant))
            if kind != "rewrite" and is_identical(candidate(*args), reference(*args)):
                continue
            divergence = parity.locate(candidate, reference, *args)
            outcome = _outcome(family, variant, args, divergence)
            if outcome != ("no difference" if kind == "rewrite" else "right line"):
                label = "FALSE ALARM" if kind == "rewrite" else outcome
                click.echo(
                    f"{label}: {name} / {variant} / {dtype}" + (f": {divergence}" if divergence else "")
                )
            bugs = "bugs in piecewise work" if family.is_piecewise else f"{kind} bugs"
            results.append((dtype, "harmless rewrites" if kind == "rewrite" else bugs, outcome))
    return results


def _outcome(family: Family, variant: str, args: Sequence[Any], divergence: parity.Divergence | None) -> str:
    if divergence is None:
        return "no difference"
    if divergence.line is None:
        return "cannot tell"
    lines = set() if variant in family.rewrites else right_lines(family.program, variant, args)
    return "right line" if (divergence.file, divergence.line) in lines else "wrong line"


@click.command()
@click.option("--family", "names", multiple=True, type=click.Choice(list(FAMILIES)), help="Default: all.")
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    type=click.Choice([*HALF, FULL[0], COMPLEX[0]]),
    default=(FULL[0], COMPLEX[0]),
    show_default=True,
)
@jobs_option
def main(names: tuple[str, ...], dtypes: tuple[str, ...], jobs: int) -> None:
    """Print each wrong or missing line, then the totals."""
    results = gather(functools.partial(_locate_all, dtypes=dtypes), names or FAMILIES, jobs)
    if not results:
        raise click.UsageError("None of these families runs in these dtypes.")
    counts = collections.Counter(results)
    click.echo("\n| Dtype | Variants | Right line | Wrong line | Cannot tell | No difference |")
    click.echo("|---|---|--:|--:|--:|--:|")
    for dtype, group in sorted({result[:2] for result in results}):
        cells = (dtype, group, *(str(counts[dtype, group, outcome]) for outcome in _OUTCOMES))
        click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
