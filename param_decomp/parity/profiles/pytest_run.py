"""Running a project's tests under one profile, and judging how that went."""

import collections
import dataclasses
import json
import threading
from collections.abc import Callable, Sequence

from ..processes import stacks
from ..processes.child import Child, Event, tail
from ..reports.codec import typed
from ..reports.record import Check, FailedTest, ProfileRun, Status
from . import session
from .launch import Launch

# pytest's exit statuses for "all passed", "some failed" and "none collected".
_ORDINARY_ENDINGS = (0, 1, 5)
_INTERRUPTED: tuple[Status, str] = ("unusable", "Interrupted.")


@dataclasses.dataclass
class _Events:
    """What the child has reported so far."""

    running: list[str] = dataclasses.field(default_factory=list)
    outcomes: dict[str, str] = dataclasses.field(default_factory=dict)
    checks: list[Check] = dataclasses.field(default_factory=list)
    failures: list[FailedTest] = dataclasses.field(default_factory=list)
    lost: set[str] = dataclasses.field(default_factory=set)
    finished: bool = False

    def note(self, event: Event) -> None:
        kind, test = event["kind"], event.get("test", "")
        if kind == "started":
            self.running.append(test)
        elif kind == "ended":
            self.running = [other for other in self.running if other != test]
        elif kind == "phase":
            self.checks += typed(list[Check], event["checks"])
            self.lost.update(event["lost"])
            if event["outcome"] and self.outcomes.get(test) != "failed":
                self.outcomes[test] = event["outcome"]
        elif kind == "failure":
            self.failures.append(typed(FailedTest, event))
        elif kind == "finished":
            self.finished = True


def run_tests(
    launch: Launch,
    probed: ProfileRun,
    arguments: Sequence[str],
    seconds: float,
    stop: threading.Event,
    progress: Callable[[str], None],
) -> tuple[ProfileRun, str]:
    """Run pytest under a profile. Returns `probed` completed, and pytest's output."""
    words = launch.module("pytest", "-p", session.__name__, "--tb=short", *arguments)
    extra = {session.REPORTING: launch.profile.name, session.WANTED: json.dumps(launch.profile.variables())}
    events = _Events()
    with launch.start(words, extra) as child:
        for event in child.follow(seconds, stop):
            events.note(event)
            progress(f"{len(events.outcomes)} tests done")
        output = child.output()
        status, problem = _INTERRUPTED if stop.is_set() else _judge(events, child, seconds)
    run = dataclasses.replace(
        probed,
        status=status,
        problem=problem.strip(),
        tests=dict(collections.Counter(events.outcomes.values())),
        checks=events.checks,
        failures=[_with_stack(failure, output) for failure in dict.fromkeys(events.failures)],
    )
    return run, output


def _judge(events: _Events, child: Child, seconds: float) -> tuple[Status, str]:
    during = f"While running {', '.join(events.running)}," if events.running else "Outside any test,"
    if child.status is None:
        limit = f"the time limit of {seconds:g} s (--timeout, or the `timeout` setting)"
        return "timed out", f"{during} pytest passed {limit}.\n{child.stack()}"
    if child.signal or (events.running and not events.finished):
        return "crashed", f"{during} pytest {child.death()}"
    if events.lost:
        return "unusable", (
            f"The project's own code undid {', '.join(sorted(events.lost))}, so the tests did not run under "
            "this profile. A conftest.py should add to XLA_FLAGS, and leave alone what is already set."
        )
    if events.failures:
        unusable = all(failure.unusable for failure in events.failures)
        return ("unusable", "Tests or their pins could not be loaded.") if unusable else ("failed", "")
    if events.running or not events.finished or child.status not in _ORDINARY_ENDINGS:
        return "unusable", f"pytest {child.death()}"
    if child.status == 1:
        return "failed", f"No test failed, but pytest exited with status 1.\n{tail(child.output(), 10)}"
    if all(check.expected for check in events.checks):
        return "unusable", (
            "No parity check was made, which is not a pass. Name tests that make some, "
            "after `--` or in the `tests` setting."
        )
    return "passed", ""


def _with_stack(failure: FailedTest, output: str) -> FailedTest:
    """xdist replaces a worker that crashes, and reports the test without the stack."""
    if "crashed while running" not in failure.text:
        return failure
    function = failure.test.rpartition("::")[2].partition("[")[0]
    found = [stacks.found_in(part) for part in output.split("Fatal Python error")[1:]]
    stack = next((stack for stack in found if f" in {function}\n" in f"{stack}\n"), "")
    return dataclasses.replace(failure, text=f"{failure.text}\n{stack}".strip())
