"""A `Tape`: the operations of one PyTorch call, which JAX can trace in that call's place.

A tape holds one path through the Python code, so it is good only for the inputs that it was recorded on.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..program import Origin

Values = dict["Slot", Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Slot:
    """One tensor's value at one time. It has a `constant` if no operation of the tape makes it."""

    shape: tuple[int, ...]
    stored_dtype: np.dtype
    is_computed: bool = False  # From the floats that the call was given, so that it has rounding errors.
    constant: np.ndarray | None = None
    exceeds_32_bits: bool = False

    @property
    def is_split(self) -> bool:
        """Return whether JAX holds each integer as two halves, on a further axis, for PyTorch to read."""
        return self.exceeds_32_bits and self.dtype != self.stored_dtype

    @property
    def jax_shape(self) -> tuple[int, ...]:
        return (*self.shape, 2) if self.is_split else self.shape

    @property
    def dtype(self) -> np.dtype:
        """Return JAX's dtype for this slot, which has 32 bits at most unless x64 is on."""
        return jax.dtypes.canonicalize_dtype(self.stored_dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Instruction:
    """One operation. `arguments` are its positional ones and its keywords, with a `Slot` for each tensor.

    `in_jax` takes the first result's slot and then the arguments. It may raise `NotImplementedError`, or
    give None for some results. Those come from `in_pytorch`, which takes and returns NumPy arrays.
    """

    name: str
    arguments: tuple[Sequence[Any], Mapping[str, Any]]
    results: list[Slot]
    origin: Origin
    in_jax: Callable[..., Any] | None = None
    in_pytorch: Callable[..., list[np.ndarray]] | None = None

    @property
    def reads(self) -> list[Slot]:
        return [leaf for leaf in jax.tree.leaves(self.arguments) if isinstance(leaf, Slot)]


@dataclasses.dataclass
class TapePass:
    """A forward or a backward pass. An input or output is None where there is no gradient."""

    inputs: list[Slot | None] = dataclasses.field(default_factory=list)
    instructions: list[Instruction] = dataclasses.field(default_factory=list)
    outputs: list[Slot | None] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Tape:
    """The passes of one PyTorch call.

    `assemble` puts the forward pass's outputs into the containers that the call returned.
    """

    forward: TapePass = dataclasses.field(default_factory=TapePass)
    backward: TapePass | None = None
    assemble: Callable[[Sequence[Any]], Any] = list
    weights: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


class Replay:
    """Runs a tape as JAX operations. `scope` gives the `jax.named_scope` that identifies an instruction."""

    def __init__(self, tape: Tape, scope: Callable[[Instruction], str]) -> None:
        self.assemble, self._tape, self._scope = tape.assemble, tape, scope
        self.has_backward = tape.backward is not None
        self._saved: list[Slot] = []

    def forward(self, arrays: Sequence[Any], differentiated: Sequence[bool]) -> tuple[list[Any], list[Any]]:
        """Return the outputs, and the values that the backward pass needs."""
        values: Values = {}
        outputs = self._run(self._tape.forward, arrays, values)
        if any(differentiated) and (backward := self._tape.backward):
            needed = (*(slot for each in backward.instructions for slot in each.reads), *backward.outputs)
            self._saved = [slot for slot in dict.fromkeys(needed) if slot and slot in values]
        return outputs, [values[slot] for slot in self._saved]

    def backward(self, saved: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        assert self._tape.backward is not None
        return self._run(
            self._tape.backward, cotangents, dict(zip(self._saved, map(jnp.asarray, saved), strict=True))
        )

    def _run(self, tape_pass: TapePass, inputs: Sequence[Any], values: Values) -> list[Any]:
        for slot, value in zip(tape_pass.inputs, inputs, strict=True):
            if slot is not None:
                values[slot] = jnp.zeros(slot.shape, slot.dtype) if value is None else jnp.asarray(value)

        def read(slot: Any) -> Any:
            if isinstance(slot, Slot) and slot not in values:
                assert slot.constant is not None
                host = _split(slot.constant) if slot.is_split else slot.constant
                constant = jnp.asarray(host.astype(slot.dtype, copy=False))
                values[slot] = jnp.broadcast_to(constant, slot.jax_shape)
            return values[slot] if isinstance(slot, Slot) else slot

        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            for instruction in _live_instructions(tape_pass, self._tape):
                with jax.named_scope(self._scope(instruction)):
                    values.update(zip(instruction.results, _results(instruction, read), strict=True))
            return [read(slot) for slot in tape_pass.outputs]


def _live_instructions(tape_pass: TapePass, tape: Tape) -> list[Instruction]:
    """Return the instructions that an output depends on.

    A model often computes more than is returned, and tracing that would only take time.
    """
    live = {slot for part in (tape.forward, tape.backward) if part for slot in part.outputs}
    later = tape.backward.instructions if tape.backward else []
    kept = set()
    for instruction in reversed([*tape.forward.instructions, *later]):
        if not live.isdisjoint(instruction.results):
            live.update(instruction.reads)
            kept.add(instruction)
    return [instruction for instruction in tape_pass.instructions if instruction in kept]


def _results(instruction: Instruction, read: Callable[[Any], Any]) -> list[Any]:
    slots = instruction.results
    if not any(math.prod(slot.shape) for slot in slots):
        return [jnp.zeros(slot.shape, slot.dtype) for slot in slots]
    results: list[Any] = [None] * len(slots)
    if instruction.in_jax and not any(slot.is_split for slot in (*instruction.reads, *slots)):
        args, keywords = jax.tree.map(read, instruction.arguments)
        with contextlib.suppress(NotImplementedError, OverflowError):  # From a Python integer past 32 bits.
            made = instruction.in_jax(slots[0], *args, **keywords)
            results = list(made) if isinstance(made, list | tuple) else [made]
    if any(result is None for result in results):
        called = _call_pytorch(instruction, list(map(read, instruction.reads)))
        results = [other if result is None else result for result, other in zip(results, called, strict=True)]
    pairs = zip(results, slots, strict=True)
    return [jnp.asarray(result).astype(slot.dtype).reshape(slot.jax_shape) for result, slot in pairs]


def _call_pytorch(instruction: Instruction, operands: list[Any]) -> list[Any]:
    """Run an instruction in PyTorch, through a callback.

    Half precision goes there and back in float32, so that the rest of the program can still run wider.
    """
    if (function := instruction.in_pytorch) is None:
        raise NotImplementedError("it rearranges integers that do not fit 32 bits, and jax_enable_x64 is off")
    types = [jax.ShapeDtypeStruct(x.jax_shape, at_least_float32(x.dtype)) for x in instruction.results]
    # The callback may run in a thread where x64 is set otherwise.
    split_reads, split_results = ([x.is_split for x in xs] for xs in (instruction.reads, instruction.results))

    def call(*arrays: Any) -> list[np.ndarray]:
        whole = (_join(x) if is_split else x for x, is_split in zip(arrays, split_reads, strict=True))
        results = zip(function(*whole), split_results, types, strict=True)
        return [(_split(x) if is_split else x).astype(kind.dtype) for x, is_split, kind in results]

    return list(jax.pure_callback(call, types, *(x.astype(at_least_float32(x.dtype)) for x in operands)))


def _split(integers: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(integers[..., None]).view(np.int32)


def _join(halves: Any) -> np.ndarray:
    return np.ascontiguousarray(halves).view(np.int64)[..., 0]


def at_least_float32(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which PyTorch's kernels compute. Half precision is only stored."""
    return np.dtype(np.float32) if dtype in (np.float16, jnp.bfloat16) else dtype
