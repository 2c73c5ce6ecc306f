"""What `parity regen` does to each pin of a project."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from ..errors import Inconclusive, PinError, UnusableError
from ..files.disk import shown, write_atomically
from ..pins.cache import read_pin
from ..pins.case import Case, needs_x64, x64_as
from ..pins.pin import Pin
from ..reports.ledger import muted
from .collection import USER_ERRORS
from .content import expected_values, record_case
from .discovery import Found
from .failures import excuse, explanation
from .orphans import Unclaimed, unclaimed
from .patterns import is_named, is_selected, module_of
from .staleness import DISAGREES, standing

Status = Literal[
    "current",
    "written",
    "replaced",
    "rewritten",
    "not run",
    "orphan",
    "pruned",
    "missing",
    "moved",
    "inconclusive",
    "disagrees",
    "refused",
    "damaged",
    "failed",
]


@dataclasses.dataclass(frozen=True)
class Mode:
    """The options of `parity regen`."""

    accept: bool = False
    force: bool = False
    check: bool = False
    prune: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What became of one pin, or of a module that could not be imported."""

    name: str
    status: Status
    headline: str = ""
    details: tuple[str, ...] = ()


def regenerate_all(found: Found, patterns: Sequence[str], mode: Mode, root: Path) -> Iterator[Pin | Outcome]:
    """Each outcome as it is reached, and before it the pin, for whoever shows progress."""
    strays = [stray for stray in unclaimed(found) if is_selected(stray.name, stray.file, patterns)]
    pins = found.select(patterns, others=strays)
    if mode.accept:
        _require_unambiguous([pin for pin in pins if is_named(pin.name, patterns)])
    for file, error in found.errors_for(patterns).items():
        yield _not_finished(
            shown(file), error, root, "it could not be imported, so none of its generators ran"
        )
    for pin in pins:
        yield pin
        yield regenerate(pin, mode, root)
    for stray in strays:
        yield _settle(stray, mode, is_blocked=bool(found.errors))


def regenerate(pin: Pin, mode: Mode, root: Path) -> Outcome:
    """Check one pin, and write it if `mode` allows. Whatever its generator does, the others go on."""
    try:
        with muted(), _configuration_restored():
            case = pin.case()
            with x64_as(needs_x64(case.args)):
                return _regenerate(pin, case, expected_values(case), mode)
    except Inconclusive as error:
        return Outcome(
            pin.name, "refused", "the reference cannot be trusted; nothing was written", (str(error),)
        )
    except USER_ERRORS as error:
        return _not_finished(pin.name, error, root, f"nothing was written for {_place(pin)}")


def _regenerate(pin: Pin, case: Case, expected: Any, mode: Mode) -> Outcome:
    def write(status: Status, details: tuple[str, ...] = ()) -> Outcome:
        recording = record_case(case, expected)
        write_atomically(pin.file, recording.content)
        details = (*details, *(f"warning: {warning}" for warning in recording.warnings))
        if not recording.rerun.ok:
            headline = f"{DISAGREES}, which were written to {shown(pin.file)}"
            return Outcome(pin.name, "disagrees", headline, (*details, str(recording.rerun)))
        return Outcome(pin.name, status, f"{shown(pin.file)}, {_size(recording.content)}", details)

    if not os.path.lexists(pin.file):
        return (
            Outcome(pin.name, "missing", f"there is no {shown(pin.file)}") if mode.check else write("written")
        )
    try:
        record = read_pin(pin.file, pin.damage_remedy)
    except PinError as error:
        if mode.accept:
            return write("replaced", ("the old file could not be read, so nothing was compared",))
        return Outcome(pin.name, "damaged", details=(str(error),))
    judged = standing(case, expected, record)
    if judged.status == "current":
        return write("rewritten") if mode.force else Outcome(pin.name, "current")
    if mode.accept and judged.status != "disagrees":
        return write("replaced", (judged.headline, *judged.findings))
    return Outcome(pin.name, judged.status, judged.headline, judged.findings)


def _require_unambiguous(pins: list[Pin]) -> None:
    """Modules in two folders may have one name, and accepting a change in one must not bless the other."""
    for one, other in itertools.pairwise(pins):
        if one.name == other.name:
            raise UnusableError(
                f"{one.name} is the name of both {shown(one.file)} and {shown(other.file)}. "
                "Give --accept the path of each pin or module that you mean."
            )


def _not_finished(name: str, error: BaseException, root: Path, headline: str) -> Outcome:
    if (reason := excuse(error, root)) is not None:
        return Outcome(name, "not run", reason)
    return Outcome(name, "failed", headline, (explanation(error),))


def _settle(stray: Unclaimed, mode: Mode, is_blocked: bool) -> Outcome:
    place = shown(stray.file)
    if not stray.is_orphan:
        return Outcome(
            stray.name, "not run", f"{place} has a module, but nothing that was searched imports it"
        )
    if stray.reader is not None:  # With its code gone, it could never be written again.
        return Outcome(stray.name, "orphan", f"{place} is kept, since {shown(stray.reader)} names it")
    if not mode.prune:
        return Outcome(stray.name, "orphan", f"no generator claims {place}")
    if is_blocked:
        return Outcome(
            stray.name, "orphan", f"{place} was kept, since a module that did not import may claim it"
        )
    try:
        stray.file.unlink(missing_ok=True)
    except OSError as error:
        return Outcome(stray.name, "failed", f"cannot remove {place}: {error.strerror}")
    for folder in stray.file.parents[:2]:
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            folder.rmdir()
    return Outcome(stray.name, "pruned", place)


@contextlib.contextmanager
def _configuration_restored() -> Iterator[None]:
    """A generator that changes a JAX setting must not change the pins that come after it."""
    before = dict(jax.config.values)
    try:
        yield
    finally:
        for key, value in jax.config.values.items():
            if key in before and value != before[key]:
                jax.config.update(key, before[key])


def _place(pin: Pin) -> str:
    return f"{shown(module_of(pin.file))}:{pin.line}"


def _size(content: bytes) -> str:
    return f"{len(content) / 1e6:.1f} MB" if len(content) >= 1e6 else f"{len(content) / 1e3:.1f} kB"
