"""The recent eager calls of this process, as a graph of values. The oldest are forgotten to bound memory."""

import collections
import contextlib
import dataclasses
import itertools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..comparison.host import Keys, flat_float64, to_host
from ..comparison.tolerances import is_inexact
from ..programs.jax_internals import EagerCall, EagerWatch, alias, is_concrete

# A call's frames and parameters take a few kilobytes, whatever its arrays do.
_BYTES_PER_CALL = 50_000
_MOST_EXPORTS = 4096
# An array is known again by about this many of its elements.
_SAMPLE = 16

COMPILED = "it comes from a function that was compiled ahead of time, which shows no operations"
_FAULT = "a call behind it could not be recorded"

_serials = itertools.count()


@dataclasses.dataclass(eq=False)
class Value:
    """An array at one time. It is result number `position` of its `call`, or else an input.

    `data` is a JAX array on the same buffers, or a copy on the host. A `gap` says why its making is unknown.
    """

    data: Any
    call: "Call | None" = None
    position: int = 0
    gap: str = ""
    is_forgotten: bool = False  # Its call was recorded, but is too old to keep.
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))

    @property
    def is_float(self) -> bool:
        return isinstance(self.data, float | complex) or is_inexact(getattr(self.data, "dtype", None))

    @property
    def size(self) -> int:
        return math.prod(getattr(self.data, "shape", ()))

    @property
    def is_readable(self) -> bool:
        return not (isinstance(self.data, jax.Array) and self.data.is_deleted())

    def argument(self) -> Any:
        """Return the data as a JAX function takes it."""
        data = self.data
        return (
            jax.random.wrap_key_data(jax.device_put(data.data), impl=data.impl)
            if isinstance(data, Keys)
            else data
        )


@dataclasses.dataclass(eq=False)
class Call:
    """One recorded call. `run` makes it again on other operands. `x64` is whether it needs that setting."""

    run: EagerCall | Callable[[Sequence[Any]], list[Any]]
    operands: list[Value]
    x64: bool
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))


@dataclasses.dataclass(eq=False)
class Export:
    """A value that was handed to NumPy or Python, at a `line` of the test. `copies` are the arrays made."""

    value: Value
    line: int
    copies: list[weakref.ref[np.ndarray]] = dataclasses.field(default_factory=list)
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))


class History:
    """Records what JAX computes eagerly, and which of those values leave it. There is one in a process."""

    def __init__(self, megabytes: float) -> None:
        self.test_file = ""
        self.exports: collections.deque[Export] = collections.deque(maxlen=_MOST_EXPORTS)
        self._calls: collections.deque[tuple[list[Value], int]] = collections.deque()
        self._room = megabytes * 1e6
        # The value of each live array, by the array's id.
        self._values: dict[int, tuple[weakref.ref[Any], Value]] = {}
        self._aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._saved: set[bytes] = set()
        self._lock = threading.RLock()
        self.watch = EagerWatch(self)

    def now(self) -> int:
        """Return a number that is above the serial of all that has been recorded."""
        return next(_serials)

    def last_call(self) -> int:
        return self._calls[-1][0][0].serial if self._calls else -1

    def recent_values(self) -> list[Value]:
        """List the results of the calls that are remembered, the latest first."""
        return [value for results, _ in reversed(self._calls) for value in results]

    def value_of(self, array: Any) -> Value:
        """Find the value that an operand holds. One that no recorded call made becomes an input."""
        if known := self._values.get(id(array)):
            return known[1]
        if is_concrete(array):
            return self._bind(array, Value(self._alias(array)))
        # NumPy's arrays may be written to later, and JAX wraps them in a class of its own.
        return Value(np.array(array) if np.ndim(array) or isinstance(array, np.ndarray) else array)

    def export(self, value: Value, copy: Any = None) -> None:
        """Note that a value has left its framework. All that one line of the test reads of it counts once."""
        line, frame = 0, sys._getframe()
        while frame := frame.f_back:  # type: ignore[assignment]
            line = frame.f_lineno if frame.f_code.co_filename == self.test_file else line
        with self._lock:
            on_line = itertools.takewhile(lambda x: x.line == line, reversed(self.exports))
            if not (found := next((x for x in itertools.islice(on_line, 8) if x.value is value), None)):
                self.exports.append(found := Export(value, line))
        if isinstance(copy, np.ndarray) and len(found.copies) < 8:
            found.copies.append(weakref.ref(copy))

    def note_saved(self, array: Any) -> None:
        """Note that an array was read from a file that is older than this run."""
        if isinstance(array, np.ndarray):
            self._saved.add(_sample_of(array))

    def is_saved(self, values: np.ndarray) -> bool:
        return _sample_of(values) in self._saved

    def release_since(self, moment: int) -> None:
        """Let go of a test's calls and exports. What a fixture or a cache still holds keeps its history."""
        while self.last_call() > moment:
            self._room += self._calls.pop()[1]
        while self.exports and self.exports[-1].serial > moment:
            self.exports.pop()

    def is_alias(self, array: Any) -> bool:
        return id(array) in self._aliases

    def before_donation(self, arrays: Sequence[Any]) -> None:
        with self._unnoticed():
            for value in map(self.value_of, filter(is_concrete, arrays)):
                if is_concrete(value.data):
                    value.data = copy_to_host(alias(value.data))

    def on_call(self, call: EagerCall, operands: Sequence[Any], results: Sequence[Any]) -> None:
        if not (arrays := {i: x for i, x in enumerate(results) if is_concrete(x)}):
            return
        with self._unnoticed(arrays.values()):
            if not all(is_concrete(x) or np.asarray(x).dtype != object for x in operands):
                raise TypeError("A Ref or a token has no value to keep.")
            start = self.now()
            record = Call(call, list(map(self.value_of, operands)), bool(jax.config.read("jax_enable_x64")))
            # A call may hand back its operand, which is then the value that it already was.
            new = {i: x for i, x in arrays.items() if id(x) not in self._values}
            if values := [self._bind(x, Value(self._alias(x), record, i)) for i, x in new.items()]:
                self._remember(values, [x for x in record.operands if x.serial > start])

    def on_copies(self, originals: Sequence[Any], copies: Sequence[Any]) -> None:
        with self._unnoticed():
            for original, copy in zip(originals, copies, strict=True):
                if is_concrete(original) and is_concrete(copy) and copy is not original:
                    self._bind(copy, self.value_of(original))

    def on_compiled_call(self, results: Any) -> None:
        with self._unnoticed():
            for array in filter(is_concrete, jax.tree.leaves(results)):
                self._bind(array, Value(self._alias(array), gap=COMPILED))

    def on_read(self, array: Any, copy: Any = None) -> None:
        with self._unnoticed():
            if (known := self._values.get(id(array))) and known[1].is_float:
                self.export(known[1], copy)

    @contextlib.contextmanager
    def _unnoticed(self, results: Any = ()) -> Iterator[None]:
        """Keep our work and our faults from the test. A fault leaves a gap in the `results`."""
        try:
            with self._lock:
                yield
        except Exception:
            with contextlib.suppress(TypeError):  # An array of an extended dtype has no weak references.
                for array in results:
                    self._bind(array, Value(None, gap=_FAULT))

    def _alias(self, array: Any) -> Any:
        other = alias(array)
        self._aliases[id(other)] = other
        return other

    def _bind(self, array: Any, value: Value) -> Value:
        values, key = self._values, id(array)
        values[key] = weakref.ref(array, lambda _: values.pop(key, None)), value
        return value

    def _remember(self, results: list[Value], inputs: list[Value]) -> None:
        cost = _BYTES_PER_CALL + sum(getattr(x.data, "nbytes", 0) for x in (*results, *inputs))
        self._calls.append((results, cost))
        self._room -= cost
        while self._room < 0:
            forgotten, cost = self._calls.popleft()
            self._room += cost
            for value in forgotten:
                value.call, value.is_forgotten = None, True


def _sample_of(array: np.ndarray) -> bytes:
    return flat_float64(array.flat[:: array.size // _SAMPLE + 1]).tobytes()


def copy_to_host(array: Any) -> Any:
    """Copy an array or a tensor. A view would stop JAX from donating its buffer."""
    with jax.transfer_guard("allow"):
        host = to_host(array)
    return Keys(host.data.copy(), host.impl) if isinstance(host, Keys) else np.array(host)
