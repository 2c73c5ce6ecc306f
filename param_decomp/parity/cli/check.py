"""`parity check`: run the parity tests under each profile, and print the matrix."""

import sys
import time
from pathlib import Path

import click

from ..errors import UnusableError
from ..profiles import survey as surveying
from ..profiles.table import NATIVE
from ..reports.record import Run
from ..settings import byte_order_advice, settings
from ..views.terminal import printable
from . import progress
from . import results as reporting


@click.command()
@click.option(
    "--profile",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run under this profile, or under `all` that are ready. May be repeated. [default: native]",
)
@reporting.file_options
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="End a profile that takes longer. [default: the `timeout` setting]",
)
@click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Profiles at a time. [default: one per core]"
)
@click.option("-v", "--verbose", is_flag=True, help="Print pytest's own output too.")
@click.argument("arguments", nargs=-1, metavar="[-- PYTEST_ARGS]")
def command(
    names: tuple[str, ...],
    json_file: Path | None,
    html_file: Path | None,
    timeout: float | None,
    jobs: int | None,
    verbose: bool,
    arguments: tuple[str, ...],
) -> None:
    """Run the parity tests, and print the share of its tolerance that each check used.

    Unless PYTEST_ARGS name tests, it runs those of the `tests` setting, or else whatever pytest collects.
    """

    def output(name: str, text: str) -> None:
        if verbose:
            click.echo(printable(f"pytest under {name}:\n{text}"))
        elif len(choices) > 1 and not sys.stderr.isatty():
            # A CI log has no progress line, and an emulated profile takes minutes.
            click.echo(f"{name} has finished, {time.monotonic() - start:.0f} s into the run", err=True)

    project, start = settings(), time.monotonic()
    choices = surveying.choose(names or [NATIVE], project)
    runs = _unbuildable(choices)
    with progress.working() as show:
        plan = surveying.Plan(project, arguments, timeout, jobs, show, output)
        ready = [choice for choice in choices if choice.profile.name not in runs]
        runs |= {run.profile: run for run in surveying.survey(ready, plan)}
    if any(run.status == "unusable" for run in runs.values()) and (advice := byte_order_advice(project.root)):
        click.echo(advice, err=True)
    reporting.finish([runs[choice.profile.name] for choice in choices], json_file, html_file)


def _unbuildable(choices: list[surveying.Choice]) -> dict[str, Run]:
    """Build the environment of each jax version that was asked for by name. Returns those that failed."""
    failed = {}
    for choice in choices:
        if choice.named and choice.profile.jax:
            try:
                progress.set_up(choice.profile)
            except UnusableError as error:
                failed[choice.profile.name] = Run(choice.profile.name, "unusable", str(error))
    return failed
