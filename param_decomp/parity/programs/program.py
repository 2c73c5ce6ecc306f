"""Our own form of a computation. It is the same for every version of JAX, and holds no jaxpr."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ..comparison.trees import Path
from . import moves
from .source import Source

# A while loop's trips are not known before it runs, so estimates of its cost guess this many.
_LIKELY_TRIPS = 30


class Primitive(Protocol):
    """What carries out an operation. Equal primitives give equal results."""

    def __hash__(self) -> int: ...

    def __call__(self, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]: ...

    def context(self) -> AbstractContextManager[Any]:
        """Return the settings under which the operation was traced, such as its mesh."""


@dataclasses.dataclass(eq=False)
class Var:
    """One value of a program. `literal` is the value itself, if that is written into the program.

    `type` tells values apart beyond their dtype and shape, as by their sharding.
    """

    dtype: Any
    shape: tuple[int, ...]
    type: Hashable
    literal: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where in a PyTorch model an operation comes from. `operation` is PyTorch's, and may be a fused one."""

    stack: tuple[Source, ...]
    module: str  # Its path, such as "encoder.layer.3.attention".
    operation: str
    is_backward: bool


@dataclasses.dataclass(eq=False)
class Op:
    """One operation. The `bodies` of control flow may read any variable of the blocks around them.

    | name      | inputs         | bodies                                  | params                          |
    | scan      | carry, then xs | (carry, x) -> (carry, y)                | length, reverse                 |
    | while     | carry          | carry -> predicate, then carry -> carry |                                 |
    | cond      | index          | () -> outputs, for each branch          | platforms, for each branch      |
    | shard_map | operands       | shards -> shards                        | those of `jax.shard_map`        |

    Any other operation has JAX's name and parameters. `hidden` are programs that it calls in some way of
    its own, such as the combiner of a `lax.reduce`.
    """

    name: str
    params: Mapping[str, Any]
    inputs: list[Var]
    outputs: list[Var]
    primitive: Primitive
    find_stack: Callable[[], list[Source]]
    scope: str  # The `jax.named_scope`s and transformations around it.
    bodies: tuple["Block", ...] = ()
    carried: int = 0
    hidden: tuple["Block", ...] = ()
    origin: Origin | None = None
    # Gives the line of a library such as optax that made it, if the user's own code did not.
    find_library_line: Callable[[], Source | None] = lambda: None

    @functools.cached_property
    def reads(self) -> list[Var]:
        """Return the inputs, and the variables that the bodies read from outside."""
        return [*self.inputs, *(var for body in self.bodies for var in body.free)]

    @functools.cached_property
    def stack(self) -> list[Source]:
        """Return the user's lines that led here, innermost first."""
        return list(self.origin.stack) if self.origin else self.find_stack()

    @property
    def source(self) -> Source | None:
        return self.stack[0] if self.stack else None

    @property
    def is_backward(self) -> bool:
        """Return whether the operation belongs to a backward pass."""
        return self.origin.is_backward if self.origin else "transpose(" in self.scope

    @property
    def likely_trips(self) -> int:
        """Return how often the bodies run. For a while loop this is a guess."""
        if self.name == "scan":
            return int(self.params["length"])
        return _LIKELY_TRIPS if self.name == "while" else 1

    @functools.cached_property
    def signature(self) -> Hashable:
        """Return a key that is equal for operations that do the same to operands of the same types."""
        types = tuple(var.type for var in self.inputs)
        try:
            return self.name, self.primitive, frozenset(self.params.items()), types
        except TypeError:  # A parameter cannot be hashed, so the operation is like no other.
            return self


@dataclasses.dataclass(eq=False)
class Block:
    """A straight run of operations."""

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]

    @functools.cached_property
    def free(self) -> list[Var]:
        """Return the variables that this block reads from the blocks around it."""
        own = {*self.inputs, *(var for op in self.ops for var in op.outputs)}
        read = dict.fromkeys([*(var for op in self.ops for var in op.reads), *self.outputs])
        return [var for var in read if var not in own and var.literal is None]

    @functools.cached_property
    def last_reads(self) -> dict[Op, list[Var]]:
        """Return, for each operation, the block's own results that nothing needs after it."""
        last = {var: op for op in self.ops for var in op.outputs}
        last |= {var: op for op in self.ops for var in op.reads if var in last}
        done: dict[Op, list[Var]] = {op: [] for op in self.ops}
        for var in last.keys() - set(self.outputs):
            done[last[var]].append(var)
        return done

    @functools.cached_property
    def signature(self) -> Hashable:
        """Return a key that is equal for blocks that compute one function, so that they compile once."""
        numbers: dict[Var, int] = {}

        def describe(some: list[Var]) -> Hashable:
            return tuple(
                (var.type, numbers.setdefault(var, len(numbers)))
                if var.literal is None or var in numbers
                else (var.type, np.asarray(var.literal).tobytes())
                for var in some
            )

        def signature_of(block: Block) -> Hashable:
            numbers.update({var: len(numbers) + i for i, var in enumerate(block.inputs)})
            inputs = describe(block.inputs)
            ops = tuple(
                (
                    op.signature,
                    op.carried,
                    describe(op.inputs),
                    *map(signature_of, op.bodies),
                    describe(op.outputs),
                )
                for op in block.ops
            )
            return inputs, ops, describe(block.outputs)

        return signature_of(self)

    def walk(self) -> Iterator[Op]:
        """Yield every operation in program order, those inside control flow too."""
        for op in self.ops:
            yield op
            for body in op.bodies:
                yield from body.walk()


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A block with the values of its inputs, and the path and name of each output.

    The first `arguments` inputs are the function's own, and the rest are constants that it closes over.
    """

    block: Block
    inputs: list[Any]
    arguments: int
    names: dict[Path, str]
    x64: bool
    unroll: Callable[[bool], "Program"] | None = None
    masks: tuple[np.ndarray, ...] = ()  # Those of `where=`, which the block applies to its outputs.
    weights: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Of its PyTorch models.
    # The half-precision kernels whose place a function of `register_rule` has taken.
    replaced_kernels: tuple[str, ...] = ()
    # The path of each of the function's own inputs, among its arguments.
    argument_paths: tuple[Path, ...] = ()
    # The names of the operations whose place a function that defines them has taken.
    defined: frozenset[str] = frozenset()

    @functools.cached_property
    def computed_paths(self) -> set[Path]:
        """Return the paths of the outputs that the program computes.

        Any other output is only a copy of a constant, which was computed before the trace.
        """
        copies = set(self.block.inputs[self.arguments :])
        for op in self.block.ops:
            if op.name in moves.COPIES | moves.CASTS and copies.issuperset(op.inputs):
                copies.update(op.outputs)
        outputs = zip(self.names, self.block.outputs, strict=True)
        return {path for path, var in outputs if var not in copies and var.literal is None}

    @functools.cached_property
    def unrolled(self) -> "Program":
        """Return the program with every call of a jitted function in its own place, as the user wrote it."""
        return self.unroll(False) if self.unroll else self

    @functools.cached_property
    def with_unused(self) -> "Program":
        """Return it unrolled, and with the results that nothing reads. Leaving one out is a common slip."""
        return self.unroll(True) if self.unroll else self
