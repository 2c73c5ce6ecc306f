"""The recorded calls behind some comparisons, as a function that JAX can trace.

What both sides read is an input, since its rounding is the same for both and cannot part them.
"""

import collections
import contextlib
import dataclasses
import functools
import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from ..comparison.host import Keys
from ..programs.jax_internals import EagerCall, is_concrete
from ..programs.trace import NARROWED
from .comparisons import Comparison, Operand
from .history import Call, Value, copy_to_host
from .origins import Origins, is_computed

# Beyond either of these only the latest calls are replayed, as far as the second pair allows.
_MOST_CALLS, _MOST_EQUATIONS = 4000, 200_000
_CALLS_OF_AN_END, _EQUATIONS_OF_AN_END = 60, 1000

CALL_SCOPE = "recorded_call_"
"""With its number, the `jax.named_scope` of each call in a replay for measuring."""


class Readers(NamedTuple):
    """The comparisons whose actual side depends on a value, and those whose expected side does, as bits."""

    actual: int = 0
    expected: int = 0

    def __or__(self, other: Any) -> "Readers":
        return Readers(self.actual | other.actual, self.expected | other.expected)


@dataclasses.dataclass
class _Slice:
    calls: dict[Call, Readers] = dataclasses.field(default_factory=dict)  # The latest first.
    inputs: dict[Value, Readers] = dataclasses.field(default_factory=dict)
    cut_short: Readers = dataclasses.field(default_factory=Readers)


class Replay:
    """The calls behind the sides of some comparisons, and the `inputs` at which they start.

    Integers and masks are inputs too, unless the replay is `for_diagnosis`, which may blame their lines.
    """

    def __init__(
        self,
        comparisons: Sequence[Comparison],
        origins: Origins,
        for_diagnosis: bool = False,
    ) -> None:
        self._source_of, self._for_diagnosis = functools.cache(origins.source_of), for_diagnosis
        self._origins = origins
        # The comparisons in which a side may have been computed by NumPy, unseen.
        self._unseen = sum(
            1 << n for n, x in enumerate(comparisons) if not all(map(is_computed, x.leaves[0].sides))
        )
        self._roots: dict[Value, Readers] = collections.defaultdict(Readers)
        for number, comparison in enumerate(comparisons):
            for leaf in comparison.leaves:
                for side, readers in zip(
                    leaf.sides, (Readers(1 << number, 0), Readers(0, 1 << number)), strict=True
                ):
                    for value in side.origin.values if side.origin else ():
                        self._roots[value] |= readers
        whole = found = self._slice(np.inf, np.inf)
        if len(whole.calls) > _MOST_CALLS or sum(map(_size, whole.calls)) > _MOST_EQUATIONS:
            found = self._slice(_CALLS_OF_AN_END, _EQUATIONS_OF_AN_END)
        self._all_calls, self._calls, self.cut_short = whole.calls, list(found.calls)[::-1], found.cut_short
        self._constants = [value for value in found.inputs if _is_number(value)]
        self.gaps = [(_gap(value), readers) for value, readers in found.inputs.items() if _gap(value)]
        # Inputs that are equal are one, as when both sides are given the same NumPy array.
        self._equal: dict[Hashable, list[Value]] = collections.defaultdict(list)
        for value in sorted(found.inputs, key=lambda x: x.serial):
            if not (_is_number(value) or _gap(value)):
                self._equal[_content(value)].append(value)
        self.inputs = [values[0].argument() for values in self._equal.values()]
        self._readers = [
            functools.reduce(Readers.__or__, map(found.inputs.__getitem__, x)) for x in self._equal.values()
        ]
        self.x64 = any(call.x64 for call in self._calls) or any(
            is_concrete(x) and x.dtype in (np.float64, np.complex128) for x in self.inputs
        )

    def own_inputs(self, side: int) -> list[int]:
        """List the positions of the inputs that only one side reads, in JAX or in NumPy."""
        inputs = enumerate(zip(self._equal.values(), self._readers, strict=True))
        return [
            i
            for i, (values, readers) in inputs
            if not (readers[1 - side] or any(map(self._origins.went_to_numpy, values)))
        ]

    def repeats(self, side: int) -> int:
        """Count how often one side, and not the other, made its commonest call, as a loop makes a step."""
        calls = (x.run for x, readers in self._all_calls.items() if readers[side] and not readers[1 - side])
        return max(
            collections.Counter(x.place for x in calls if isinstance(x, EagerCall)).values(), default=0
        )

    def function(self, sides: Sequence[Operand]) -> Callable[..., list[Any]]:
        """Return a function from the `inputs` to the values of some sides."""
        calls = self._calls_behind(value for side in sides if side.origin for value in side.origin.values)
        own = set() if self._for_diagnosis else {*self.own_inputs(0), *self.own_inputs(1)}

        def replay(*inputs: Any) -> list[Any]:
            known: dict[Any, Any] = {value: value.data for value in self._constants}
            for position, (values, x) in enumerate(zip(self._equal.values(), inputs, strict=True)):
                # The other side may hold this input in more digits.
                is_rounded = position in own and values[0].is_float
                known.update(dict.fromkeys(values, checkpoint_name(x, NARROWED) if is_rounded else x))

            def read(value: Value) -> Any:
                value = self._source_of(value)
                return known[value] if value in known else known[value.call][value.position]

            for number, call in enumerate(calls):
                with (
                    contextlib.nullcontext()
                    if self._for_diagnosis
                    else jax.named_scope(f"{CALL_SCOPE}{number}")
                ):
                    known[call] = call.run(list(map(read, call.operands)))
            return [_assemble(side, read) for side in sides]

        return replay

    def _calls_behind(self, values: Iterable[Value]) -> list[Call]:
        inputs = {value for values in self._equal.values() for value in values}
        needed = {x.call for x in map(self._source_of, values) if x not in inputs}
        for call in self._calls[::-1]:
            if call in needed:
                needed.update(x.call for x in map(self._source_of, call.operands) if x not in inputs)
        return [call for call in self._calls if call in needed]

    def _slice(self, most_calls: float, most_equations: float) -> _Slice:
        """Walk back from the roots, the latest call first, so that each value's readers are known in time."""
        found, pending = _Slice(), list[tuple[int, Call]]()
        wanted: dict[Call, dict[Value, Readers]] = {}

        def read(value: Value, readers: Readers) -> None:
            if (value := self._source_of(value)).call is None:
                found.inputs[value] = found.inputs.get(value, Readers()) | readers
                return
            if value.call not in wanted:
                heapq.heappush(pending, (-value.call.serial, value.call))
            results = wanted.setdefault(value.call, {})
            results[value] = results.get(value, Readers()) | readers

        for value, readers in self._roots.items():
            read(value, readers)
        while pending:
            call, needs = heapq.heappop(pending)[1], Readers()
            for value, readers in wanted[call].items():
                is_input = self._is_input(value, readers)
                if value.is_readable and (is_input or most_calls <= 0 or most_equations <= 0):
                    found.inputs[value] = readers
                    found.cut_short |= Readers() if is_input else readers
                else:
                    needs |= readers
            if any(needs):
                found.calls[call] = needs
                most_calls, most_equations = most_calls - 1, most_equations - _size(call)
                for operand in call.operands:
                    read(operand, needs)
        for value, readers in found.inputs.items():
            found.cut_short |= (
                readers if value.is_forgotten and readers.actual != readers.expected else Readers()
            )
        return found

    def _is_input(self, value: Value, readers: Readers) -> bool:
        if readers.actual == readers.expected:
            return True
        if value in self._roots:
            return False
        if not (readers.actual | readers.expected) & ~self._unseen and self._origins.went_to_numpy(value):
            return True
        is_key = not isinstance(getattr(value.data, "dtype", None), np.dtype)
        return is_key or _is_draw(value) or not (value.is_float or self._for_diagnosis)


def _assemble(side: Operand, read: Callable[[Value], Any]) -> Any:
    assert side.origin is not None
    parts, index = [jnp.asarray(read(value)) for value in side.origin.values], side.origin.index
    if index is None:
        return parts[0].reshape(side.values.shape)
    return jnp.concatenate([x.ravel() for x in parts])[index.reshape(side.values.shape)]


def _size(call: Call) -> int:
    return call.run.size if isinstance(call.run, EagerCall) else 1


def _is_draw(value: Value) -> bool:
    """Return whether a value is the result of one of `jax.random`'s samplers, which are jitted."""
    run = value.call and value.call.run
    if not (value.call and isinstance(run, EagerCall) and run.name.startswith("_")):
        return False
    return hasattr(jax.random, run.name[1:]) and all(
        x.size == 1 or not x.is_float for x in value.call.operands
    )


def _is_number(value: Value) -> bool:
    """Return whether a value is a scalar that Python gave, which is written into the program as it was."""
    return not (
        value.call
        or value.gap
        or is_concrete(value.data)
        or isinstance(value.data, Keys)
        or np.ndim(value.data)
    )


def _gap(value: Value) -> str:
    return value.gap or ("" if value.is_readable else "an array behind it was deleted")


def _content(value: Value) -> Hashable:
    host = value.data if isinstance(value.data, Keys) else copy_to_host(value.data)
    array = host.data if isinstance(host, Keys) else host
    return isinstance(host, Keys), array.dtype, array.shape, hash(array.tobytes())
