"""Watching one test after another: its calls go into the history, and its assertions into comparisons."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..comparison.tolerances import is_inexact
from ..comparison.trees import is_tensor
from ..programs.jax_internals import is_concrete
from ..programs.pytorch.wrapper import from_torch
from ..programs.trace import first_line
from .comparisons import Comparison, Leaf, Operand, Origin
from .forms import Sides, Tolerance
from .history import Call, History, Value, copy_to_host
from .hooks import wrap
from .sites import Frame, Route, frame_of_test, is_asserted

# A leaf takes about this much memory besides its arrays, which count several times over while it is measured.
_BYTES_PER_LEAF, _COPIES = 50_000, 8
# A list of losses or of rows is about this long at most.
_LONGEST_LIST = 1024

TOO_LARGE = "the test holds more than review_megabytes in [tool.parity] allows"
_TRACED = "it is inside jit, vmap or grad, where there are no values"


class Watcher:
    """The part of the plugin that needs JAX. Half of its memory is for calls, and half for comparisons."""

    def __init__(self, megabytes: float) -> None:
        self.history, self.comparisons = History(megabytes / 2), list[Comparison]()
        self._megabytes, self._room, self._test = megabytes / 2, 0.0, ""
        self._log: Any = None
        self._open_log = contextlib.ExitStack()
        wrap(jax, "live_arrays", self._without_aliases)

    @contextlib.contextmanager
    def watch(self, test: str, file: str) -> Iterator[None]:
        """Record a test, from the set-up of its fixtures to their teardown."""
        self.comparisons, self._room = [], self._megabytes * 1e6
        self._test, self.history.test_file, self.history.watch.is_on = test, file, True
        self.watch_pytorch()
        try:
            yield
        finally:
            self._open_log.close()
            self._test, self._log, self.history.watch.is_on = "", None, False

    def watch_pytorch(self) -> None:
        if self._test and self._log is None and "torch" in sys.modules:
            from ..programs.pytorch.log import OperationLog

            self._log = self._open_log.enter_context(OperationLog(self._megabytes))

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        with self.history.watch.paused(), self._log.paused() if self._log else contextlib.nullcontext():
            yield

    def on_conversion(self, source: Any, result: Any) -> None:
        if not self.history.watch.is_on:
            return
        if isinstance(source, list | tuple):
            items = source[:_LONGEST_LIST]
            for item in () if set(map(type, items)) <= {int, float, bool, str} else items:
                self.on_conversion(item, None)
        elif is_concrete(source):
            self.history.on_read(source, result)
        elif is_tensor(source) and self._log and not self._log.is_paused:
            with self.pause():
                if value := self._value_of_tensor(source):
                    self.history.export(value, result)

    def on_assertion(self, read: Callable[[], Sides], route: Route, answer: Any) -> None:
        line = frame_of_test(route.frames, self._test, self.history.test_file) if self._test else None
        # A predicate whose answer is traced is a step of some program.
        if line is None or not self.history.watch.is_on or isinstance(answer, jax.core.Tracer):
            return
        if route.is_predicate and not is_asserted(route, line):
            return
        try:
            sides = read()
            for side in (side for pair in sides for side in pair[:2] if isinstance(side, list | tuple)):
                self.on_conversion(side, None)
            comparison = self._comparison_at(line, route, sides[0][2] if sides else Tolerance(0, 0))
            with self.pause():
                self._add(comparison, sides, answer)
        except Exception as error:
            comparison = self._comparison_at(line, route, Tolerance(0, 0))
            comparison.has_passed, comparison.has_floats = answer is not False, True
            comparison.problem = f"its arguments could not be read ({first_line(error)})"

    def _comparison_at(self, line: Frame, route: Route, tolerance: Tolerance) -> Comparison:
        """Go on with the last comparison if this is another leaf of it: nothing was computed since."""
        last = self.comparisons[-1] if self.comparisons else None
        key = line, route.frames[0], tolerance
        is_same = last and (last.line, last.route.frames[0], last.tolerance) == key
        if not (last and is_same and (last.problem or self.history.last_call() < last.moment)):
            self.comparisons.append(last := Comparison(line, route, tolerance, 0))
        last.moment = self.history.now()
        return last

    def _add(self, comparison: Comparison, sides: Sides, answer: Any) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves([pair[:2] for pair in sides])):
            comparison.has_floats, comparison.problem = True, _TRACED
            return
        comparison.has_passed &= bool(np.all(copy_to_host(answer)))
        for *pair, tolerance in sides:
            if comparison.problem or any(is_concrete(x) and not isinstance(x.dtype, np.dtype) for x in pair):
                continue
            actual, expected = map(self._operand, pair)
            arrays = actual.values, expected.values
            if any(is_inexact(x.dtype) for x in arrays) and all(x.size and x.dtype != object for x in arrays):
                comparison.has_floats = True
                self._room -= _BYTES_PER_LEAF + _COPIES * sum(x.nbytes for x in arrays)
                comparison.leaves.append(Leaf((actual, expected), tolerance))
            if self._room < 0:
                comparison.leaves, comparison.problem = [], TOO_LARGE

    def _operand(self, given: Any) -> Operand:
        if hasattr(given, "__jax_array__") and not is_concrete(given):
            given = getattr(given, "value", given)
        values = copy_to_host(given)
        value = self.history.value_of(given) if is_concrete(given) else self._value_of_tensor(given)
        if value:
            return Operand(values, Origin((value,)))
        bases = []
        while isinstance(given, np.ndarray):
            bases.append(given)
            given = given.base
        exports = reversed(self.history.exports) if bases else ()
        return Operand(
            values, export=next((x for x in exports for copy in x.copies for y in bases if copy() is y), None)
        )

    def _value_of_tensor(self, tensor: Any) -> Value | None:
        """Make one call of all the operations behind a tensor of floats."""
        if not (self._log and is_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex())):
            return None
        if self._log.is_full:
            return Value(copy_to_host(tensor), gap=TOO_LARGE)
        if (making := self._log.making_of(tensor)) is None:
            return None
        function = from_torch(making)
        call = Call(
            lambda operands: [function(*operands)], list(map(Value, making.inputs)), making.has_doubles
        )
        return Value(copy_to_host(tensor), call)

    def _without_aliases(self, live_arrays: Any, _: Any, args: Any, kwargs: Any) -> list[Any]:
        return [x for x in live_arrays(*args, **kwargs) if not self.history.is_alias(x)]
