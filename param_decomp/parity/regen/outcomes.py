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
from ..files.pin_format import read_pin
from ..pins.case import Case, needs_x64, x64_as
from ..pins.pin import Pin
from ..reports.ledger import muted
from .content import DISAGREES, expected_values, record_case, staleness
from .discovery import USER_ERRORS, Discovery
from .failures import excuse, explanation
from .selection import Unclaimed, is_named, module_of, select

PinStatus = Literal[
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
class RegenOptions:
    """The options of `parity regen`."""

    accept: bool = False
    force: bool = False
    check: bool = False
    prune: bool = False


@dataclasses.dataclass(frozen=True)
class PinOutcome:
    """What became of one pin, or of a module that could not be imported."""

    name: str
    status: PinStatus
    headline: str = ""
    details: tuple[str, ...] = ()


def regenerate_all(
    found: Discovery, patterns: Sequence[str], mode: RegenOptions, root: Path
) -> Iterator[Pin | PinOutcome]:
    """Each outcome as it is reached, and before it the pin, for whoever shows progress."""
    selection = select(found, patterns)
    if mode.accept:
        _require_unambiguous([pin for pin in selection.pins if is_named(pin.name, patterns)])
    for file, error in selection.errors.items():
        yield _not_finished(
            shown(file), error, root, "it could not be imported, so none of its generators ran"
        )
    for pin in selection.pins:
        yield pin
        yield regenerate(pin, mode, root)
    for stray in selection.unclaimed:
        yield _settle(stray, mode, is_blocked=bool(found.errors))


def regenerate(pin: Pin, mode: RegenOptions, root: Path) -> PinOutcome:
    """Check one pin, and write it if `mode` allows. Whatever its generator does, the others go on."""
    try:
        with muted(), _configuration_restored():
            case = pin.case()
            with x64_as(needs_x64(case.args)):
                return _regenerate(pin, case, expected_values(case), mode)
    except Inconclusive as error:
        return PinOutcome(
            pin.name, "refused", "the reference cannot be trusted; nothing was written", (str(error),)
        )
    except USER_ERRORS as error:  # The generator and its reference are the user's code.
        return _not_finished(pin.name, error, root, f"nothing was written for {_place(pin)}")


def _regenerate(pin: Pin, case: Case, expected: Any, mode: RegenOptions) -> PinOutcome:
    def write(status: PinStatus, details: tuple[str, ...] = ()) -> PinOutcome:
        new = record_case(case, expected)
        write_atomically(pin.file, new.content)
        details = (*details, *(f"warning: {warning}" for warning in new.warnings))
        if not new.rerun.ok:
            headline = f"{DISAGREES}, which were written to {shown(pin.file)}"
            return PinOutcome(pin.name, "disagrees", headline, (*details, str(new.rerun)))
        return PinOutcome(pin.name, status, f"{shown(pin.file)}, {_size(new.content)}", details)

    if not os.path.lexists(pin.file):
        return (
            PinOutcome(pin.name, "missing", f"there is no {shown(pin.file)}")
            if mode.check
            else write("written")
        )
    try:
        record = read_pin(pin.file, pin.damage_remedy)
    except PinError as error:
        if mode.accept:
            return write("replaced", ("the old file could not be read, so nothing was compared",))
        return PinOutcome(pin.name, "damaged", details=(str(error),))
    judged = staleness(case, expected, record)
    if judged.status == "current":
        return write("rewritten") if mode.force else PinOutcome(pin.name, "current")
    if mode.accept and judged.status != "disagrees":
        return write("replaced", (judged.headline, *judged.findings))
    return PinOutcome(pin.name, judged.status, judged.headline, judged.findings)


def _require_unambiguous(pins: list[Pin]) -> None:
    """Modules in two folders may have one name, and accepting a change in one must not bless the other."""
    for one, other in itertools.pairwise(pins):
        if one.name == other.name:
            raise UnusableError(
                f"{one.name} is the name of both {shown(one.file)} and {shown(other.file)}. "
                "Give --accept the path of each pin or module that you mean."
            )


def _not_finished(name: str, error: BaseException, root: Path, headline: str) -> PinOutcome:
    if (reason := excuse(error, root)) is not None:
        return PinOutcome(name, "not run", reason)
    return PinOutcome(name, "failed", headline, (explanation(error),))


def _settle(stray: Unclaimed, mode: RegenOptions, is_blocked: bool) -> PinOutcome:
    place = shown(stray.file)
    if not stray.is_orphan:
        return PinOutcome(
            stray.name, "not run", f"{place} has a module, but nothing that was searched imports it"
        )
    if stray.reader is not None:  # With its code gone, it could never be written again.
        return PinOutcome(stray.name, "orphan", f"{place} is kept, since {shown(stray.reader)} names it")
    if not mode.prune:
        return PinOutcome(stray.name, "orphan", f"no generator claims {place}")
    if is_blocked:
        return PinOutcome(
            stray.name, "orphan", f"{place} was kept, since a module that did not import may claim it"
        )
    try:
        stray.file.unlink(missing_ok=True)
    except OSError as error:
        return PinOutcome(stray.name, "failed", f"cannot remove {place}: {error.strerror}")
    for folder in stray.file.parents[:2]:
        with contextlib.suppress(OSError):  # Only an empty folder goes.
            folder.rmdir()
    return PinOutcome(stray.name, "pruned", place)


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
