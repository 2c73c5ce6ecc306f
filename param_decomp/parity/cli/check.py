"""`parity check`: run the parity tests under each profile, and print the matrix."""

from pathlib import Path

import click

from ..profiles import survey
from ..profiles.table import NATIVE
from ..settings import byte_order_advice, settings
from ..views import progress
from . import outputs


@click.command()
@click.option(
    "--profile",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run under this profile, or under `all` that are ready. May be repeated. [default: native]",
)
@outputs.file_options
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
    project = settings()
    choices = survey.choose(names or [NATIVE], project)
    output = progress.output_printer(verbose, len(choices) > 1)
    runs = survey.build_named(choices, progress.set_up)
    with progress.working() as show:
        plan = survey.Plan(project, arguments, timeout, jobs, show, output)
        ready = [choice for choice in choices if choice.profile.name not in runs]
        runs |= {run.profile: run for run in survey.run_all(ready, plan)}
    if any(run.status == "unusable" for run in runs.values()) and (advice := byte_order_advice(project.root)):
        click.echo(advice, err=True)
    outputs.finish([runs[choice.profile.name] for choice in choices], json_file, html_file)
