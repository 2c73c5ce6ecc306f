"""Showing what each profile is doing, and letting the command be stopped cleanly."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import click

from ..profiles.setup import builds
from ..profiles.table import Profile
from .terminal import activity, printable


@contextlib.contextmanager
def working() -> Iterator[Callable[[str, str], None]]:
    """Yields a function that shows a profile's state on a terminal. Within it, SIGTERM acts like Ctrl-C."""
    states: dict[str, str] = {}

    def show(name: str, state: str) -> None:
        states[name] = state
        announce("   ".join(f"{name}: {state}" for name, state in dict(states).items() if state))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        announce = stack.enter_context(activity(""))
        yield show


def output_printer(verbose: bool, is_one_of_several: bool) -> Callable[[str, str], None]:
    """A function to call with a profile's name and pytest's output, once its tests have ended."""
    start = time.monotonic()

    def ended(name: str, output: str) -> None:
        if verbose:
            click.echo(printable(f"pytest under {name}:\n{output}"))
        elif is_one_of_several and not sys.stderr.isatty():
            # A CI log has no progress line, and an emulated profile takes minutes.
            click.echo(f"{name} has finished, {time.monotonic() - start:.0f} s into the run", err=True)

    return ended


def print_folder(profile: Profile) -> None:
    click.echo(f"{profile.name} is set up in {builds.folder_of(profile)}", err=True)


def set_up(profile: Profile) -> None:
    """Build a profile's environment, and print each step."""
    with working():
        builds.set_up(profile, lambda step: click.echo(f"{profile.name}: {step}...", file=sys.stderr))
