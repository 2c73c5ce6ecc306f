"""The families of the detection benchmark and the library pairs: a pass, a second run, and a failure."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import click
import jax
import numpy as np

from ..detection.programs import FAMILIES
from ..detection.scoring import inputs
from .timing import checked, empty_cache, first_calls, warm_up

_warm_up = functools.cache(warm_up)


class Ratios(NamedTuple):
    """Each is CPU time over that of the first calls. `failure` is None where no bug was tried or caught."""

    name: str
    dtype: str
    passing: float
    second: float
    failure: float | None


def names() -> list[str]:
    from ..libraries.pairs import PAIRS

    return [*(f"family {name}" for name in FAMILIES), *(f"pair {name}" for name in PAIRS)]


def _programs(name: str, dtype: str):
    """The arguments, a correct pair of sides and a buggy one. A family gives its first rewrite and bug."""
    kind, name = name.split()
    if kind == "pair":
        from ..libraries.pairs import PAIRS

        return PAIRS[name].inputs(dtype), PAIRS[name].sides(dtype, False), PAIRS[name].sides(dtype, True)
    family = FAMILIES[name]
    if dtype not in family.dtypes or not family.bugs:
        return None
    right, wrong, reference = (
        jax.jit(functools.partial(family.program, v=v)) for v in (family.rewrites[0], family.bugs[0], "")
    )
    return jax.device_put(inputs(family, dtype, family.scales[1], 10)), [right, reference], [wrong, reference]


def measure(name: str, dtypes: Sequence[str], with_failures: bool) -> list[Ratios]:
    _warm_up()
    results = []
    for dtype in dtypes:
        if (programs := _programs(name, dtype)) is None:
            continue
        args, right, wrong = programs
        first = first_calls(right, args).seconds
        with empty_cache():
            (passing, report), (second, _) = checked(right, args), checked(right, args)
        failure = None
        if with_failures:
            with empty_cache():
                cost, other = checked(wrong, args)
            failure = cost.seconds / first if other.verdict == "fail" else None
        results.append(Ratios(name, dtype, passing.seconds / first, second.seconds / first, failure))
        ratios = "  ".join(f"{x:5.1f}" if x else "    -" for x in results[-1][2:])
        click.echo(f"{name:34} {dtype:8} {first:5.2f} s  {ratios}  {report.verdict} at {report.used:.2f}")
    return results


def table(results: Sequence[Ratios]) -> str:
    lines = [
        "| Dtype | Checks | A pass | Its second run | A failure with its line |",
        "|---|--:|--:|--:|--:|",
    ]
    for dtype in dict.fromkeys(result.dtype for result in results):
        group = [result for result in results if result.dtype == dtype]
        columns = ([x for x in column if x] for column in list(zip(*group, strict=True))[2:])
        cells = (" / ".join(f"{x:.2f}" for x in np.quantile(xs, (0.5, 0.9))) if xs else "-" for xs in columns)
        lines.append(f"| {dtype} | {len(group)} | {' | '.join(cells)} |")
    return "\n".join([*lines, "", "Each cell has the median, and the ratio at which the worst tenth begins."])
