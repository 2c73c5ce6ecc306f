"""What a review finds: for one line of one test, and for each assertion of a suite."""

import dataclasses
import json
from collections.abc import Iterable
from typing import Literal, get_args

import msgspec

from .codec import to_json_value
from .divergence import Divergence

FOLDER = "PARITY_REVIEW_FOLDER"
"""The environment variable that names the folder in which a suite's processes leave their observations."""

Grade = Literal["differs", "empty", "flaky", "loose", "sound", "unmeasured"]
GRADES: tuple[Grade, ...] = get_args(Grade)
"""The findings of a review, from the worst."""
FAULTS = GRADES[:3]
"""Those that give the exit status 1."""

Span = tuple[int, int, int, int]
"""The line and column at which an expression starts, and those at which it ends, as `ast` gives them."""

RTOLS = (0.0, *(float(f"{digit}e{exponent}") for exponent in range(-16, 0) for digit in (1, 2, 5)))
"""The relative tolerances that a review may suggest."""


@dataclasses.dataclass(frozen=True)
class Site:
    """A call that sets a tolerance. For `rtol` and `atol`, it has a keyword or "", and perhaps a value."""

    file: str
    call: Span
    keywords: tuple[str, str]
    values: tuple[Span | None, Span | None]


@dataclasses.dataclass(frozen=True)
class Need:
    """The tolerances under which one call of an assertion passes on any machine.

    `atols` has the least that goes with each of `RTOLS`. `sizes` are quantiles of the expected values.
    """

    atols: tuple[float, ...]
    sizes: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Assessment:
    """The finding on one call of an assertion. A higher `weight` is worse among calls of one finding."""

    finding: Grade
    reason: str
    weight: float = 0.0
    # The kind of approximation that the test makes on purpose, if any.
    approximation: str = ""
    divergence: Divergence | None = None
    # None if no tolerance is known to hold.
    need: Need | None = None


@dataclasses.dataclass(frozen=True)
class Observation:
    """One call of an assertion, with its place and tolerance. Workers send these to the command."""

    test: str
    file: str
    line: int
    code: str
    assessment: Assessment
    has_failed: bool = False
    has_floats: bool = True
    rtol: float = 0.0
    atol: float = 0.0
    style: str = "sum"
    site: Site | None = None


@dataclasses.dataclass(frozen=True)
class Assertion:
    """One line of a suite, with the worst finding of its `calls`, which `test` gave."""

    file: str
    line: int
    finding: Grade
    reason: str
    code: str
    test: str
    calls: int
    measured_calls: int
    calls_with_finding: int
    failed: bool
    has_floats: bool
    approximation: str | None
    # The keywords that the patch gives it.
    suggestion: dict[str, float] | None
    divergence: Divergence | None


@dataclasses.dataclass(frozen=True)
class Review:
    """A suite's assertions, the worst first, and the exit status of its pytest run."""

    assertions: tuple[Assertion, ...]
    pytest_status: int

    @property
    def counts(self) -> dict[Grade, int]:
        return {grade: sum(x.finding == grade for x in self.assertions) for grade in GRADES}

    @property
    def exit_status(self) -> int:
        """2 if pytest could not run the suite, and 1 if a test failed or an assertion has a fault."""
        if self.pytest_status not in (0, 1):
            return 2
        return int(self.pytest_status or any(x.finding in FAULTS for x in self.assertions))


def encode(observations: Iterable[Observation]) -> bytes:
    """Write observations one to a line, with Python's words for the floats that JSON lacks."""
    plain = msgspec.to_builtins(list(observations), enc_hook=lambda scalar: scalar.item())
    return "".join(f"{json.dumps(x)}\n" for x in plain).encode()


def decode(content: bytes) -> list[Observation]:
    """Undo `encode`. A process that was killed may have left its last line unfinished."""
    return msgspec.convert(list(map(json.loads, content.split(b"\n")[:-1])), list[Observation])


def to_json(review: Review) -> str:
    """Write the record of `parity review --json`."""
    assertions = [
        dataclasses.replace(x, divergence=x.divergence and x.divergence.for_record())
        for x in review.assertions
    ]
    record = {"counts": review.counts, "pytest_status": review.pytest_status, "assertions": assertions}
    return json.dumps(to_json_value(record), indent=1)
