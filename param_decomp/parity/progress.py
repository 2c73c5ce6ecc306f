"""The stages of a check's own work: shown on a terminal once they take long, and held to a time limit."""

import collections
import contextlib
import contextvars
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import IO, TypeVar

from .settings import settings

# Work that ends sooner than this shows nothing, and longer work is redrawn at the second interval.
_QUIET_SECONDS, _REDRAW_SECONDS = 3.0, 0.5
# How soon a wait notices Ctrl-C, and the time limit.
_POLL_SECONDS = 0.05

T = TypeVar("T")


class OutOfTime(BaseException):
    """Measuring has passed its limit. It is no `Exception`, so that no fallback can make a pass of it."""


@dataclasses.dataclass
class _Stage:
    name: str
    is_limited: bool
    done: float = 0.0
    total: float = 0.0


class _Clock:
    """The time of one check. It runs only during stages, so the user's own calls do not count."""

    def __init__(self, limit: float) -> None:
        self.limit, self.started = limit, time.monotonic()
        self.stages: list[_Stage] = []
        self._spent: collections.Counter[str] = collections.Counter()
        self._since, self._total = self.started, 0.0

    def tick(self) -> None:
        now = time.monotonic()
        elapsed, self._since = now - self._since, now
        if not self.stages or not all(stage.is_limited for stage in self.stages):
            return
        self._spent[self.stages[-1].name] += elapsed  # type: ignore[assignment]
        self._total += elapsed
        if self._total > self.limit:
            slowest = ", ".join(f"{seconds:.3g} s {name}" for name, seconds in self._spent.most_common(3))
            raise OutOfTime(f"measuring was stopped after {self.limit:g} s, of which it spent {slowest}")

    def __str__(self) -> str:
        stages = list(self.stages)
        parts = [x.name + (f" {min(x.done / x.total, 1):.0%}" if x.total else "") for x in stages]
        return f"parity: {', '.join(parts)} ({time.monotonic() - self.started:.0f} s)" if parts else ""


_clock: contextvars.ContextVar[_Clock | None] = contextvars.ContextVar("clock", default=None)


@contextlib.contextmanager
def time_check(seconds: float | None = None) -> Iterator[None]:
    """Time one check, and show its progress. A check that is inside another shares its clock."""
    if _clock.get():
        yield
        return
    clock, has_ended = _Clock(seconds or settings().measure_seconds), threading.Event()
    drawer = threading.Thread(target=_draw_progress, args=(clock, has_ended), daemon=True)
    token = _clock.set(clock)
    drawer.start()
    try:
        yield
    finally:
        has_ended.set()
        drawer.join()
        _clock.reset(token)


@contextlib.contextmanager
def stage(name: str, is_limited: bool = True) -> Iterator[None]:
    """Count the time in this context under a name, which completes "it spent 3 s ...".

    Locating has a limit of its own, so it passes `is_limited=False`.
    """
    if (clock := _clock.get()) is None:
        yield
        return
    clock.tick()
    clock.stages.append(_Stage(name, is_limited))
    try:
        yield
        clock.tick()
    finally:
        clock.stages.pop()


def advance(done: float = 0.0, total: float = 0.0) -> None:
    """Say how far the innermost stage is, if that is known. Raises `OutOfTime`."""
    if (clock := _clock.get()) and clock.stages:
        if total:
            clock.stages[-1].done, clock.stages[-1].total = done, total
        clock.tick()


def run_interruptibly(work: Callable[[], T]) -> T:
    """Run a call into XLA in another thread, and return its result.

    XLA ignores Ctrl-C and our time limit, so on either we stop waiting and abandon the thread.
    """
    if _clock.get() is None:
        return work()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # It is raised again in the thread that waits.
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], _POLL_SECONDS).done:
        advance()
    return future.result()


def _draw_progress(clock: _Clock, has_ended: threading.Event) -> None:
    """Redraw the progress line until the check ends.

    Write after the cursor and put that back, so that pytest's line of dots goes on where it was.
    """
    if has_ended.wait(_QUIET_SECONDS):
        return
    with contextlib.suppress(OSError), _terminal() as terminal:
        while terminal and not has_ended.is_set():
            print(f"\x1b7\x1b[?7l {clock}\x1b[K\x1b[?7h\x1b8", end="", file=terminal, flush=True)
            if has_ended.wait(_REDRAW_SECONDS):
                print("\x1b[K", end="", file=terminal, flush=True)


def _terminal() -> contextlib.AbstractContextManager[IO[str] | None]:
    """Open the terminal for the progress line, or give None if there is none. pytest captures the standard
    streams, and its workers have none, so under pytest it is opened by name.
    """
    if os.environ.get("TERM") == "dumb":
        return contextlib.nullcontext()
    if "PYTEST_CURRENT_TEST" in os.environ and os.name == "posix":
        return open(os.ctermid(), "w")
    return contextlib.nullcontext(sys.stderr if sys.stderr and sys.stderr.isatty() else None)
