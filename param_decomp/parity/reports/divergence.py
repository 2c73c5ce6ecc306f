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

    def lines(self, side: str) -> list[str]:
        lines = [f"  {side}  {self.position}  ({', '.join(self.details)})"]
        lines += [f"      {self.text}"] if self.text else []
        return lines + [f"      called from {caller}" for caller in self.callers]

    def for_record(self) -> "Place":
        return dataclasses.replace(self, file=self.short_file)


@dataclasses.dataclass(frozen=True, repr=False)
class Divergence:
    """Where a candidate first differs from its reference.

    `file`, `line`, `operation` and `iteration` (from 0) are the candidate's. All are None if the programs
    differ but the place could not be told, and `str` then says why.
    """

    summary: str
    candidate: Place | None = None
    reference: Place | None = None
    # The error over the noise at points from the parting to the output, each with its label.
    growth: tuple[tuple[str, float], ...] = ()
    hints: tuple[str, ...] = ()
    # The checkpoint's name for the weight that is at fault, if one is.
    weight: str | None = None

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
        )

    def __repr__(self) -> str:
        return f"<Divergence: {self}>"

    def __str__(self) -> str:
        lines = [f"{self.summary}{':' if self.candidate else '.'}"]
        for side, place in (("candidate", self.candidate), ("reference", self.reference)):
            lines += place.lines(side) if place else []
        if len(self.growth) > 1:
            points = [*self.growth[: -1 : len(self.growth) // 7 + 1], self.growth[-1]]
            lines.append(
                "  error over noise, roughly: " + ", ".join(f"{ratio:.3g} at {at}" for at, ratio in points)
            )
        return printable("\n".join([*lines, *(f"  hint: {hint}" for hint in self.hints)]))
