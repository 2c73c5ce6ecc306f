"""`time_dispatch`: what a call costs the loop that makes it, apart from what it costs the device."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

from ..programs.copies import fresh_named
from .buffers import wait_for
from .callables import require_function
from .compiles import recording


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
    first, *warm = [_timed(fn, args) for _ in range(1 + repeats)]
    return Timing(
        compile=first.compile,
        dispatch=statistics.median(call.dispatch for call in warm),
        completion=statistics.median(call.completion for call in warm),
        recompiles=sum(call.recompiles for call in warm),
    )


def _timed(fn: Callable[..., Any], args: tuple[Any, ...]) -> Timing:
    __tracebackhide__ = True
    copies = fresh_named(args, "args")
    wait_for(copies)
    with recording() as compiled:
        start = time.perf_counter()
        result = fn(*copies)
        returned = time.perf_counter()
    wait_for((result, copies))
    return Timing(compiled.seconds, returned - start, time.perf_counter() - start, len(compiled.programs))
