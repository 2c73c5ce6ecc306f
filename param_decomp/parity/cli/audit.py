"""`parity audit`: the source lines that a pin can and cannot see."""

import contextlib
import sys
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from ..errors import UnusableError
from ..settings import settings
from ..views.terminal import activity, printable

if TYPE_CHECKING:
    from ..diagnosis.audit import LineAudit
    from ..pins.pin import Pin


@click.command("audit")
@click.argument("names", nargs=-1, metavar="[NAME]...")
def command(names: tuple[str, ...]) -> None:
    """Plant faults in each pin's reference, and list the lines that the pin cannot see.

    NAME is module/name, a module, or a glob. The exit status is 1 if a line is blind in every audited pin
    that runs it.
    """
    from ..regen.discovery import discover

    project = settings()
    seen: dict[str, bool] = {}
    failed = False
    with contextlib.chdir(project.root), activity("Finding generators") as announce:
        found = discover(project)
        from ..regen.failures import excuse, explanation
        from ..regen.selection import select

        selection = select(found, names, with_unclaimed=False)
        for file, error in selection.errors.items():
            reason = excuse(error, project.root)
            failed |= not reason
            _say(f"{file}: not audited", reason or explanation(error))
        if not selection.pins:
            raise UnusableError(f"No generator was found in {project.root}, so there is nothing to audit.")
        for pin in selection.pins:
            try:
                lines = _audited(pin, announce)
            except Exception as error:  # A generator is the user's code, and the others can still run.
                reason = excuse(error, project.root)
                failed |= not reason
                _say(f"{pin.name}: not audited", reason or explanation(error))
                continue
            blind = sum(line.is_blind for line in lines)
            _say(f"{pin.name}: blind to {blind} of {len(lines)} lines", "\n".join(map(_row, lines)))
            for line in lines:
                seen[str(line.source)] = seen.get(str(line.source), False) or not line.is_blind
    unseen = [line for line, is_seen in seen.items() if not is_seen]
    if unseen:
        advice = "Change the generators' inputs so that these lines matter to the outputs."
        _say(f"No pin sees {len(unseen)} of {len(seen)} lines. {advice}", "\n".join(unseen))
    elif seen:
        _say(f"Each of {len(seen)} lines is seen by a pin.", "")
    click.get_current_context().exit(2 if failed or not seen else int(bool(unseen)))


def _audited(pin: "Pin", announce: Callable[[str], None]) -> list["LineAudit"]:
    from ..checks.audit import audit
    from ..checks.sides import Side
    from ..pins.case import x64_as

    announce(f"Compiling {pin.name} with its faults")
    opened = pin.open()
    assert opened.reference is not None  # Only a frozen pin has none.
    with x64_as(opened.record.x64):
        planted = audit(Side(opened.reference, opened.args, opened.options), opened.baseline, opened.options)
        lines = []
        for line in planted:
            lines.append(line)
            announce(f"Auditing {pin.name}: line {len(lines)} of {len(planted.lines)}")
    return lines


def _row(line: "LineAudit") -> str:
    finding = "; ".join(line.idle) if line.smallest else "no fault is caught"
    verdict = (
        f"BLIND  {line.source.position}  {finding}"
        if line.is_blind
        else f"seen   {line.source.position}  {line.smallest}"
    )
    return f"{verdict}\n         {line.source.text}" if line.is_blind else verdict


def _say(headline: str, details: str) -> None:
    click.echo(printable(f"{headline}\n{textwrap.indent(details, '  ')}".rstrip()), file=sys.stdout)
