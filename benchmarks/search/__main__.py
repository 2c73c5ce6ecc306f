"""Search from ordinary inputs, for hidden faults and for false alarms: `python -m benchmarks.search`."""

import dataclasses
import functools
import runpy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import hypothesis
import jax
import jax.numpy as jnp

from param_decomp import parity

from ..detection.programs import FAMILIES
from ..detection.scoring import inputs
from .blind import HIDDEN as BLIND
from .hidden import HIDDEN, Hidden, tokens
from .unseen import HIDDEN as UNSEEN


@dataclasses.dataclass(frozen=True)
class Trial:
    """`first_calls` is the check's CPU time over that of compiling and calling both sides once."""

    name: str
    is_bug: bool
    report: parity.Report
    first_calls: float

    def __str__(self) -> str:
        said = str(self.report).splitlines()[:3] if self.report.counterexample else []
        return "\n    ".join(
            [f"{self.name}: {self.report.verdict}, {self.first_calls:.1f} first calls", *said[1:]]
        )


def attempt(
    name: str, is_bug: bool, sides: Sequence[Callable[..., Any]], args: Sequence[Any], **options: Any
) -> Trial:
    jax.clear_caches()
    start = time.process_time()
    jax.block_until_ready([side(*args) for side in sides])
    first = time.process_time() - start
    try:
        report = parity.assert_equivalent(*sides, *args, **options)
    except (parity.Mismatch, parity.Inconclusive) as failure:
        report = failure.report
    # The first calls above are the check's own, made early.
    return Trial(name, is_bug, report, (time.process_time() - start) / first)


def hidden(wanted: Callable[[str], bool], cases: Mapping[str, Hidden] = HIDDEN) -> Iterator[Trial]:
    for name in filter(wanted, cases):
        case = cases[name]
        for bug in (True, False):
            sides = functools.partial(case.rewrite, bug=bug), case.reference
            yield attempt(
                f"{name} / {'bug' if bug else 'correct'}", bug, sides, case.arguments(), **case.options
            )


def corners(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    from . import corners  # They need the `bench` extra.

    return hidden(wanted, corners.HIDDEN)


def blind(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    return hidden(wanted, BLIND)


def unseen(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    return hidden(wanted, UNSEEN)


def families(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    for family in (FAMILIES[name] for name in filter(wanted, FAMILIES)):
        for variant in family.rewrites if "float32" in family.dtypes else ():
            args = jax.device_put(inputs(family, "float32", family.scales[1], 0))
            sides = [jax.jit(functools.partial(family.program, v=v)) for v in (variant, "")]
            yield attempt(f"{family.name} / {variant}", False, sides, args)


def libraries(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    from ..libraries.pairs import PAIRS  # They need the `bench` extra.

    for name in filter(wanted, PAIRS):
        yield attempt(name, False, PAIRS[name].sides("float32", False), PAIRS[name].inputs("float32"))


def zoo(wanted: Callable[[str], bool]) -> Iterator[Trial]:
    """Flax's Mistral sees one token more than PyTorch's. Its window is 16, and the inputs have 12 tokens."""
    from ..lines.models import MODELS
    from ..lines.zoo import RealBug

    for name in filter(wanted, ["mistral"]):
        with RealBug(MODELS[name], "window", ()).pair() as pair:
            args = tokens(2, 12), jnp.ones((2, 12), jnp.int32)
            yield attempt(name, True, (pair.candidate, pair.reference), args, shapes=("_, t", "_, t"))


_SETS: dict[str, Callable[..., Iterator[Trial]]] = {
    x.__name__: x for x in (hidden, corners, blind, unseen, families, libraries, zoo)
}


def read_set(name: str) -> Callable[..., Iterator[Trial]]:
    """Find a set by its name, or read the `HIDDEN` cases of a Python file."""
    if name in _SETS:
        return _SETS[name]
    if not Path(name).is_file():
        raise click.BadParameter(f"{name} is neither a file nor one of {', '.join(_SETS)}.")
    if not (cases := runpy.run_path(name).get("HIDDEN")):
        raise click.BadParameter(f"{name} has no HIDDEN cases, as benchmarks/search/hidden.py has.")
    return functools.partial(hidden, cases=cases)


def summary(name: str, trials: list[Trial]) -> str:
    """A fault counts as found only if the given inputs passed."""
    bugs, correct = [x for x in trials if x.is_bug], [x for x in trials if not x.is_bug]
    found, calls = sum(bool(x.report.counterexample) for x in bugs), [x.first_calls for x in trials]
    plain = sum(not (x.report.ok or x.report.counterexample) for x in bugs)
    unhidden = f" ({plain} more did not pass on the given inputs)" if plain else ""
    return (
        f"{name}: {found} of {len(bugs)} faults found{unhidden}, {sum(not x.report.ok for x in correct)} of "
        f"{len(correct)} rewrites failed; "
        f"first calls: median {statistics.median(calls):.1f}, most {max(calls):.1f}"
    )


@click.command()
@click.argument("sets", nargs=-1)
@click.option("--only", multiple=True, metavar="NAME", help="Run only this program. May be repeated.")
def main(sets: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Print each trial, and the totals of each set. The faults and rewrites are model-labelled.

    A set is hidden, corners, blind, unseen, families, libraries, zoo, or the path of a file like hidden.py.
    """
    hypothesis.settings.register_profile("no memory", database=None)
    hypothesis.settings.load_profile("no memory")
    from param_decomp.parity.checks import equivalence  # noqa: F401  The import is no check's cost.

    for name, run in {name: read_set(name) for name in sets or ("hidden",)}.items():
        trials = []
        for trial in run(lambda each: not only or each in only):
            trials.append(trial)
            click.echo(trial)
        if trials:
            click.echo(summary(name, trials))


if __name__ == "__main__":
    main()
