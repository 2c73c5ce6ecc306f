"""Several profiles side by side: choosing them, probing each, running the tests, and judging each run."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import threading
from collections.abc import Callable, Sequence

from ..accelerators import distinct_accelerators
from ..errors import UnusableError
from ..processes import stacks
from ..processes.child import Child, Event, tail
from ..reports.codec import from_json_value
from ..reports.record import Check, FailedTest, ProfileRun, Status
from ..settings import Settings
from . import preflight, session, table
from .launch import launch
from .setup import builds
from .table import ALL, NATIVE, SIMULATED, Profile

# pytest's exit statuses for "all passed", "some failed" and "none collected".
_ORDINARY_ENDINGS = (0, 1, 5)
_INTERRUPTED: tuple[Status, str] = ("unusable", "Interrupted.")
_IGNORED_PRECISION = (
    "JAX_DEFAULT_MATMUL_PRECISION does not reach the checks, which run under their own setting; "
    "give the profile a `matmul_precision`"
)
# What profiles on the CPU are compared with, where native is an accelerator. No project can use its name.
_PLAIN_CPU = Profile("(cpu)", platform="cpu")
# A TPU serves one process at a time.
_tpu = threading.Lock()


@dataclasses.dataclass(frozen=True)
class ChosenProfile:
    """A profile to run. One that was `named`, as `native` always is, must run; others may be skipped."""

    profile: Profile
    named: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run each profile. With `arguments` None, it is only probed."""

    settings: Settings
    arguments: Sequence[str] | None = None
    timeout: float | None = None
    jobs: int | None = None
    # Each takes a profile's name: with a step of its set-up, with its current state, and with pytest's
    # output once that has ended.
    step: Callable[[str, str], None] = lambda name, step: None
    progress: Callable[[str, str], None] = lambda name, state: None
    output: Callable[[str, str], None] = lambda name, text: None


def choose(names: Sequence[str], settings: Settings) -> list[ChosenProfile]:
    """Return the profiles that some names stand for, each once."""
    chosen: dict[str, ChosenProfile] = {}
    for name in names:
        if name == ALL:
            rows = list(table.table(settings).values())
            declared = {profile.release for profile in rows}
            for profile in rows + [x for x in builds.cached_versions() if x.release not in declared]:
                chosen.setdefault(profile.name, ChosenProfile(profile, named=profile.name == NATIVE))
        elif name == SIMULATED:
            devices = table.device_profiles(settings)
            chosen |= {x: ChosenProfile(devices[x], named=True) for x in distinct_accelerators(settings)}
        else:
            chosen[name] = ChosenProfile(table.resolve(name, settings), named=True)
    return list(chosen.values())


def check(choices: Sequence[ChosenProfile], plan: Plan) -> list[ProfileRun]:
    """Build the environment of each release that was asked for by name, and then call `run_all`."""
    runs = {}
    for profile in (choice.profile for choice in choices if choice.named and choice.profile.release):
        try:
            builds.set_up(profile, functools.partial(plan.step, profile.name))
        except UnusableError as error:
            runs[profile.name] = ProfileRun(profile.name, "unusable", str(error))
    built = [choice for choice in choices if choice.profile.name not in runs]
    runs |= {run.profile: run for run in run_all(built, plan)}
    return [runs[choice.profile.name] for choice in choices]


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
            on_cpu = runs[NATIVE]
            if not _is_on_cpu(on_cpu) and any(_is_on_cpu(run) and not run.simulated for run in runs.values()):
                on_cpu = _probe(ChosenProfile(_PLAIN_CPU, named=False), plan, stop)
            if plan.arguments is not None:
                ready = [c.profile for c in order if c in choices and runs[c.profile.name].status == "passed"]
                for run in pool.map(lambda profile: _test(profile, runs[profile.name], plan, stop), ready):
                    runs[run.profile] = run
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    made = [runs[choice.profile.name] for choice in choices]
    return [
        _compare_canary(choice.profile, run, (on_cpu if _is_on_cpu(run) else runs[NATIVE]).canary)
        for choice, run in zip(choices, made, strict=True)
    ]


def _is_on_cpu(run: ProfileRun) -> bool:
    return bool(run.machine) and run.machine.get("device", "cpu") == "cpu"


def _lock_tpu_if(takes_tpu: bool) -> contextlib.AbstractContextManager[object]:
    return _tpu if takes_tpu else contextlib.nullcontext()


def _may_take_tpu(profile: Profile) -> bool:
    """Return whether a profile could use a TPU.

    Before the probe, the only sign of one is the library that JAX reaches it through.
    """
    return profile.platform == "tpu" or (not profile.platform and bool(importlib.util.find_spec("libtpu")))


def _probe(choice: ChosenProfile, plan: Plan, stop: threading.Event) -> ProfileRun:
    profile = choice.profile
    how = launch(profile, plan.settings.root)
    notes = [*how.environment.notes, *(builds.differences_from_user(profile) if profile.is_built else ())]
    if "JAX_DEFAULT_MATMUL_PRECISION" in profile.env:
        notes.append(_IGNORED_PRECISION)
    variables, prefix = how.environment.variables, list(profile.prefix)
    run = ProfileRun(profile.name, "passed", "", variables, prefix, notes, simulated=profile.device)
    plan.progress(profile.name, "preflight")
    try:
        with _lock_tpu_if(_may_take_tpu(profile)):
            findings = preflight.inspect(how, _limit(profile, plan), stop)
    except UnusableError as error:
        excused = isinstance(error, preflight.UnavailableError) and not choice.named
        return dataclasses.replace(run, status="not run" if excused else "unusable", problem=str(error))
    finally:
        plan.progress(profile.name, "")
    return dataclasses.replace(run, machine=findings.machine, canary=findings.canary)


def _test(profile: Profile, probed: ProfileRun, plan: Plan, stop: threading.Event) -> ProfileRun:
    """Run pytest under a profile, and complete `probed` with how that went."""
    how, seconds, events = launch(profile, plan.settings.root), _limit(profile, plan), _Events()
    words = how.module("pytest", "-p", session.__name__, "--tb=short", *plan.arguments or ())
    extra = {session.REPORTING: profile.name, session.WANTED: json.dumps(profile.variables())}
    with _lock_tpu_if(probed.machine.get("device", "").startswith("tpu")), how.start(words, extra) as child:
        plan.progress(profile.name, "collecting")
        for event in child.follow(seconds, stop):
            events.note(event)
            plan.progress(profile.name, f"{len(events.outcomes)} tests done")
        output = child.output()
        status, problem = _INTERRUPTED if stop.is_set() else _judge(events, child, seconds)
    if (
        status == "passed"
        and profile.device
        and not any(c.simulated and not c.expected for c in events.checks)
    ):
        status, problem = "unusable", "No check could be simulated, which is not a pass."
    plan.progress(profile.name, "")
    plan.output(profile.name, output)
    return dataclasses.replace(
        probed,
        status=status,
        problem=problem.strip(),
        tests=dict(collections.Counter(events.outcomes.values())),
        checks=events.checks,
        failures=[
            _with_stack(failure, output) if failure.test in events.crashed else failure
            for failure in dict.fromkeys(events.failures)
        ],
    )


def _compare_canary(profile: Profile, run: ProfileRun, native: dict[str, str]) -> ProfileRun:
    # The canary is plain JAX. It sees neither a simulation, which lies in the checks, nor another library.
    is_unseen = run.simulated or (profile.release and "jax" not in profile.release.packages)
    if run.profile == NATIVE or is_unseen or not run.canary or not native:
        return run
    moved = [program for program, bits in run.canary.items() if native.get(program, bits) != bits]
    return dataclasses.replace(run, moved=moved)


def _limit(profile: Profile, plan: Plan) -> float:
    return plan.timeout or profile.timeout or plan.settings.timeout


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class _Events:
    """What the child has reported so far."""

    running: list[str] = dataclasses.field(default_factory=list)
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)
    checks: list[Check] = dataclasses.field(default_factory=list)
    failures: list[FailedTest] = dataclasses.field(default_factory=list)
    lost: set[str] = dataclasses.field(default_factory=set)
    crashed: set[str] = dataclasses.field(default_factory=set)  # Tests during which an xdist worker died.
    finished: bool = False

    def note(self, event: Event) -> None:
        kind, test = event["kind"], event.get("test", "")
        if kind == "started":
            self.running.append(test)
        elif kind == "ended":
            self.running = [other for other in self.running if other != test]
        elif kind == "phase":
            self.checks += from_json_value(list[Check], event["checks"])
            self.lost.update(event["lost"])
            if event["outcome"] and self.outcomes.get(test) != "failed":
                self.outcomes[test] = event["outcome"]
        elif kind == "failure":
            self.failures.append(from_json_value(FailedTest, event))
        elif kind == "crashed":
            self.crashed.add(test)
        elif kind == "finished":
            self.finished = True


def _judge(events: _Events, child: Child, seconds: float) -> tuple[Status, str]:
    during = f"While running {', '.join(events.running)}," if events.running else "Outside any test,"
    if child.status is None:
        limit = f"the time limit of {seconds:g} s (--timeout, or the `timeout` setting)"
        return "timed out", f"{during} pytest passed {limit}.\n{child.stack()}"
    if child.signal or (events.running and not events.finished):
        return "crashed", f"{during} pytest {child.describe_exit()}"
    if events.lost:
        return "unusable", (
            f"The project's own code undid {', '.join(sorted(events.lost))}, so the tests did not run under "
            "this profile. A conftest.py should add to XLA_FLAGS, and leave alone what is already set."
        )
    if events.failures:
        unusable = all(failure.unusable for failure in events.failures)
        return ("unusable", "Tests or their pins could not be loaded.") if unusable else ("failed", "")
    if events.running or not events.finished or child.status not in _ORDINARY_ENDINGS:
        return "unusable", f"pytest {child.describe_exit()}"
    if child.status == 1:
        return "failed", f"No test failed, but pytest exited with status 1.\n{tail(child.output(), 10)}"
    if all(check.expected for check in events.checks):
        return "unusable", (
            "No parity check was made, which is not a pass. Name tests that make some, "
            "after `--` or in the `tests` setting."
        )
    return "passed", ""


def _with_stack(failure: FailedTest, output: str) -> FailedTest:
    """Add the stack of a crashed worker to its failure. xdist replaces such a worker, and reports the test
    without the stack.
    """
    function = failure.test.rpartition("::")[2].partition("[")[0]
    found = [stacks.user_stacks(part) for part in output.split("Fatal Python error")[1:]]
    stack = next((stack for stack in found if f" in {function}\n" in f"{stack}\n"), "")
    return dataclasses.replace(failure, text=f"{failure.text}\n{stack}".strip())
