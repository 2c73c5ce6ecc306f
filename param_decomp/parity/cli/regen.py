"""`parity regen`: write missing pins, and list those that moved."""

import collections
import contextlib
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import UnusableError
from ..settings import settings
from ..views.terminal import activity, printable

if TYPE_CHECKING:
    from ..regen.outcomes import PinOutcome

_EXIT_STATUS = {
    "missing": 1,
    "moved": 1,
    "inconclusive": 1,
    "disagrees": 1,
    "refused": 1,
    "damaged": 2,
    "failed": 2,
}
_ADVICE = {
    "missing": "Run `parity regen` to write the missing pins.",
    "moved": "Moved pins were left as they are. If a change is intended, run `parity regen NAME --accept`.",
    "orphan": "If an orphan's generator was renamed, move the file to the new name. If it was deleted, move "
    "the file out of pins/ and check it with parity.frozen, or remove it with --prune.",
}


@click.command("regen")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--accept", is_flag=True, help="Replace the pins that moved, and those that cannot be read.")
@click.option("--force", is_flag=True, help="Rewrite current pins too. Those that moved still need --accept.")
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if a pin is missing or has moved.")
@click.option("--prune", is_flag=True, help="Remove the pins that no generator claims.")
def command(names: tuple[str, ...], accept: bool, force: bool, check: bool, prune: bool) -> None:
    """Write missing pins, and list those that moved.

    NAME is module/name, a module, a glob, or the path of a pin or its module. Without one, all run.
    """
    if check and (accept or force or prune):
        raise click.UsageError("--check writes nothing, so it cannot go with --accept, --force or --prune.")
    from ..regen.discovery import discover

    project, start = settings(), Path.cwd()
    counts: collections.Counter[str] = collections.Counter()
    # From the root, so that a generator which opens a relative path gives one pin from any subfolder.
    with contextlib.chdir(project.root), activity("Finding generators") as announce:
        found = discover(project)
        # Only now, since a conftest.py may have to set JAX up before it is imported.
        from ..regen.outcomes import PinOutcome, RegenOptions, regenerate_all
        from ..regen.selection import resolved

        patterns = resolved(names, start)
        for step in regenerate_all(found, patterns, RegenOptions(accept, force, check, prune), project.root):
            if not isinstance(step, PinOutcome):
                announce(f"Running {step.name}")
                continue
            counts[step.status] += 1
            if step.status != "current":
                click.echo(_described(step), file=sys.stdout)  # Above the line of progress.
    if counts:
        click.echo(", ".join(f"{count} {status}" for status, count in counts.items()) + ".")
    for status in filter(counts.get, _ADVICE):
        click.echo(_ADVICE[status])
    if not found.pins and not found.errors:
        nothing = (
            f"No generator was found in {project.root}. Put a @parity.pin function in a test file "
            f"that pytest collects, or under {' or '.join(project.generators) or 'fixtures'}/."
        )
        if check:
            raise UnusableError(nothing)
        click.echo(nothing)
    if names and set(counts) == {"not run"}:
        raise UnusableError("None of the pins that were asked for could be run.")
    click.get_current_context().exit(max((_EXIT_STATUS.get(status, 0) for status in counts), default=0))


def _described(outcome: "PinOutcome") -> str:
    colour = {1: "yellow", 2: "red"}.get(_EXIT_STATUS.get(outcome.status, 0))
    headline = f"{outcome.name}: {outcome.headline}" if outcome.headline else outcome.name
    lines = [headline, *(textwrap.indent(detail, "    ") for detail in outcome.details)]
    return f"{click.style(f'{outcome.status:<9}', fg=colour, bold=True)} " + printable("\n".join(lines))
