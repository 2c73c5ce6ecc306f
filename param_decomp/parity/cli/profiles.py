"""`parity profiles`: list the profiles, build one, or run any command under some."""

import subprocess
from collections.abc import Sequence

import click

from ..errors import UnusableError
from ..profiles import launch as launching
from ..profiles import survey as surveying
from ..profiles import table as profiles
from ..profiles.setup import builds
from ..reports.record import Run
from ..settings import Settings, settings
from . import progress
from . import results as reporting

_MODULES = {"parity": "param_decomp.parity", "pytest": "pytest"}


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
            click.echo(f"{profile.name} is set up in {builds.folder_of(profile)}", err=True)
    choices = surveying.choose(names or built or [profiles.ALL], project)
    with progress.working() as show:
        runs = surveying.survey(choices, surveying.Plan(project, progress=show))
    status = 0
    for choice, run in zip(choices, runs, strict=True):
        reporting.print_run(run, _state(choice.profile, run))
        if run.status == "passed" and words:
            status = max(status, _run(choice.profile, words, project))
        elif run.status == "unusable" and (names or built):
            status = 2
    if words and not any(run.status == "passed" for run in runs):
        status = 2
    raise click.exceptions.Exit(status)


def _state(profile: profiles.Profile, run: Run) -> str:
    state = "ready" if run.status == "passed" else "cannot run"
    return f"{state} ({profile.description})" if profile.description else state


def _run(profile: profiles.Profile, words: Sequence[str], project: Settings) -> int:
    """Run a command in the foreground. Returns 0 or 2 if it does, and 1 for any other status."""
    launch, (program, *arguments) = launching.launch(profile, project.root), words
    if program in _MODULES:
        words = launch.module(_MODULES[program], *arguments)
    elif program in ("python", "python3"):
        words = [launch.python, *arguments]
    elif profile.is_built:
        raise UnusableError(
            f"{program} would not use the Python of {profile.name}. Start with parity, pytest or python."
        )
    try:
        status = subprocess.run(launch.wrapped(words), env=launch.environment.whole()).returncode
    except OSError as error:
        raise UnusableError(f"Cannot start {program}: {error.strerror}.") from None
    if status:
        click.secho(f"{profile.name}: the command exited with status {status}", fg="red", bold=True)
    return status if status in (0, 2) else 1
