"""A `Divergence`: where two programs part."""

import dataclasses
from pathlib import Path

from .paths import display_path
from .text import printable


@dataclasses.dataclass(frozen=True)
class Place:
    """An operation of one side, and the user's line that it came from.

    `file` is an absolute path, or "" (with `line` 0) if the operation has no source line. Each of the
    `callers` is a line that led there, as it is to be printed. In a PyTorch model, `module` is the path of
    the module, `scope` is PyTorch's own operation, and `iteration` is the first number in that path.
    """

    file: str
    line: int
    text: str
    operation: str
    iteration: int | None = None
    scope: str = ""
    callers: tuple[str, ...] = ()
    module: str | None = None

    @property
    def short_file(self) -> str:
        """The file, relative to the working folder if it lies under it."""
        return self.file and display_path(Path(self.file))

    @property
    def details(self) -> list[str]:
        """The operation, with its iteration and scope if it has them."""
        is_pytorch = self.module is not None
        details = [f"{self.operation} in PyTorch's {self.scope}" if is_pytorch else self.operation]
        if self.iteration is not None:
            details.append(f"{'layer' if self.module else 'iteration'} {self.iteration}")
        if self.scope and not is_pytorch:
            details.append(f"scope {self.scope}")
        return details

    @property
    def position(self) -> str:
        """The file and the line, after the path of the module if there is one."""
        line = f"{self.short_file}:{self.line}" if self.file else "(no source line)"
        return f"{self.module} at {line}" if self.module else line

    def __str__(self) -> str:
        return f"{self.position}  ({', '.join(self.details)})"

    def lines(self, label: str) -> list[str]:
        """Show it under a label, with its code on a line of its own."""
        return [f"  {label}{self}", *([f"      {self.text}"] if self.text else [])]

    def for_record(self) -> "Place":
        return dataclasses.replace(self, file=self.short_file)


@dataclasses.dataclass(frozen=True, repr=False)
class Divergence:
    """Where a candidate differs from its reference.

    If `confirmed`, the candidate was edited at the `suspects` as the `fix` says, and then agreed. Otherwise
    the suspects are guesses, best first. `file`, `line`, `operation` and `iteration` (from 0) are the first
    suspect's. All four are None if no line can be named, and `str` then says why.
    """

    summary: str
    candidate: Place | None = None
    reference: Place | None = None
    # The error over the noise at points from the parting to the output, each with its label.
    growth: tuple[tuple[str, float], ...] = ()
    hints: tuple[str, ...] = ()
    # The checkpoint's name for the weight that is at fault, if one is.
    weight: str | None = None
    confirmed: bool = False
    fix: str | None = None
    # The suspects after `candidate`, which is the first.
    other_suspects: tuple[Place, ...] = ()
    # The candidate's last value that the reference has too, and its first that stands for `reference`'s.
    last_agreement: Place | None = None
    first_difference: Place | None = None

    @property
    def places(self) -> tuple[Place, ...]:
        return (self.candidate, *self.other_suspects) if self.candidate else ()

    @property
    def labelled_places(self) -> list[tuple[str, Place]]:
        """Each of the candidate's lines, and the reference's."""
        labels = ("Candidate", *["Also" if self.confirmed else "Or"] * len(self.other_suspects))
        return [
            *zip(labels, self.places, strict=False),
            *([("Reference", self.reference)] if self.reference else []),
        ]

    @property
    def suspects(self) -> tuple[tuple[str, int], ...]:
        """The file and line of each suspect."""
        return tuple((place.file, place.line) for place in self.places if place.file)

    @property
    def file(self) -> str | None:
        return self.candidate.file if self.candidate and self.candidate.file else None

    @property
    def line(self) -> int | None:
        return self.candidate.line if self.candidate and self.candidate.file else None

    @property
    def operation(self) -> str | None:
        return self.candidate.operation if self.candidate else None

    @property
    def iteration(self) -> int | None:
        # An unrolled candidate has no iteration, but the same operation in the reference's loop may have one.
        places = (self.candidate, self.reference)
        alike = (place for place in places if place and (place.module or place.operation == self.operation))
        numbers = (place.iteration for place in alike)
        return next((number for number in numbers if number is not None), None)

    def for_record(self) -> "Divergence":
        """Return it with relative paths, which hold on another machine, and the hints in the summary."""
        return dataclasses.replace(
            self,
            summary=" ".join([f"{self.summary}.", *(f"Hint: {hint}." for hint in self.hints)]),
            candidate=self.candidate and self.candidate.for_record(),
            reference=self.reference and self.reference.for_record(),
            hints=(),
            other_suspects=tuple(place.for_record() for place in self.other_suspects),
            last_agreement=self.last_agreement and self.last_agreement.for_record(),
            first_difference=self.first_difference and self.first_difference.for_record(),
        )

    def __repr__(self) -> str:
        return f"<Divergence: {self}>"

    def __str__(self) -> str:
        return printable("\n".join(self.lines()))

    def lines(self, is_whole: bool = False) -> list[str]:
        """Give the answer and its places. The whole has their callers too, and how the error grows."""
        has_guesses = not self.confirmed and (self.other_suspects or self.first_difference)
        lines = [
            self.summary + (". Suspects, best first:" if has_guesses else ":" if self.candidate else ".")
        ]
        for number, place in enumerate(self.places):
            is_brief = number and not is_whole
            lines += [f"  {place.position}: {place.text}"] if is_brief else place.lines("")
            lines += [f"      called from {caller}" for caller in place.callers if is_whole]
        if is_whole or not self.confirmed:
            lines += [f"  they last agree at {self.last_agreement}"] if self.last_agreement else []
            lines += [f"  they first differ at {self.first_difference}"] if self.first_difference else []
        lines += self.reference.lines("the reference there: ") if self.reference else []
        lines += [f"  hint: {hint}" for hint in self.hints]
        if is_whole and len(self.growth) > 1:
            points = [*self.growth[: -1 : len(self.growth) // 7 + 1], self.growth[-1]]
            lines.append("  error over noise, roughly: " + ", ".join(f"{x:.3g} at {at}" for at, x in points))
        return lines
