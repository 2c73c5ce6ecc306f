"""What `parity regen` and `parity audit` do to each pin of a project, and the exit status of each."""

import contextlib
import dataclasses
import itertools
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import jax

from ..checks.audit import audit
from ..checks.sides import Side
from ..diagnosis.audit import LineAudit
from ..errors import Inconclusive, Mismatch, PinError, UnusableError
from ..files.disk import write_atomically
from ..files.drift import allow_for_drift
from ..files.pin_format import read_pin
from ..pins.case import Case, needs_x64, x64_as
from ..pins.pin import Pin
from ..programs.calls import Function
from ..programs.trace import first_line
from ..reports.ledger import suspend_recording
from ..reports.paths import display_path
from .content import DISAGREES, expected_values, record_case, staleness
from .discovery import USER_ERRORS, Discovery, format_user_error, skip_reason
from .selection import UnclaimedPin, is_named, module_of, resolve_paths, select

PinStatus = Literal[
    "current",
    "audited",
    "written",
    "replaced",
    "rewritten",
    "carried",
    "not run",
    "orphan",
    "pruned",
    "missing",
    "rearranged",
    "moved",
    "inconclusive",
    "disagrees",
    "refused",
    "damaged",
    "failed",
]
# The exit status that each outcome gives the command, where that is not 0.
EXIT_STATUS = {
    "missing": 1,
    "rearranged": 1,
    "moved": 1,
    "inconclusive": 1,
    "disagrees": 1,
    "refused": 1,
    "damaged": 2,
    "failed": 2,
}
# Shows what is being done at the moment.
Announce = Callable[[str], None]


@dataclasses.dataclass(frozen=True)
class RegenOptions:
    """The options of `parity regen`."""

    accept: bool = False
    force: bool = False
    check: bool = False
    prune: bool = False
    convert: Function | None = None


@dataclasses.dataclass(frozen=True)
class PinOutcome:
    """What became of one pin, or of a module that could not be imported."""

    name: str
    status: PinStatus
    headline: str = ""
    details: tuple[str, ...] = ()
    # Of an audited pin, each line of its reference.
    lines: tuple[LineAudit, ...] = ()


def regenerate_all(
    found: Discovery, names: Sequence[str], mode: RegenOptions, announce: Announce
) -> Iterator[PinOutcome]:
    """Check or write every pin, and yield each outcome as it is reached."""
    patterns, root = resolve_paths(names, found.start), found.project.root
    selection = select(found, patterns)
    if mode.accept:
        _require_unambiguous([pin for pin in selection.pins if is_named(pin.name, patterns)])
    for file, error in selection.errors.items():
        headline = "it could not be imported, so none of its generators ran"
        yield _not_finished(display_path(file), error, root, headline)
    for pin in selection.pins:
        announce(f"Running {pin.name}")
        yield regenerate(pin, mode, root)
    for stray in selection.unclaimed:
        yield _settle(stray, mode, is_blocked=bool(found.errors))


def find_conversion(name: str) -> Function:
    """Import the function that `--convert` names."""
    try:
        found: Function = pkgutil.resolve_name(name)
    except USER_ERRORS as error:  # Its module is the user's code.
        raise UnusableError(
            f"--convert takes module:function, and {name} gave {first_line(error)}."
        ) from None
    if not callable(found):
        raise UnusableError(f"--convert takes module:function, and {name} is a {type(found).__name__}.")
    return found


def no_generators(found: Discovery) -> str:
    """Return the message for a project without generators, or "" if it has some, or may have."""
    if found.pins or found.errors:
        return ""
    return (
        f"No generator was found in {found.project.root}. Put a @parity.pin function in a test file "
        f"that pytest collects, or under {' or '.join(found.project.generators) or 'fixtures'}/."
    )


def regen_status(outcomes: Sequence[PinOutcome], found: Discovery, names: Sequence[str], check: bool) -> int:
    """Return the exit status of `parity regen NAMES`, with or without `--check`."""
    if check and (problem := no_generators(found)):
        raise UnusableError(problem)
    statuses = {outcome.status for outcome in outcomes}
    if names and statuses == {"not run"}:
        raise UnusableError("None of the pins that were asked for could be run.")
    return max((EXIT_STATUS.get(status, 0) for status in statuses), default=0)


def regenerate(pin: Pin, mode: RegenOptions, root: Path) -> PinOutcome:
    """Check one pin, and write it if `mode` allows. Whatever its generator does, the others go on."""
    try:
        with suspend_recording(), _restore_configuration():
            case = pin.case()
            with x64_as(needs_x64(case.args)):
                return _regenerate(pin, case, expected_values(case), mode)
    except (Inconclusive, Mismatch) as error:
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
            headline = f"{DISAGREES}, which were written to {display_path(pin.file)}"
            return PinOutcome(pin.name, "disagrees", headline, (*details, str(new.rerun)))
        return PinOutcome(pin.name, status, f"{display_path(pin.file)}, {_size(new.content)}", details)

    if not os.path.lexists(pin.file):
        if mode.check:
            return PinOutcome(pin.name, "missing", f"there is no {display_path(pin.file)}")
        return write("written")
    try:
        record = read_pin(pin.file, pin.damage_remedy)
    except PinError as error:
        if mode.accept:
            return write("replaced", ("the old file could not be read, so nothing was compared",))
        return PinOutcome(pin.name, "damaged", details=(str(error),))
    judged = staleness(case, expected, record, mode.convert)
    if judged.status == "current":
        return write("rewritten") if mode.force else PinOutcome(pin.name, "current")
    if judged.status == "rearranged" and not mode.check:
        return write("carried", (judged.headline, *judged.findings))
    if mode.accept and judged.status != "disagrees":
        return write("replaced", (judged.headline, *judged.findings))
    return PinOutcome(pin.name, judged.status, judged.headline, judged.findings)


def audit_all(found: Discovery, names: Sequence[str], announce: Announce) -> Iterator[PinOutcome]:
    """Plant faults in each pin's reference. Whatever one generator does, the others go on."""
    selection, root = select(found, names, with_unclaimed=False), found.project.root
    for file, error in selection.errors.items():
        yield _not_finished(str(file), error, root)
    if not selection.pins:
        raise UnusableError(f"No generator was found in {root}, so there is nothing to audit.")
    for pin in selection.pins:
        try:
            outcome = PinOutcome(pin.name, "audited", lines=tuple(_audit(pin, announce)))
        except USER_ERRORS as error:  # The generator and its reference are the user's code.
            outcome = _not_finished(pin.name, error, root)
        yield outcome


def _audit(pin: Pin, announce: Announce) -> Iterator[LineAudit]:
    announce(f"Compiling {pin.name} with its faults")
    opened = pin.open(with_reference=True)
    assert opened.reference is not None  # Only a frozen pin has none.
    with x64_as(opened.record.x64):
        standard = opened.standard if opened.drift is None else allow_for_drift(opened.drift, opened.record)
        planted = audit(Side(opened.reference, opened.args, opened.options), standard)
        for number, line in enumerate(planted, start=1):
            announce(f"Auditing {pin.name}: line {number} of {len(planted.lines)}")
            yield line


def seen_lines(outcomes: Sequence[PinOutcome]) -> dict[str, bool]:
    """Return each audited line of source, and whether any pin sees it."""
    lines = [line for outcome in outcomes for line in outcome.lines]
    seen = {line.source for line in lines if not line.is_blind}
    return {str(line.source): line.source in seen for line in lines}


def audit_status(outcomes: Sequence[PinOutcome]) -> int:
    """Return the exit status of `parity audit`."""
    seen = seen_lines(outcomes)
    if not seen or any(outcome.status == "failed" for outcome in outcomes):
        return 2
    return 0 if all(seen.values()) else 1


def _require_unambiguous(pins: list[Pin]) -> None:
    """Refuse a name that modules in two folders share, lest accepting one's change accept the other's."""
    for one, other in itertools.pairwise(pins):
        if one.name == other.name:
            raise UnusableError(
                f"{one.name} is the name of both {display_path(one.file)} and {display_path(other.file)}. "
                "Give --accept the path of each pin or module that you mean."
            )


def _not_finished(name: str, error: BaseException, root: Path, headline: str = "") -> PinOutcome:
    if (reason := skip_reason(error, root)) is not None:
        return PinOutcome(name, "not run", reason)
    return PinOutcome(name, "failed", headline, (format_user_error(error),))


def _settle(stray: UnclaimedPin, mode: RegenOptions, is_blocked: bool) -> PinOutcome:
    place = display_path(stray.file)
    if not stray.is_orphan:
        return PinOutcome(
            stray.name, "not run", f"{place} has a module, but nothing that was searched imports it"
        )
    if stray.reader is not None:  # With its code gone, it could never be written again.
        return PinOutcome(
            stray.name, "orphan", f"{place} is kept, since {display_path(stray.reader)} names it"
        )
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
def _restore_configuration() -> Iterator[None]:
    """Restore JAX's settings afterwards, so that a generator cannot change the pins that follow it."""
    before = dict(jax.config.values)
    try:
        yield
    finally:
        for key, value in jax.config.values.items():
            if key in before and value != before[key]:
                jax.config.update(key, before[key])


def _place(pin: Pin) -> str:
    return f"{display_path(module_of(pin.file))}:{pin.line}"


def _size(content: bytes) -> str:
    return f"{len(content) / 1e6:.1f} MB" if len(content) >= 1e6 else f"{len(content) / 1e3:.1f} kB"
