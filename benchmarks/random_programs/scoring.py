"""Running parity on random programs, and counting its verdicts."""

import contextlib
import difflib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp

from param_decomp import parity

from .drawing import Edit, draw_mutation, draw_program, draw_rewrite
from .program import DTYPES, Program, arguments, as_jax, as_numpy


@dataclass(frozen=True)
class Trial:
    """What parity said of one rewrite or mutation. `bad_leaves` maps a leaf's name to its verdict."""

    reference: Program
    edit: Edit
    verdict: str
    bad_leaves: dict[str, str]
    weakened: bool
    message: str

    @property
    def is_bug(self) -> bool:
        return bool(self.edit.changed_leaves)

    @property
    def problem(self) -> str | None:
        """How the verdict is wrong, if it is."""
        if not self.is_bug:
            return None if self.verdict == "pass" else "false alarm"
        if self.verdict != "fail":
            return "miss"
        if self.edit.equal_leaves & self.bad_leaves.keys():
            return "false alarm on an unchanged leaf"
        return None if self.edit.changed_leaves <= self.bad_leaves.keys() else "miss of a changed leaf"

    def __str__(self) -> str:
        sides = (str(program).splitlines() for program in (self.reference, self.edit.program))
        code = "\n".join(line for line in difflib.ndiff(*sides) if not line.startswith("?"))
        movement = ", ".join(f"{name} by {moved:.1e}" for name, moved in self.edit.movement.items())
        return (
            f"Seed {self.reference.seed}: {self.problem or 'right'} ({self.verdict})\n"
            f"Changes: {'; '.join(self.edit.changes)}\nIn float64 they move {movement}.\n"
            f"{code}\n{self.message}"
        )


@contextlib.contextmanager
def without_locating() -> Iterator[None]:
    """Work in a temporary project whose failures get no diagnosis."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("pyproject.toml").write_text("[tool.parity]\nlocate_seconds = 0\n")
        yield


def check(candidate: Program, reference: Program, numpy_reference: bool = False) -> parity.Report:
    """Return the report of `assert_parity`, whatever its verdict."""
    function = as_numpy(reference) if numpy_reference else as_jax(reference)
    args = [jnp.asarray(array) for array in arguments(reference).values()]
    try:
        return parity.assert_parity(as_jax(candidate), function, *args)
    except (parity.Mismatch, parity.Inconclusive) as error:
        return error.report


def run_trial(reference: Program, edit: Edit, numpy_reference: bool = False) -> Trial:
    """Check an edit against the program that it was made from."""
    report = check(edit.program, reference, numpy_reference)
    bad_leaves = {leaf.path[-1]: leaf.verdict for leaf in report.bad_leaves}
    return Trial(reference, edit, report.verdict, bad_leaves, bool(report.weakened), str(report))


def score(seeds: Sequence[int], numpy_reference: bool) -> list[Trial]:
    """Check the rewrite and the mutation of each seed's program."""
    with without_locating():
        return [
            run_trial(program, draw(program), numpy_reference)
            for program in map(draw_program, seeds)
            for draw in (draw_rewrite, draw_mutation)
        ]


def totals(trials: Sequence[Trial]) -> str:
    """Return a table with a row for the leaves of each dtype, and a last one for whole checks."""
    leaves: dict[str, list[tuple[bool, str, bool]]] = {}
    for trial in trials:
        for name, label in _dtype_labels(trial.reference).items():
            is_bug = name in trial.edit.changed_leaves
            if is_bug or not trial.is_bug:
                leaves.setdefault(label, []).append(
                    (is_bug, trial.bad_leaves.get(name, "pass"), trial.weakened)
                )
    rows = [_row(f"{label} leaves", leaves[label]) for label in sorted(leaves)]
    rows.append(_row("whole checks", [(t.is_bug, t.verdict, t.weakened) for t in trials]))
    header = ["| Dtype | False alarms | Bugs caught | Inconclusive | Weakened |", "|---|---|---|---|---|"]
    return "\n".join(header + rows)


def _row(label: str, results: list[tuple[bool, str, bool]]) -> str:
    """Format one row from triples of whether there is a bug, the verdict, and whether it was weakened."""
    rewrites = [verdict for is_bug, verdict, _ in results if not is_bug]
    bugs = [verdict for is_bug, verdict, _ in results if is_bug]
    return (
        f"| {label} | {len(rewrites) - rewrites.count('pass')} of {len(rewrites)} "
        f"| {bugs.count('fail')} of {len(bugs)} | {(rewrites + bugs).count('inconclusive')} "
        f"| {sum(weakened for _, _, weakened in results)} |"
    )


def _dtype_labels(program: Program) -> dict[str, str]:
    """Name each leaf's dtype, after the coarsest that it was computed from if that is another."""
    coarsest, labels = {None: "float32"}, {}
    for chain in program.chains:
        dtype = coarsest[chain.name] = max(chain.dtype, coarsest[chain.source], key=DTYPES.index)
        labels[chain.name] = dtype if dtype == chain.output_dtype else f"{dtype} to {chain.output_dtype}"
    return labels
