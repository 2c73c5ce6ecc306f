"""The record of a run, which `--json` writes and `parity merge` reads. The matrix and the page are views."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from ..errors import UnusableError
from .codec import from_json_value, to_json_value
from .divergence import Divergence
from .report import ErrorMap, Report, Verdict

FORMAT = 1
# A property test may repeat one warning hundreds of times, each with other figures.
_MOST_WARNINGS = 4

Status = Literal["passed", "failed", "crashed", "timed out", "unusable", "not run"]

_EXIT_STATUS = {"passed": 0, "not run": 0, "failed": 1, "crashed": 1, "timed out": 1, "unusable": 2}


@dataclasses.dataclass(frozen=True)
class RecordedLeaf:
    """A leaf that did not pass, with its findings in words."""

    path: tuple[str | int, ...]
    name: str
    verdict: Verdict
    used: float
    size: int = 0
    dtype: str = ""
    findings: tuple[str, ...] = ()
    error_map: ErrorMap | None = None


@dataclasses.dataclass(frozen=True)
class RecordedReport:
    """What a record keeps of a report: its text and sentences, and the leaves that did not pass."""

    leaves: tuple[RecordedLeaf, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    name: str | None = None
    divergence: Divergence | None = None
    weakened: tuple[str, ...] = ()
    text: str = ""
    simulated: str = ""
    unsimulated: str = ""
    looser: float = 1.0

    @classmethod
    def of(cls, report: Report) -> "RecordedReport":
        leaves = tuple(
            RecordedLeaf(
                x.path, x.name or "value", x.verdict, x.used, x.size, x.dtype, (*x.lines,), x.error_map
            )
            for x in report.bad_leaves
        )
        return cls(
            leaves,
            report.notes,
            report.warnings,
            report.name,
            report.divergence and report.divergence.for_record(),
            report.weakened,
            report.details,
            report.simulated,
            report.unsimulated,
            report.looser,
        )


@dataclasses.dataclass(frozen=True)
class Check:
    """The worst of the `count` checks that one line of a test made."""

    test: str
    name: str | None
    line: int | None
    verdict: Verdict
    used: float
    count: int = 1
    dtypes: tuple[str, ...] = ()
    # It did not pass, in a test that did (`pytest.raises`, `xfail`), so it says nothing about the margin.
    expected: bool = False
    # The report, unless it is a pass.
    report: RecordedReport | None = None
    # The reasons of all `count` checks, and not only the worst one's.
    weakened: tuple[str, ...] = ()
    # False for a check that simply holds or not, as of donation. Its `used` is 0 or infinite.
    has_tolerance: bool = True
    # Under a simulated device: its name if the candidate ran in its arithmetic, and else why it did not.
    simulated: str = ""
    unsimulated: str = ""
    # By what factor a device's noise loosened the limit.
    looser: float = 1.0
    warnings: tuple[str, ...] = ()
    # Whether all `count` checks were proved for every input of their shapes.
    proved: bool = False

    def with_caveats_of(self, other: "Check") -> "Check":
        """Return this check with another's caveats too. It counts as simulated only if both were."""
        return dataclasses.replace(
            self,
            weakened=tuple(dict.fromkeys((*self.weakened, *other.weakened))),
            simulated=other.simulated and self.simulated,
            unsimulated=self.unsimulated or other.unsimulated,
            looser=max(self.looser, other.looser),
            proved=self.proved and other.proved,
            warnings=tuple(dict.fromkeys((*self.warnings, *other.warnings)))[:_MOST_WARNINGS],
        )


@dataclasses.dataclass(frozen=True)
class FailedTest:
    """A test that failed, for whatever reason. `unusable` means a missing pin or a failed import."""

    test: str
    text: str
    unusable: bool = False


@dataclasses.dataclass(frozen=True)
class ProfileRun:
    """One profile's part. `moved` names the canary programs whose bits differ from native's, if known."""

    profile: str
    status: Status
    problem: str = ""
    variables: dict[str, str] = dataclasses.field(default_factory=dict)
    prefix: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    machine: dict[str, str] = dataclasses.field(default_factory=dict)
    canary: dict[str, str] = dataclasses.field(default_factory=dict)
    moved: list[str] | None = None
    tests: dict[str, int] = dataclasses.field(default_factory=dict)
    checks: list[Check] = dataclasses.field(default_factory=list)
    failures: list[FailedTest] = dataclasses.field(default_factory=list)
    # The device whose arithmetic it simulates, if any.
    simulated: str = ""


@dataclasses.dataclass(frozen=True)
class _Document:
    """A whole file."""

    format: int
    exit_status: int | None = None
    profiles: Sequence[ProfileRun] = ()


def exit_status(runs: Sequence[ProfileRun]) -> int:
    """Return 0 if all agree, 1 if something differs or broke off, 2 if it was unusable or nothing ran."""
    if all(run.status == "not run" for run in runs):
        return 2
    return max(_EXIT_STATUS[run.status] for run in runs)


def to_json(runs: Sequence[ProfileRun]) -> str:
    # msgspec's own writer refuses the lone surrogates by which Python spells a file name that is not UTF-8.
    return json.dumps(to_json_value(_Document(FORMAT, exit_status(runs), runs)), indent=1)


def read(file: Path) -> list[ProfileRun]:
    """Read the runs in a file that `--json` wrote."""
    try:
        content = json.loads(file.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is int and version > FORMAT:
            raise UnusableError(f"{file} was written by a newer release. Upgrade param-decomp-parity.")
        if version != FORMAT or not content.get("profiles"):
            raise ValueError("it has no format or no profiles")
        return list(from_json_value(_Document, content).profiles)
    except OSError as error:
        raise UnusableError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UnusableError(
            f"{file} is not a parity report: {error}. Write one with `parity check --json FILE`."
        ) from None


def read_all(files: Sequence[Path]) -> list[ProfileRun]:
    """Read the runs of several files, each named after its file and its profile."""
    runs = [
        dataclasses.replace(run, profile=f"{label}/{run.profile}" if label else run.profile)
        for file, label in zip(files, _labels(files), strict=True)
        for run in read(file)
    ]
    names = [run.profile for run in runs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise UnusableError(f"Two columns would be named {repeated!r}. Give each file once, by its own name.")
    return runs


def _labels(files: Sequence[Path]) -> list[str]:
    """Label paths by the parts in which they differ, so that arm.json and arm/report.json give "arm"."""
    paths = [[*Path(os.path.abspath(file)).parent.parts, file.stem] for file in files]
    shared = set.intersection(*map(set, paths))
    return ["/".join(part for part in parts if part not in shared) for parts in paths]
