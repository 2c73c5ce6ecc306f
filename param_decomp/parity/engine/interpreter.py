"""The one interpreter: the loop over a block's operations. A `Runner` says how each is carried out."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

import jax

from ..programs.program import Block, Op, Var
from .host import default_device

Value = TypeVar("Value")


class Runner(Protocol[Value]):
    """Carries out operations. `compiled` traces a whole program, and `stepwise` runs one at a time."""

    def literal(self, var: Var) -> Value: ...

    def operation(self, op: Op, operands: list[Value]) -> Sequence[Value]: ...

    def control(
        self, op: Op, operands: list[Value], interpreter: "Interpreter[Value]"
    ) -> Sequence[Value]: ...


class Interpreter(Generic[Value]):
    """Holds the values of one run, each for as long as something will read it."""

    def __init__(self, runner: Runner[Value]) -> None:
        self._runner = runner
        self._values: dict[Var, Value] = {}

    def run(self, block: Block, inputs: Sequence[Value]) -> list[Value]:
        """Run a block and return its outputs."""
        self._values.update(zip(block.inputs, inputs, strict=True))
        for op in block.ops:
            operands = [self.read(var) for var in op.inputs]
            results = (
                self._runner.control(op, operands, self)
                if op.bodies
                else self._runner.operation(op, operands)
            )
            self._values.update(zip(op.outputs, results, strict=True))
            for var in block.last_reads[op]:
                del self._values[var]
        return [self.read(var) for var in block.outputs]

    def read(self, var: Var) -> Value:
        if var.literal is not None and var not in self._values:
            self._values[var] = self._runner.literal(var)
        return self._values[var]


def branch_for_platform(op: Op, platform: str | None = None) -> Block | None:
    """Return the branch of `lax.platform_dependent` for a platform, by default this one.

    The other branches may not compile here.
    """
    backend = platform or default_device().platform.replace("gpu", "cuda")
    branches = zip(op.params["platforms"] or (), op.bodies, strict=False)
    return next((branch for names, branch in branches if names is None or backend in names), None)


@contextlib.contextmanager
def engine_settings(x64: bool, host: Any = None) -> Iterator[None]:
    """Turn off JAX's strict modes, which a suite sets for the user's code and which ours would trip.

    With a `host`, that device does the work.
    """
    with (
        jax.default_device(host) if host else contextlib.nullcontext(),
        jax.enable_x64(x64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
    ):
        yield
