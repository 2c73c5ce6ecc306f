"""Several profiles side by side: choosing them, probing each, and running the tests under those that can."""

import concurrent.futures
import dataclasses
import os
import threading
from collections.abc import Callable, Sequence

from ..errors import UnusableError
from ..reports.record import ProfileRun
from ..settings import Settings
from . import preflight, pytest_run, table
from .launch import launch
from .setup import builds
from .table import ALL, NATIVE, Profile


@dataclasses.dataclass(frozen=True)
class ChosenProfile:
    """A profile to run. One that was `named`, as `native` always is, must run; others may be passed over."""

    profile: Profile
    named: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run each profile. With `arguments` None, it is only probed."""

    settings: Settings
    arguments: Sequence[str] | None = None
    timeout: float | None = None
    jobs: int | None = None
    # Both take a profile's name: with its present state, and with pytest's output once that has ended.
    progress: Callable[[str, str], None] = lambda name, state: None
    output: Callable[[str, str], None] = lambda name, text: None


def choose(names: Sequence[str], settings: Settings) -> list[ChosenProfile]:
    """The profiles that some names stand for, each once."""
    chosen: dict[str, ChosenProfile] = {}
    for name in names:
        if name == ALL:
            rows = list(table.table(settings).values())
            declared = {profile.jax for profile in rows}
            for profile in rows + [other for other in builds.cached_versions() if other.jax not in declared]:
                chosen.setdefault(profile.name, ChosenProfile(profile, named=profile.name == NATIVE))
        else:
            chosen[name] = ChosenProfile(table.resolve(name, settings), named=True)
    return list(chosen.values())


def build_named(choices: Sequence[ChosenProfile], set_up: Callable[[Profile], None]) -> dict[str, ProfileRun]:
    """Build the environment of each jax version that was asked for by name. Returns those that failed."""
    failed = {}
    for choice in choices:
        if choice.named and choice.profile.jax:
            try:
                set_up(choice.profile)
            except UnusableError as error:
                failed[choice.profile.name] = ProfileRun(choice.profile.name, "unusable", str(error))
    return failed


def run_all(choices: Sequence[ChosenProfile], plan: Plan) -> list[ProfileRun]:
    """Probe every profile, then run the tests under each that is ready. An interrupt ends every child."""
    native = ChosenProfile(table.resolve(NATIVE, plan.settings), named=False)
    probed = {NATIVE: native} | {choice.profile.name: choice for choice in choices}
    stop = threading.Event()
    with concurrent.futures.ThreadPoolExecutor(plan.jobs or _cores()) as pool:
        try:
            # An emulated profile takes longest by far, so it goes first.
            order = sorted(probed.values(), key=lambda choice: not choice.profile.emulates)
            runs = {run.profile: run for run in pool.map(lambda choice: _probe(choice, plan, stop), order)}
            baseline = runs[NATIVE].canary
            if plan.arguments is not None:
                ready = [c.profile for c in order if c in choices and runs[c.profile.name].status == "passed"]
                for run in pool.map(lambda profile: _test(profile, runs[profile.name], plan, stop), ready):
                    runs[run.profile] = run
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    return [_compared(runs[choice.profile.name], baseline) for choice in choices]


def _probe(choice: ChosenProfile, plan: Plan, stop: threading.Event) -> ProfileRun:
    profile = choice.profile
    how = launch(profile, plan.settings.root)
    notes = [*how.environment.notes, *(builds.departures(profile) if profile.is_built else ())]
    run = ProfileRun(profile.name, "passed", "", how.environment.variables, list(profile.prefix), notes)
    plan.progress(profile.name, "preflight")
    try:
        findings = preflight.inspect(how, _limit(profile, plan), stop)
    except UnusableError as error:
        excused = isinstance(error, preflight.UnavailableError) and not choice.named
        return dataclasses.replace(run, status="not run" if excused else "unusable", problem=str(error))
    finally:
        plan.progress(profile.name, "")
    return dataclasses.replace(run, machine=findings.machine, canary=findings.canary)


def _test(profile: Profile, probed: ProfileRun, plan: Plan, stop: threading.Event) -> ProfileRun:
    plan.progress(profile.name, "collecting")
    run, output = pytest_run.run_tests(
        launch(profile, plan.settings.root),
        probed,
        plan.arguments or (),
        _limit(profile, plan),
        stop,
        lambda state: plan.progress(profile.name, state),
    )
    plan.progress(profile.name, "")
    plan.output(profile.name, output)
    return run


def _compared(run: ProfileRun, native: dict[str, str]) -> ProfileRun:
    if run.profile == NATIVE or not run.canary or not native:
        return run
    return dataclasses.replace(
        run, moved=[k for k, bits in run.canary.items() if native.get(k, bits) != bits]
    )


def _limit(profile: Profile, plan: Plan) -> float:
    return plan.timeout or profile.timeout or plan.settings.timeout


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
