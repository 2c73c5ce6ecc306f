"""The `parity` command and its arguments.

Each subcommand imports what it needs once it runs. So `parity --help` is quick, and `regen`, `show` and
`audit` import JAX only after the project's conftest.py has had its chance to set it up.
"""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click

from ..accelerators import SIMULATED_DEVICE
from ..errors import UnusableError
from ..reports import record
from ..reports.text import count_of
from ..settings import EXPLORE, byte_order_advice, cache_entries, cache_folder, settings
from ..views import terminal

_ARRAY_SUFFIXES = (".npz", ".npy", ".safetensors")


class _Unusable(click.ClickException):
    exit_code = 2


class _Parity(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        """List the commands in the order of this file, which puts the commonest first."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UnusableError as error:
            raise _Unusable(str(error)) from None


@click.group(cls=_Parity, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="param-decomp-parity")
def main() -> None:
    """Numerical parity tests for JAX programs.

    Exit status: 0 all agree, 1 something differs or is inconclusive, 2 unusable input or set-up.
    """


def _file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `--json` and `--html`."""
    for name, purpose in (("html", "one self-contained page"), ("json", "the record of what ran")):
        command = click.option(
            f"--{name}",
            f"{name}_file",
            type=click.Path(dir_okay=False, writable=True, readable=False, path_type=Path),
            callback=_require_writable,
            help=f"Write {purpose} to this file.",
        )(command)
    return command


def _require_writable(_context: click.Context, _option: Any, file: Path | None) -> Path | None:
    """Refuse a file that cannot be written now, rather than after the tests have run."""
    if file is not None and not file.exists():
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise click.BadParameter(f"cannot make the folder {file.parent}: {error.strerror}.") from None
        if not os.access(file.parent, os.W_OK):
            raise click.BadParameter(f"cannot write in {file.parent}.")
    return file


def _require_tolerance(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("must be a finite number, zero or more.")
    return value


def _refuse_simulation(command: str) -> None:
    """Raise if a simulated device is chosen.

    This command would run on the CPU as usual, and must not seem to have run on that device.
    """
    if device := os.environ.get(SIMULATED_DEVICE):
        raise UnusableError(
            f"`parity {command}` cannot run under a simulated {device}: only checks are simulated. "
            f"Use `parity check --profile {device}`."
        )


@contextlib.contextmanager
def _exploring(is_wanted: bool) -> Iterator[None]:
    """Set the variable by which the test processes, which inherit it, know of `--explore`."""
    is_new = is_wanted and not os.environ.get(EXPLORE)
    if is_new:
        os.environ[EXPLORE] = "on"
    try:
        yield
    finally:
        if is_new:
            del os.environ[EXPLORE]


def _finish(runs: Sequence[record.ProfileRun], json_file: Path | None, html_file: Path | None) -> NoReturn:
    """Print the runs, write the files, and exit with their status."""
    from ..views import page

    terminal.print_runs(runs)
    _write(json_file, lambda: record.to_json(runs))
    _write(html_file, lambda: page.render(runs))
    sys.exit(record.exit_status(runs))


def _write(file: Path | None, view: Callable[[], str]) -> None:
    if file:
        try:
            file.write_text(view() + "\n", "utf-8", errors="backslashreplace")
        except OSError as error:
            raise UnusableError(f"Cannot write {file}: {error.strerror}.") from None


@main.command()
@_file_options
@click.option(
    "--diff", "is_diff", is_flag=True, help="Print a patch with better tolerances. All else goes to stderr."
)
@click.argument("arguments", nargs=-1, metavar="[-- PYTEST_ARGS]")
def review(json_file: Path | None, html_file: Path | None, is_diff: bool, arguments: tuple[str, ...]) -> None:
    """Run a test suite unchanged, and hold each of its tolerances against measured rounding.

    The exit status is 1 if a test fails, or if an assertion differs, is empty or is flaky.
    """
    _refuse_simulation("review")
    from ..reports.review import to_json
    from ..review.suite import review_suite
    from ..views.review import render_review, review_lines

    settings()  # A mistake in them is reported here, and not by pytest.
    found, patch = review_suite(arguments, sys.stderr if is_diff else sys.stdout)
    click.echo("\n".join(review_lines(found, offers_patch=bool(patch) and not is_diff)), err=is_diff)
    if is_diff:
        click.echo(patch, nl=False)
    _write(json_file, lambda: to_json(found))
    _write(html_file, lambda: render_review(found))
    sys.exit(found.exit_status)


@main.command()
@click.option(
    "--profile",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run under this profile, under `all` that are ready, or under each `simulated` device. "
    "May be repeated. [default: native]",
)
@_file_options
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="End a profile that takes longer. [default: the `timeout` setting]",
)
@click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Profiles at a time. [default: one per core]"
)
@click.option(
    "--explore",
    is_flag=True,
    help="After each pass of assert_parity or a pin, try a proof and search for inputs that break it.",
)
@click.option("-v", "--verbose", is_flag=True, help="Print pytest's own output too.")
@click.argument("arguments", nargs=-1, metavar="[-- PYTEST_ARGS]")
def check(
    names: tuple[str, ...],
    json_file: Path | None,
    html_file: Path | None,
    timeout: float | None,
    jobs: int | None,
    explore: bool,
    verbose: bool,
    arguments: tuple[str, ...],
) -> None:
    """Run the parity tests, and print the share of its tolerance that each check used.

    Unless PYTEST_ARGS name tests, it runs those of the `tests` setting, or else whatever pytest collects.
    """
    from ..profiles import survey, table

    project = settings()
    choices = survey.choose(names or [table.NATIVE], project)
    output = terminal.output_printer(verbose, len(choices) > 1)
    with terminal.profile_status_line() as show, _exploring(explore):
        plan = survey.Plan(project, arguments, timeout, jobs, terminal.print_step, show, output)
        runs = survey.check(choices, plan)
    if any(run.status == "unusable" for run in runs) and (advice := byte_order_advice(project.root)):
        click.echo(advice, err=True)
    _finish(runs, json_file, html_file)


@main.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@click.option("--accept", is_flag=True, help="Replace the pins that moved, and those that cannot be read.")
@click.option("--force", is_flag=True, help="Rewrite current pins too. Those that moved still need --accept.")
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if a pin is missing or has moved.")
@click.option("--prune", is_flag=True, help="Remove the pins that no generator claims.")
@click.option(
    "--convert",
    metavar="MODULE:FUNCTION",
    help="A function from a pin's stored inputs to its generator's new arguments, to carry it over by.",
)
def regen(
    names: tuple[str, ...], accept: bool, force: bool, check: bool, prune: bool, convert: str | None
) -> None:
    """Write missing pins, carry over those whose inputs were rearranged, and list those that moved.

    NAME is module/name, a module, a glob, or the path of a pin or its module. Without one, all run.
    """
    if check and (accept or force or prune):
        raise click.UsageError("--check writes nothing, so it cannot go with --accept, --force or --prune.")
    _refuse_simulation("regen")
    from ..regen.discovery import discover_generators

    with terminal.status_line("Finding generators") as announce, discover_generators() as found:
        from ..regen.outcomes import RegenOptions, find_conversion, regen_status, regenerate_all
        from ..views.pins import print_regeneration

        mode = RegenOptions(accept, force, check, prune, find_conversion(convert) if convert else None)
        reached = regenerate_all(found, names, mode, announce)
        outcomes = print_regeneration(reached, found, check)
    sys.exit(regen_status(outcomes, found, names, check))


@main.command()
@click.argument("target", metavar="NAME_OR_FILE")
def show(target: str) -> None:
    """Print a pin's leaves, noise and provenance, or the arrays in a file.

    The text depends on the file's content alone, so it can serve as git's textconv.
    """
    files = [Path(target)]
    if not (os.path.isfile(target) or os.path.isabs(target) or target.endswith(_ARRAY_SUFFIXES)):
        from ..regen.discovery import discover_generators

        with discover_generators() as found:
            from ..regen.selection import files_named

            files = files_named(found, target)
    from ..views.pins import print_files

    print_files(files)


@main.command()
@click.option("--clear", is_flag=True, help="Remove every measurement.")
def cache(clear: bool) -> None:
    """Say where measurements are kept between runs, and how much room they take."""
    if (folder := cache_folder()) is None:
        click.echo("The cache is off, since PARITY_CACHE=off.")
        return
    sizes = []
    try:
        for file in cache_entries(folder):
            with contextlib.suppress(FileNotFoundError):  # A check that is running may have just removed it.
                sizes.append(file.stat().st_size)
                if clear:
                    file.unlink()
    except OSError as error:
        raise UnusableError(
            f"Cannot {'clear' if clear else 'read'} the cache in {folder}: {error.strerror}. "
            "Check that folder's permissions, or set PARITY_CACHE to another."
        ) from None
    limit = "removed" if clear else f"of at most {settings().cache_megabytes:g} MB"
    click.echo(f"{folder}: {count_of(len(sizes), 'measurement')}, {sum(sizes) / 1e6:.1f} MB {limit}")


@main.command()
@click.argument("actual", metavar="A", type=click.Path(path_type=Path, readable=False))
@click.argument("expected", metavar="B", type=click.Path(path_type=Path, readable=False))
@click.option("--key", "keys", multiple=True, metavar="GLOB", help="Compare only these keys. Repeatable.")
@click.option(
    "--rtol", type=float, callback=_require_tolerance, help="Relative tolerance, in place of the default."
)
@click.option(
    "--atol", type=float, callback=_require_tolerance, help="Absolute tolerance, in place of the default."
)
@click.option("--allow-nan", is_flag=True, help="Let NaN agree with NaN.")
@click.option("--any-dtype", is_flag=True, help="Allow different dtypes, under the coarser one's tolerance.")
@click.option(
    "--void-dtype",
    "void_dtypes",
    multiple=True,
    metavar="DTYPE",
    help="What the arrays that NumPy saved as raw bytes are, such as bfloat16. Once for each width.",
)
def diff(actual: Path, expected: Path, **options: Any) -> None:
    """Compare A, the actual values, with B, the expected ones.

    Each may be a .npy, .npz or .safetensors file, or a pin. If B is a pin, its outputs are judged by its
    own tolerance; everything else is judged by the fixed tolerance of its dtype.
    """
    from ..files.diff import DiffOptions, diff_files

    report = diff_files(actual, expected, DiffOptions(**options))
    click.echo(report.details)
    sys.exit(0 if report.ok else 1)


@main.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
def audit(names: tuple[str, ...]) -> None:
    """Plant faults in each pin's reference, and list the lines that the pin cannot see.

    NAME is module/name, a module, or a glob. The exit status is 1 if a line is blind in every audited pin
    that runs it.
    """
    _refuse_simulation("audit")
    from ..regen.discovery import discover_generators

    with terminal.status_line("Finding generators") as announce, discover_generators() as found:
        from ..regen.outcomes import audit_all, audit_status
        from ..views.pins import print_audit

        sys.exit(audit_status(print_audit(audit_all(found, names, announce))))


@main.command()
@click.option(
    "--setup",
    "built",
    multiple=True,
    metavar="NAME",
    help="Build an emulated or PACKAGE==VERSION profile in your cache folder. May be repeated.",
)
@click.option(
    "--run",
    "names",
    multiple=True,
    metavar="NAME",
    help="Run COMMAND under this profile, or under `all` that are ready. May be repeated.",
)
@click.argument("words", nargs=-1, metavar="[-- COMMAND]")
def profiles(built: tuple[str, ...], names: tuple[str, ...], words: tuple[str, ...]) -> None:
    """List the profiles, and whether each can run here.

    In a COMMAND, `parity`, `pytest` and `python` stand for those of the profile.
    """
    if bool(names) != bool(words):
        raise click.UsageError(
            "--run and a command go together: parity profiles --run all -- parity regen --check"
        )
    from ..profiles import survey, table
    from ..profiles.launch import launch
    from ..profiles.setup import builds

    project = settings()
    with terminal.profile_status_line() as show:
        for profile in [table.resolve(name, project) for name in built]:
            if profile.is_built:
                builds.set_up(profile, functools.partial(terminal.print_step, profile.name))
                click.echo(f"{profile.name} is set up in {builds.folder_of(profile)}", file=sys.stderr)
        choices = survey.choose(names or built or [table.ALL], project)
        runs = survey.run_all(choices, survey.Plan(project, progress=show))
    status = 0
    for choice, run in zip(choices, runs, strict=True):
        terminal.print_readiness(run, choice.profile.description)
        if run.status == "passed" and words:
            if ended := launch(choice.profile, project.root).run(words):
                terminal.print_failed_command(run.profile, ended)
                status = max(status, 2 if ended == 2 else 1)
        elif run.status == "unusable" and (names or built):
            status = 2
    for device in () if names or built else table.device_profiles(project).values():
        terminal.print_device(device.name, device.description)
    if words and not any(run.status == "passed" for run in runs):
        status = 2
    sys.exit(status)


@main.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@_file_options
def merge(files: tuple[Path, ...], json_file: Path | None, html_file: Path | None) -> None:
    """Join reports that `parity check --json` wrote into one matrix.

    Each column is named after its file and its profile. The exit status is that of the worst report.
    """
    _finish(record.read_all(files), json_file, html_file)
