"""The `Report` in which every check ends. Its text, a run's record and the HTML page are views of it."""

import dataclasses
import itertools
import math
import textwrap
from typing import Any, Literal

import msgspec

from . import wording
from .divergence import Divergence
from .findings import Finding, Kind
from .text import count_of, first_few, printable

Verdict = Literal["pass", "fail", "inconclusive"]
_SEVERITY = {"fail": 2, "inconclusive": 1, "pass": 0}
# A failure fits on a small terminal. It names this many leaves besides the worst before it gives any note.
_MOST_LINES, _FEW_LEAVES = 25, 3


@dataclasses.dataclass(frozen=True)
class ErrorMap:
    """A coarse picture of an array: the largest share of the tolerance in each cell, and its axes' labels."""

    rows: str
    columns: str
    cells: tuple[tuple[float, ...], ...]


# A Struct, because a tree may have thousands of leaves and a frozen dataclass is slow to build.
class LeafReport(msgspec.Struct, frozen=True):
    """One leaf's verdict. Unless it is a pass, its first finding is the reason.

    `path` identifies the leaf and `name` spells it for people. `used` is the share of its tolerance that it
    used, and `size` counts the elements that were really compared.
    """

    path: tuple[str | int, ...]
    name: str
    verdict: Verdict
    used: float
    size: int = 0
    dtype: str = ""
    findings: tuple[Finding, ...] = ()
    error_map: ErrorMap | None = None

    @classmethod
    def broken(cls, path: tuple[str | int, ...], name: str, *findings: Finding) -> "LeafReport":
        """Make the report of a leaf that fails before any value is compared."""
        return cls(path, name, "fail", math.inf, findings=findings)

    @property
    def lines(self) -> list[str]:
        """The findings in words."""
        return first_few([line for x in self.findings for line in wording.sentence(x).splitlines()])

    @property
    def summary(self) -> str:
        """Its name and its first finding, in one line."""
        return f"{self.name or 'value'}: {next(iter(self.lines), self.verdict)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of a check: `verdict`, `ok`, `used`, and a readable `str`."""

    leaves: tuple[LeafReport, ...]
    caveats: tuple[Finding, ...] = ()
    name: str | None = None
    divergence: Divergence | None = None
    # The simulated device in whose arithmetic the candidate ran, if any.
    simulated: str = ""
    # By what factor a device's noise has loosened the limit that was recorded or measured on a CPU.
    looser: float = 1.0
    # Whether the two sides were proved the same function of real numbers, for all arrays of these shapes.
    proved: bool = False
    # The reference's arguments on which a search found this failure, if they are not the given ones.
    counterexample: tuple[Any, ...] | None = dataclasses.field(default=None, compare=False)

    @property
    def verdict(self) -> Verdict:
        """The gravest verdict of any leaf. A check that compared nothing fails."""
        if self._is_empty:
            return "fail"
        return max((leaf.verdict for leaf in self.leaves), key=_SEVERITY.__getitem__)

    @property
    def ok(self) -> bool:
        """Whether the verdict is a pass."""
        return self.verdict == "pass"

    @property
    def used(self) -> float:
        """The largest share of its tolerance that any leaf used; infinite where no tolerance could do."""
        return math.inf if self._is_empty else max(leaf.used for leaf in self.leaves)

    @property
    def bad_leaves(self) -> list[LeafReport]:
        """The leaves that did not pass, worst first."""
        bad = [leaf for leaf in self.leaves if leaf.verdict != "pass"]
        return sorted(bad, key=lambda leaf: (-_SEVERITY[leaf.verdict], -leaf.used))

    @property
    def failed_leaves(self) -> list[LeafReport]:
        """The leaves that failed outright, worst first."""
        return [leaf for leaf in self.bad_leaves if leaf.verdict == "fail"]

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes of the leaves that were compared."""
        return tuple(sorted({leaf.dtype for leaf in self.leaves} - {""}))

    @property
    def kinds(self) -> set[Kind]:
        """The kinds of all its findings, of leaves and caveats alike."""
        return {x.kind for x in (*self.caveats, *(x for leaf in self.leaves for x in leaf.findings))}

    @property
    def weakened(self) -> tuple[str, ...]:
        """A sentence for each weaker rule than the usual one that was used."""
        return wording.sentences(self.caveats, wording.WEAKENINGS)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The sentences that the check also raises as Python warnings."""
        return wording.sentences(self.caveats, wording.WARNINGS)

    @property
    def notes(self) -> tuple[str, ...]:
        """The sentences that only inform."""
        return wording.sentences(self.caveats, wording.NOTES)

    @property
    def unsimulated(self) -> str:
        """Under a simulated device, why the candidate did not run in its arithmetic."""
        return next(iter(wording.sentences(self.caveats, wording.NOT_SIMULATED)), "")

    @property
    def _is_empty(self) -> bool:
        return not any(leaf.size or leaf.verdict != "pass" for leaf in self.leaves)

    def with_caveats(self, *caveats: Finding) -> "Report":
        """Return this report with more caveats at its end."""
        return dataclasses.replace(self, caveats=(*self.caveats, *caveats))

    def __bool__(self) -> bool:
        # Otherwise `assert compare(a, b)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        return f"<Report {self}>"

    def __str__(self) -> str:
        """The verdict, the place and the fix, and as much else as fits in a few lines."""
        top, leaves, caveats = self._sections(is_whole=False)
        if self.verdict != "fail" or len(top) + sum(map(len, (*leaves, *caveats))) <= _MOST_LINES:
            return printable("\n".join(itertools.chain(top, *leaves, *caveats)))
        # The worst leaf is shown whole, and then the caveats have their turn before the other leaves.
        room = _MOST_LINES - 1 - len(top)
        worst = leaves[0][: max(min(room, _MOST_LINES // 2), 1)] if leaves else []
        others = [lines[0] for lines in leaves[1:]]
        notes = _whole_groups(caveats, room - len(worst) - min(len(others), _FEW_LEAVES))
        lines = [*top, *worst, *others[: max(room - len(worst) - len(notes), 0)], *notes][: _MOST_LINES - 1]
        rest = count_of(len(self.details.splitlines()) - len(lines), "more line")
        return printable("\n".join([*lines, f"({rest} with pytest -v, or in the report's .details)"]))

    @property
    def details(self) -> str:
        """All that the report has to say."""
        top, leaves, caveats = self._sections(is_whole=True)
        return printable("\n".join(itertools.chain(top, *leaves, *caveats)))

    def _sections(self, is_whole: bool) -> tuple[list[str], list[list[str]], list[list[str]]]:
        """Give the lines of the answer, of each bad leaf, and of each caveat."""
        top = [f"{self.name}: {self._headline()}" if self.name else self._headline()]
        top += wording.sentences(self.caveats, wording.BEYOND_THE_INPUTS)
        if self.simulated:
            top.append(f"simulated: in the arithmetic of {self.simulated}, on the CPU")
        if self.unsimulated:
            top.append(f"not simulated: {self.unsimulated}")
        if self.divergence is not None:
            top += [*"\n".join(self.divergence.lines(is_whole)).splitlines(), ""]
        leaves = [[f"  {x.summary}", *(f"      {line}" for line in x.lines[1:])] for x in self.bad_leaves]
        labelled = (("weakened", self.weakened), ("warning", self.warnings), ("note", self.notes))
        return top, leaves, [_with_label(label, text) for label, texts in labelled for text in texts]

    def _headline(self) -> str:
        total, verdict = count_of(len(self.leaves), "leaf", "leaves"), self.verdict
        if self._is_empty:
            return "fail: nothing was compared, since neither side holds an element that could be checked"
        if verdict == "pass":
            return f"pass: {total} within tolerance, using {self.used:.3g} of it"
        count = sum(leaf.verdict == verdict for leaf in self.leaves)
        if verdict == "inconclusive":
            return f"inconclusive: {count} of {total} cannot be judged"
        worst = f", at up to {self.used:.3g} times the tolerance" if math.isfinite(self.used) else ""
        return f"fail: {count} of {total} {'differs' if count == 1 else 'differ'}{worst}"


def _with_label(label: str, text: str) -> list[str]:
    return f"{label}: {textwrap.indent(text, '  ').lstrip()}".splitlines()


def _whole_groups(groups: list[list[str]], room: int) -> list[str]:
    """Take those groups of lines that fit whole."""
    lines: list[str] = []
    for group in groups:
        lines += group if len(lines) + len(group) <= room else []
    return lines
