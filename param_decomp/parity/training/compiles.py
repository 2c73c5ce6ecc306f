"""`max_compiles`, and the record of compilations that JAX's monitoring events give."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax

from ..errors import DispatchError
from ..reports.ledger import record_as_check
from ..reports.text import count_of, indented_list
from .user_code import stack_of, user_frames

_STAGES = "/jax/core/compile/"
# Trace events go missing under vmap and grad. This one never does, and fires on persistent-cache hits too.
_COMPILED = _STAGES + "backend_compile_duration"
_PING = "/parity/listening"
# What we compile to copy or hold arguments is not the user's doing.
_OUR_MODULES = ("param_decomp.parity.programs.copies", "param_decomp.parity.training.busy_device")


@dataclasses.dataclass(frozen=True, eq=False)
class Compilations:
    """What has been compiled so far, in any thread."""

    programs: list[str] = dataclasses.field(default_factory=list)
    spans: list[tuple[float, float]] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Return the time spent tracing, lowering and compiling. Nested traces overlap, and count once."""
        total, reached = 0.0, -float("inf")
        for start, end in sorted(self.spans):
            total += max(0.0, end - max(start, reached))
            reached = max(reached, end)
        return total


_records: list[Compilations] = []
_pings: list[None] = []


@contextlib.contextmanager
def max_compiles(n: int) -> Iterator[None]:
    """Raise `DispatchError` on leaving this context if more than `n` programs were compiled in it.

    An operation outside `jit` is a program too, the first time that it meets a shape and dtype.
    """
    __tracebackhide__ = True
    if isinstance(n, bool) or not isinstance(n, int) or n < 0:
        raise ValueError(f"max_compiles takes a number of compilations, 0 or more, not {n!r}.")
    with record_compilations() as record:
        yield
    with record_as_check(f"max_compiles({n})", DispatchError):
        if (count := len(record.programs)) > n:
            programs = collections.Counter(record.programs).most_common()
            raise DispatchError(
                f"{count_of(count, 'compilation')}, where at most {n} {'is' if n == 1 else 'are'} allowed:"
                f"{indented_list(f'{times} x {program}' for program, times in programs)}"
                "Warm up before counting. A function compiles again when a shape, dtype, weak type, sharding "
                "or static argument changes, or when it is defined anew; jax_explain_cache_misses says which."
            )


@contextlib.contextmanager
def record_compilations() -> Iterator[Compilations]:
    """Record the compilations in this context."""
    # Anyone may clear JAX's listeners, and none can be looked up, so a ping tells whether ours is there.
    _pings.clear()
    jax.monitoring.record_event_duration_secs(_PING, 0.0)
    if not _pings:
        jax.monitoring.register_event_duration_secs_listener(_listen)
    record = Compilations()
    _records.append(record)
    try:
        yield record
    finally:
        _records.remove(record)


def _listen(event: str, duration_secs: float, **details: Any) -> None:
    if event == _PING:
        _pings.append(None)
    if not _records or not event.startswith(_STAGES):
        return
    now, program = time.perf_counter(), None
    if event == _COMPILED:
        stack = stack_of(sys._getframe(1))
        if any(frame.module in _OUR_MODULES for frame in stack):
            return
        program = " at ".join(map(str, [details.get("fun_name", "a program"), *user_frames(stack)[:1]]))
    for record in list(_records):
        record.spans.append((now - duration_secs, now))
        if program:
            record.programs.append(program)
