"""Dispatch: whether a call returns while the device is still busy, and how long it takes to."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..errors import DispatchError
from ..programs.copies import fresh_named
from ..programs.jax_internals import WAITS
from ..programs.source import is_users
from ..reports.ledger import record_as_check
from ..reports.text import indented_list
from .buffers import wait_for
from .busy_device import Hold, hold, queue_is_full
from .compiles import record_compilations
from .user_code import CallStack, require_function, stack_of, user_frames

# A call that returns while the device is held has passed, however long it took. One that does not may be
# merely slow, so it is tried again: each hold lasts these seconds, plus a multiple of an unheld call's time.
_HOLD_SECONDS = (0.1, 0.25, 1.0)
_IDLE_CALL_MULTIPLE = 4
# Python's own interval between thread switches; a watching thread could not look more often.
_SAMPLE_SECONDS = 0.005


@dataclasses.dataclass(frozen=True)
class _Stall:
    """Where a call spent most of a hold that it did not return from."""

    stack: CallStack
    queue_was_full: bool


def assert_nonblocking(fn: Callable[..., Any], *args: Any) -> None:
    """Check that `fn(*args)` returns without waiting for the device, or raise `DispatchError`.

    `fn` is called once to warm up, and again while the device is kept busy; it passes by returning first.
    Telling a wait from a stall can take five more calls. Each call gets fresh copies of `args`.
    """
    __tracebackhide__ = True
    require_function(fn, "assert_nonblocking")
    with record_as_check("assert_nonblocking", DispatchError):
        _require_early_return(fn, args)


def _require_early_return(fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    __tracebackhide__ = True
    usual = 0.0
    for attempt, seconds in enumerate(_HOLD_SECONDS):
        usual = max(usual, _idle_call_seconds(fn, args, warming_up=not attempt))
        stall = _call_on_busy_device(fn, args, seconds + _IDLE_CALL_MULTIPLE * usual, probe=bool(attempt))
        if stall is None:
            return
        if _is_plain_wait(stall.stack):
            raise DispatchError(_explain(fn, stall))
    # A wait that keeps the GIL hides from the watching thread, so one more call times its own lines.
    assert stall is not None
    timer = _LineTimer(fn)
    _call_on_busy_device(timer, args, _HOLD_SECONDS[-1] + _IDLE_CALL_MULTIPLE * usual, probe=False)
    raise DispatchError(_explain(fn, dataclasses.replace(stall, stack=timer.slowest() or stall.stack)))


def _idle_call_seconds(fn: Callable[..., Any], args: tuple[Any, ...], warming_up: bool) -> float:
    """Time a call on an idle device. A warm-up's compiling is left out, as it will not recur."""
    __tracebackhide__ = True
    held = hold(fresh_named(args, "args"), 0)  # So that fn warms up on arrays placed like the held ones.
    call = _time_call(fn, held.args)
    return max(0.0, call.dispatch - call.compile) if warming_up else call.dispatch


def _call_on_busy_device(
    fn: Callable[..., Any], args: tuple[Any, ...], seconds: float, probe: bool
) -> _Stall | None:
    """Call `fn` on a busy device; None if it returns first. With `probe`, see if the queue fills up too."""
    __tracebackhide__ = True
    copies = fresh_named(args, "args")
    wait_for(copies)
    with _no_garbage_collection(), concurrent.futures.ThreadPoolExecutor(2) as threads:
        held, returned = hold(copies, seconds), threading.Event()
        try:
            stack = threads.submit(_watch, threading.get_ident(), sys._getframe(), held, returned)
            full = threads.submit(lambda: probe and not returned.wait(seconds / 2) and queue_is_full(held))
            result = fn(*held.args)
        finally:
            returned.set()
            returned_first = held.release()
    wait_for((result, held.args))
    return None if returned_first else _Stall(stack.result(), full.result())


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Turn off garbage collection in this context.

    One full collection in a large suite outlasts the first hold, wherever it happens to start.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _watch(thread: int, caller: FrameType, held: Hold, returned: threading.Event) -> CallStack:
    """Return the stack at which `thread` spends the longest while the device is held."""
    samples: collections.Counter[CallStack] = collections.Counter()
    while not held.has_ended() and not returned.wait(_SAMPLE_SECONDS):
        samples[stack_of(sys._current_frames()[thread], below=caller)] += 1
    return max(samples, key=samples.__getitem__, default=())


class _LineTimer:
    """A function that notes how long it spends on each of the user's lines, the library's time included."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._seconds: dict[CallStack, float] = collections.defaultdict(float)

    def __call__(self, *args: Any) -> Any:
        __tracebackhide__ = True
        caller, earlier = sys._getframe(), sys.gettrace()
        place: CallStack = ()
        since = time.perf_counter()

        def note(frame: FrameType, event: str, value: object) -> Any:
            nonlocal place, since
            if not is_users(frame.f_code.co_filename):
                return None
            self._seconds[place] += time.perf_counter() - since
            place = stack_of(frame.f_back or frame if event == "return" else frame, below=caller)
            since = time.perf_counter()
            return note

        sys.settrace(note)
        try:
            return self._fn(*args)
        finally:
            sys.settrace(earlier)

    def slowest(self) -> CallStack:
        return max(self._seconds, key=self._seconds.__getitem__, default=())


def _is_plain_wait(stack: CallStack) -> bool:
    return bool(stack) and (stack[0].module, stack[0].function) in WAITS


def _explain(fn: Callable[..., Any], stall: _Stall) -> str:
    name = getattr(fn, "__name__", "The function")
    frames = user_frames(stall.stack)
    lines = [f"{'called from' if depth else 'at'} {frame}" for depth, frame in enumerate(frames)]
    where = f"{':' if lines else '.'}{indented_list(lines)}"
    return f"{name} waits for the device before it returns{where}{_remedy(stall)}"


def _remedy(stall: _Stall) -> str:
    if any(frame.module == "equinox._jit" for frame in stall.stack):
        return (
            "equinox.filter_jit always waits for its result, so that it can raise runtime errors. "
            "Use jax.jit instead: split the model with arrays, static = eqx.partition(model, eqx.is_array), "
            "pass the arrays, and call eqx.combine(arrays, static) inside the jitted function."
        )
    if stall.queue_was_full:
        return (
            "JAX lets 32 computations be in flight on a device, and makes the next dispatch wait. Each "
            "operation outside jit is one. Jit them together, or check fewer steps at a time."
        )
    remedy = (
        "Reading an array waits for it: float(x), x.item(), np.asarray(x), `if x > 0`, printing it, "
        "block_until_ready. Return the array, or hand it to another thread that reads it."
    )
    if _is_plain_wait(stall.stack):
        return remedy
    return remedy + (
        " If this line reads nothing: newer JAX waits in a program with a host callback, such as "
        "jax.debug.print, and jax 0.8 waits to free a donated array that is still pending."
    )


@dataclasses.dataclass(frozen=True)
class Timing:
    """Times in seconds. They are for reports: under load, no bound on them holds."""

    compile: float
    """Tracing, lowering and compiling in the first call; 0 if all was compiled before."""
    dispatch: float
    """From a warm call's start to its return: the median."""
    completion: float
    """From a warm call's start until its results are ready: the median."""
    recompiles: int
    """Programs compiled in the warm calls. More than 0 means that the function retraces."""

    def __str__(self) -> str:
        times = {"compile": self.compile, "dispatch": self.dispatch, "completion": self.completion}
        text = ", ".join(f"{name} {1000 * seconds:,.2f} ms" for name, seconds in times.items())
        return text + (f"; {self.recompiles} compilations in warm calls" if self.recompiles else "")


def time_dispatch(fn: Callable[..., Any], *args: Any, repeats: int = 5) -> Timing:
    """Call `fn` once to compile it and `repeats` times more, each on fresh copies of `args`."""
    __tracebackhide__ = True
    require_function(fn, "time_dispatch")
    if not isinstance(repeats, int) or repeats < 1:
        raise ValueError(f"repeats must be a whole number, 1 or more, not {repeats!r}.")
    first, *warm = [_time_call(fn, fresh_named(args, "args")) for _ in range(1 + repeats)]
    return Timing(
        compile=first.compile,
        dispatch=statistics.median(call.dispatch for call in warm),
        completion=statistics.median(call.completion for call in warm),
        recompiles=sum(call.recompiles for call in warm),
    )


def _time_call(fn: Callable[..., Any], copies: tuple[Any, ...]) -> Timing:
    __tracebackhide__ = True
    wait_for(copies)
    with record_compilations() as compiled:
        start = time.perf_counter()
        result = fn(*copies)
        returned = time.perf_counter()
    wait_for((result, copies))
    return Timing(compiled.seconds, returned - start, time.perf_counter() - start, len(compiled.programs))
