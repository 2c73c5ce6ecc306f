"""The record of a run, which `--json` writes and `parity merge` reads. The matrix and the page are views."""

import dataclasses
import json
import math
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from ..errors import UnusableError

FORMAT = 1

T = TypeVar("T")
Verdict = Literal["pass", "fail", "inconclusive"]
Status = Literal["passed", "failed", "crashed", "timed out", "unusable", "not run"]

_EXIT_STATUS = {"passed": 0, "not run": 0, "failed": 1, "crashed": 1, "timed out": 1, "unusable": 2}


@dataclasses.dataclass(frozen=True)
class ErrorMap:
    rows: str
    columns: str
    cells: list[list[float | None]]


@dataclasses.dataclass(frozen=True)
class BadLeaf:
    name: str
    verdict: Verdict
    used: float | None
    error_map: ErrorMap | None = None


@dataclasses.dataclass(frozen=True)
class Place:
    file: str | None = None
    line: int | None = None
    text: str | None = None
    operation: str | None = None
    iteration: int | None = None
    scope: str | None = None


@dataclasses.dataclass(frozen=True)
class Growth:
    label: str
    ratio: float | None


@dataclasses.dataclass(frozen=True)
class Parting:
    summary: str
    candidate: Place | None = None
    reference: Place | None = None
    growth: list[Growth] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Details:
    """`Report.to_json()` of a check that did not pass."""

    text: str
    leaves: list[BadLeaf] = dataclasses.field(default_factory=list)
    divergence: Parting | None = None


@dataclasses.dataclass(frozen=True)
class Check:
    """The worst of the `count` checks that one line of a test made. `used` is None where it is unbounded."""

    test: str
    name: str | None
    line: int | None
    verdict: Verdict
    used: float | None
    count: int = 1
    dtypes: list[str] = dataclasses.field(default_factory=list)
    # It did not pass, in a test that did: neither a margin nor evidence.
    expected: bool = False
    report: Details | None = None

    @property
    def share(self) -> float:
        return math.inf if self.used is None else self.used


@dataclasses.dataclass(frozen=True)
class Failure:
    """A test that failed, for whatever reason. `unusable` marks a missing pin or a failed import."""

    test: str
    text: str
    unusable: bool = False


@dataclasses.dataclass(frozen=True)
class Run:
    """One profile's part. `moved` lists where its canary differs from native, if the two were compared."""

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
    failures: list[Failure] = dataclasses.field(default_factory=list)


def exit_status(runs: Sequence[Run]) -> int:
    """0 if all agree, 1 if something differs or broke off, 2 if something was unusable or nothing ran."""
    if all(run.status == "not run" for run in runs):
        return 2
    return max(_EXIT_STATUS[run.status] for run in runs)


def to_json(runs: Sequence[Run]) -> str:
    profiles = [dataclasses.asdict(run) for run in runs]
    return json.dumps({"format": FORMAT, "exit_status": exit_status(runs), "profiles": profiles}, indent=1)


def read(file: Path) -> list[Run]:
    """The runs in a file that `--json` wrote."""
    remedy = "Write one with `parity check --json FILE`."
    try:
        content = json.loads(file.read_bytes())
        version = content.get("format") if isinstance(content, dict) else None
        if type(version) is int and version > FORMAT:
            raise UnusableError(f"{file} was written by a newer release. Upgrade param-decomp-parity.")
        if version != FORMAT or not content.get("profiles"):
            raise ValueError("it has no format or no profiles")
        return [typed(Run, run, "profiles") for run in typed(list[Any], content["profiles"], "profiles")]
    except OSError as error:
        raise UnusableError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError, OverflowError) as error:
        raise UnusableError(f"{file} is not a parity report: {error}. {remedy}") from None


def typed(kind: type[T], value: Any, where: str) -> T:
    """Plain JSON as an instance of one of the types above. Unknown keys are passed over."""
    return typing.cast(T, _convert(kind, value, where))


def _convert(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_convert(arguments[0], item, where) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _convert(arguments[1], item, where) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        given = [field for field in dataclasses.fields(kind) if field.name in value]
        try:
            return kind(**{f.name: _convert(f.type, value[f.name], f"{where}.{f.name}") for f in given})
        except TypeError:
            raise ValueError(f"an entry of {where} is incomplete") from None
    if kind is float and type(value) in (int, float):
        # JSON has no infinity, so None stands for it.
        return float(value) if math.isfinite(value) else None
    if kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{where} cannot be {str(value)[:40]!r}")
