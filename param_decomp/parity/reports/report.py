"""The `Report` in which every check ends. The terminal, pytest, JSON and HTML are views of it."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from .codec import plain
from .divergence import Divergence

Verdict = Literal["pass", "fail", "inconclusive"]
_SEVERITY = {"fail": 2, "inconclusive": 1, "pass": 0}
# As many lines as leave the rest of a message on the screen.
_MOST_LISTED = 20


@dataclasses.dataclass(frozen=True)
class ErrorMap:
    """A coarse picture of an array: the largest share of the tolerance in each cell, and its axes' labels."""

    rows: str
    columns: str
    cells: tuple[tuple[float, ...], ...]


# A Struct, because a tree may have thousands of leaves and a frozen dataclass is slow to build.
class LeafReport(msgspec.Struct, frozen=True):
    """One leaf's verdict. Change one with `msgspec.structs.replace`.

    `path` identifies the leaf and `name` spells it for people. `used` is the share of its tolerance that it
    used, and `size` counts the elements that were really compared.
    """

    path: tuple[str | int, ...]
    name: str
    verdict: Verdict
    used: float
    size: int = 0
    dtype: str = ""
    findings: tuple[str, ...] = ()
    error_map: ErrorMap | None = None

    @classmethod
    def broken(cls, path: tuple[str | int, ...], name: str, *findings: str) -> "LeafReport":
        """A leaf that fails before any value is compared."""
        return cls(path, name, "fail", math.inf, findings=findings)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of a check: `verdict`, `ok`, `used`, and a readable `str`."""

    leaves: tuple[LeafReport, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    name: str | None = None
    divergence: Divergence | None = None
    # Sentences that say that a weaker rule than the measured one was used, and why.
    weakened: tuple[str, ...] = ()
    # Set only by `abridged`, whose result has too few leaves to be put into words again.
    text: str = ""
    # Under a simulated device: its name if the candidate ran in its arithmetic, and else why it did not.
    simulated: str = ""
    unsimulated: str = ""
    # By what factor a device's noise has loosened the limit that was recorded or measured on a CPU.
    looser: float = 1.0

    @property
    def verdict(self) -> Verdict:
        """One of "pass", "fail" and "inconclusive". A check that compared nothing fails."""
        verdicts = {leaf.verdict for leaf in self.leaves}
        if "fail" in verdicts or self._is_vacuous:
            return "fail"
        return "inconclusive" if "inconclusive" in verdicts else "pass"

    @property
    def ok(self) -> bool:
        """Whether the verdict is a pass."""
        return self.verdict == "pass"

    @property
    def used(self) -> float:
        """The largest share of its tolerance that any leaf used; infinite where no tolerance could do."""
        return math.inf if self._is_vacuous else max(leaf.used for leaf in self.leaves)

    @property
    def bad_leaves(self) -> list[LeafReport]:
        """The leaves that did not pass, worst first."""
        bad = [leaf for leaf in self.leaves if leaf.verdict != "pass"]
        return sorted(bad, key=lambda leaf: (-_SEVERITY[leaf.verdict], -leaf.used))

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtypes of the leaves that were compared."""
        return tuple(sorted({leaf.dtype for leaf in self.leaves} - {""}))

    @property
    def _is_vacuous(self) -> bool:
        return not any(leaf.size or leaf.verdict != "pass" for leaf in self.leaves)

    def with_notes(self, *notes: str) -> "Report":
        """This report with more notes at its end."""
        return dataclasses.replace(self, notes=(*self.notes, *notes))

    def abridged(self) -> "Report":
        """What a record keeps: the text, and of the leaves only those that did not pass."""
        return dataclasses.replace(
            self,
            leaves=tuple(
                msgspec.structs.replace(leaf, name=leaf.name or "value") for leaf in self.bad_leaves
            ),
            divergence=self.divergence and self.divergence.abridged(),
            text=str(self),
        )

    def to_json(self) -> dict[str, Any]:
        """The abridged report and its verdict as plain JSON values, in which an unbounded share is None."""
        verdict = {"verdict": self.verdict, "used": self.used, "dtypes": self.dtypes}
        return {**plain(self.abridged()), **plain(verdict)}

    def __bool__(self) -> bool:
        # Otherwise `assert compare(a, b)` would always pass.
        return self.ok

    def __repr__(self) -> str:
        return f"<Report {self}>"

    def __str__(self) -> str:
        if self.text:
            return self.text
        lines = [f"{self.name}: {self._headline()}" if self.name else self._headline()]
        lines += [f"simulated: in the arithmetic of {self.simulated}, on the CPU"] * bool(self.simulated)
        lines += [f"not simulated: {self.unsimulated}"] * bool(self.unsimulated)
        lines += _labelled("weakened", self.weakened)
        for leaf in self.bad_leaves:
            first, *rest = leaf.findings or (leaf.verdict,)
            lines += [f"  {leaf.name or 'value'}: {first}", *(f"      {finding}" for finding in rest)]
        if self.divergence is not None:
            lines += ["", str(self.divergence)]
        return "\n".join([*lines, *_labelled("warning", self.warnings), *_labelled("note", self.notes)])

    def _headline(self) -> str:
        total, verdict = counted(len(self.leaves), "leaf", "leaves"), self.verdict
        if self._is_vacuous:
            return "fail: nothing was compared, since neither side holds an element that could be checked"
        if verdict == "pass":
            return f"pass: {total} within tolerance, using {self.used:.3g} of it"
        count = sum(leaf.verdict == verdict for leaf in self.leaves)
        if verdict == "inconclusive":
            return f"inconclusive: {count} of {total} cannot be judged"
        worst = f", at up to {self.used:.3g} times the tolerance" if math.isfinite(self.used) else ""
        return f"fail: {count} of {total} differ{'s' * (count == 1)}{worst}"


def counted(number: int, one: str, many: str = "") -> str:
    """A number with its noun: "1 leaf", "2,048 elements"."""
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def abridged(lines: list[str], most: int = _MOST_LISTED) -> list[str]:
    """The first few lines. A model has thousands of leaves, and one mistake can touch them all."""
    rest = len(lines) - most
    return lines if rest <= 1 else [*lines[:most], f"and {rest} more"]


def listed(lines: Iterable[str]) -> str:
    """The first few lines, indented, to stand between two sentences of an error."""
    return "".join(f"\n  {line}" for line in abridged(list(lines))) + "\n"


def _labelled(label: str, texts: tuple[str, ...]) -> list[str]:
    return [f"{label}: {textwrap.indent(text, '  ').lstrip()}" for text in texts]
