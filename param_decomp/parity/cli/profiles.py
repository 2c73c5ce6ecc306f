"""`parity profiles`: list the profiles, build one, or run any command under some."""

import click

from ..profiles import survey
from ..profiles import table as profiles
from ..profiles.command import run_command
from ..settings import settings
from ..views import progress, results


@click.command()
@click.option(
    "--setup",
    "built",
    multiple=True,
    metavar="NAME",
    help="Build an emulated or jax==VERSION profile in your cache folder. May be repeated.",
)
@click.option(
    "--run",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run COMMAND under this profile, or under `all` that are ready. May be repeated.",
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND]")
def command(built: tuple[str, ...], names: tuple[str, ...], words: tuple[str, ...]) -> None:
    """List the profiles, and whether each can run here.

    In a COMMAND, `parity`, `pytest` and `python` stand for those of the profile.
    """
    if bool(names) != bool(words):
        raise click.UsageError(
            "--run and a command go together: parity profiles --run all -- parity regen --check"
        )
    project = settings()
    for profile in [profiles.resolve(name, project) for name in built]:
        if profile.is_built:
            progress.set_up(profile)
            progress.print_folder(profile)
    choices = survey.choose(names or built or [profiles.ALL], project)
    with progress.working() as show:
        runs = survey.run_all(choices, survey.Plan(project, progress=show))
    status = 0
    for choice, run in zip(choices, runs, strict=True):
        results.print_readiness(run, choice.profile.description)
        if run.status == "passed" and words:
            if ended := run_command(choice.profile, words, project.root):
                results.print_failed_command(choice.profile.name, ended)
                status = max(status, 2 if ended == 2 else 1)
        elif run.status == "unusable" and (names or built):
            status = 2
    if words and not any(run.status == "passed" for run in runs):
        status = 2
    raise click.exceptions.Exit(status)
