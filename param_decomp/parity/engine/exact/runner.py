"""The runner of the exact arithmetic. What no argument affects is computed in floats, as a constant."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ...programs.program import Block, Op, Program, Var
from ...progress import advance
from ..arithmetic import PLAIN
from ..host import default_device
from ..interpreter import Interpreter, branch_for_platform, engine_settings
from ..numpy_ops import NUMPY_OPS, numpy_op_for
from ..rules.rule import Kind
from ..rules.table import RULES, kind_of, rule_of
from ..stepwise import RunValue, StepwiseRunner
from . import algebra, indexing, reductions
from .factoring import Factoring
from .terms import Obstacle, Oracle, whole
from .values import Exact, ExactStep, constant, is_real, merge

# Python's share of one operation takes as long as the arithmetic on this many residues.
OPERATION_WORK = 2000
# BLAS multiplies this many pairs of residues, limb by limb, in the time that NumPy takes for one.
_PRODUCTS_PER_RESIDUE = 30
# An array of this many elements takes 100 MB in three lanes, and a product holds several.
_LARGEST_ARRAY = 2**22
# A float32 constant that rounding has moved by more than this share is taken as the program computes it.
# That of 1 - 0.999 is 1.3e-5.
_MOST_CANCELLED = 1e-4
_TOO_LARGE = "the programs are too large; smaller shapes may be proved"
# Their results are whatever lay in memory.
_UNDEFINED = ("empty", "empty2")
_SUMS = ("add", "sub", "cumsum")
_MOVES = (
    algebra.identity,
    indexing.move,
    indexing.tile,
    indexing.move_window,
    indexing.gather,
    algebra.select,
)
_RATIONAL = (
    *(algebra.add, algebra.subtract, algebra.negate, algebra.multiply, algebra.divide),
    *(algebra.square, algebra.integer_power, reductions.total, reductions.matrix_product),
)

Watch = Callable[[Op, list[Exact]], None]


@dataclasses.dataclass(frozen=True)
class Identities:
    """The choices that a run has. Each is sound either way, and proves some pairs that the other does not."""

    # Whether arithmetic on constants is rounded once to their dtype, as it is when Python does it.
    rounds_constants: bool = False
    # Whether the exponential of every sum is a product. It then matters how the terms were grouped.
    splits_exponentials: bool = False
    # Whether a quotient is an unknown function. That keeps degrees low, as over several steps of Adam.
    hides_quotients: bool = False
    # Whether factors come out of roots and denominators, and to which side a tie of a clipped norm then goes.
    factors: bool = False
    tie: bool = False


class ExactRunner:
    """A `Runner` on residues. Programs that it runs share their unknowns, and a budget of `work`.

    `watch` sees each operation that an argument affects.
    """

    def __init__(self, oracle: Oracle, work: float, identities: Identities) -> None:
        self.oracle, self.work, self.identities = oracle, work, identities
        self._depth, self._platform = 0, default_device().platform.replace("gpu", "cuda")
        self.watch: Watch = lambda op, operands: None
        self._floats = StepwiseRunner(PLAIN, use_numpy=True)
        self._factoring: Factoring | None = None

    def run(self, program: Program) -> list[Exact]:
        """Run a program on unknown arguments, which are told apart by their paths. Raises `Obstacle`."""
        variables, count = program.block.inputs, program.arguments
        self._depth = 0
        self._factoring = Factoring(self.oracle, self.identities.tie) if self.identities.factors else None
        self._spend(variables)
        with engine_settings(program.x64, jax.devices("cpu")[0]), np.errstate(all="ignore"):
            self._floats.platform = "cpu"
            arguments = [
                Exact(self.oracle.array(("argument", path, var.dtype), var.shape))
                for path, var in zip(program.argument_paths, variables[:count], strict=True)
            ]
            held = map(self.constant, variables[count:], program.inputs[count:])
            return Interpreter(self).run(program.block, [*arguments, *held])

    def require_affordable(self, *programs: Program) -> None:
        """Raise `Obstacle` at once if the programs would surely use up the work before they end."""
        if self.oracle.lanes * sum(_least_elements(x.block) for x in programs) > self.work:
            raise Obstacle(_TOO_LARGE)

    def literal(self, var: Var) -> Exact:
        return self.constant(var, var.literal)

    def constant(self, var: Var, value: Any) -> Exact:
        if isinstance(var.dtype, np.dtype):
            return constant(np.asarray(value, var.dtype), self.oracle)
        words = np.moveaxis(np.asarray(jax.random.key_data(value)), -1, 0)
        return Exact(self.oracle.elementwise(("key", var.dtype), *map(whole, words)))

    def _spend(self, variables: list[Var]) -> None:
        advance()
        self.work -= OPERATION_WORK + self.oracle.lanes * sum(var.size for var in variables)
        if self.work < 0 or any(var.size > _LARGEST_ARRAY for var in variables):
            raise Obstacle(_TOO_LARGE)

    def operation(self, op: Op, operands: list[Exact]) -> Sequence[Exact]:
        _require_rule(op)
        self.work -= self.oracle.lanes * _inner_work(op, operands)
        self._spend([*op.inputs, *op.outputs])
        step = ExactStep(op, operands, self.oracle, _numpy_function(op))
        if op.name in _UNDEFINED:
            return step.unknown_arrays(object())
        is_plain = all(isinstance(var.dtype, np.dtype) for var in op.outputs)
        if is_plain and all(x.known is not None for x in operands):
            values = self._fold(step)
            return (
                [self._factoring.result_on_constants(step, x) for x in values] if self._factoring else values
            )
        self.watch(op, operands)
        if self.identities.splits_exponentials and op.name in _SUMS and is_real(op.outputs[0].dtype):
            step = dataclasses.replace(step, operands=[algebra.as_factor(x, self.oracle) for x in operands])
        if self.identities.hides_quotients and op.name == "div" and operands[1].known is None:
            return [_complete(step.unknown_elements()[0], step.shape)]
        if self._factoring is None or len(op.outputs) != 1:
            return _apply(step)
        factored = self._factoring.result(step)
        result = _complete(factored, step.shape) if factored else _apply(step)[0]
        self._factoring.remember(step, result)
        return [result]

    def _fold(self, step: ExactStep) -> Sequence[Exact]:
        """Compute an operation on constants."""
        op, method = step.op, rule_of(step.op).exact
        moved = _apply(step) if method in _MOVES else []
        if moved and all(x.known is not None for x in moved):
            return moved
        results = self._in_floats(op, [x.known for x in step.operands])
        floats = [var.dtype for var in (*op.inputs, *op.outputs) if is_real(var.dtype)]
        values = [constant(result, self.oracle) for result in results]
        if not floats or any(dtype.itemsize < 4 for dtype in floats):
            return values
        if kind_of(op) in (Kind.DECISION, Kind.QUANTISER):
            self._require_same_decision(step, results)
            return values
        if any(dtype != floats[0] for dtype in floats) or not is_real(op.outputs[0].dtype):
            return values
        if floats[0] == np.float32 and numpy_op_for(op) and op.inputs and len(results) == 1:
            # In float64, a constant is rounded once however it was written.
            arrays: list[Any] = [x.known if x.wide is None else x.wide for x in step.operands]
            wide = np.asarray(step.numpy(*(x[None] for x in arrays))[0, ...], np.float64)
            is_near = np.isclose(wide, results[0], rtol=_MOST_CANCELLED, atol=0)
            wide = np.where(is_near, wide, results[0])
            rounded = constant(wide.astype(np.float32), self.oracle)
            values = [dataclasses.replace(rounded, known=results[0], wide=wide)]
            if not is_near.all():
                return values
        is_finite = all(map(algebra.is_finite, (*step.operands, *values)))
        if method in _RATIONAL and is_finite and not self.identities.rounds_constants:
            return [dataclasses.replace(values[0], terms=_apply(step)[0].terms)]
        return values

    def _in_floats(self, op: Op, arrays: list[Any]) -> list[np.ndarray]:
        results = self._floats.operation(op, [RunValue(x[None], None) for x in arrays])
        return [np.asarray(x.value, var.dtype) for x, var in zip(results, op.outputs, strict=True)]

    def _require_same_decision(self, step: ExactStep, results: list[np.ndarray]) -> None:
        arrays = [
            x.known if x.wide is None else x.wide.astype(var.dtype)
            for x, var in zip(step.operands, step.op.inputs, strict=True)
        ]
        for one, other in zip(results, self._in_floats(step.op, arrays), strict=True):
            if not np.allclose(one, other, rtol=1e-5 * is_real(one.dtype), atol=0, equal_nan=True):
                raise Obstacle(f"rounding settles a decision between constants{place_of(step.op)}")

    def control(self, op: Op, operands: list[Exact], interpreter: Interpreter[Exact]) -> Sequence[Exact]:
        if op.name == "scan":
            return self._scan(op, operands, interpreter)
        if op.name == "cond":
            return self._cond(op, operands, interpreter)
        if op.name == "while":
            return self._while(op, operands, interpreter)
        raise Obstacle(f"it cannot follow {op.name}{place_of(op)}")

    def _scan(self, op: Op, operands: list[Exact], interpreter: Interpreter[Exact]) -> Sequence[Exact]:
        carry, rows, order = operands[: op.carried], [], -1 if op.params["reverse"] else 1
        for number in range(op.params["length"])[::order]:
            self._spend([])
            row = functools.partial(np.take, indices=number, axis=1)
            results = interpreter.run(op.bodies[0], [*carry, *(x.map(row) for x in operands[op.carried :])])
            carry = results[: op.carried]
            rows.append(results[op.carried :])
        self._spend(op.outputs)
        if not rows:
            return [*carry, *(Exact(whole(np.zeros(var.shape, int))) for var in op.outputs[op.carried :])]
        stack = lambda *arrays: np.stack(np.broadcast_arrays(*arrays), 1)
        return [*carry, *(merge(stack, column) for column in zip(*rows[::order], strict=True))]

    def _cond(self, op: Op, operands: list[Exact], interpreter: Interpreter[Exact]) -> Sequence[Exact]:
        """Run the branch that is taken, or if that is unknown run all, and choose among their results."""
        (index,), last = operands, len(op.bodies) - 1
        if branch := branch_for_platform(op, self._platform):
            return interpreter.run(branch, [])
        if index.known is not None:
            return interpreter.run(op.bodies[int(np.clip(index.known, 0, last))], [])
        results = interpreter.run(op.bodies[0], [])
        for number, body in enumerate(op.bodies[1:], 1):
            is_taken = index.terms
            if last != 1 or index.span[0] < 0 or index.span[1] > 1:
                is_taken = self.oracle.elementwise(("branch", number, last), index.terms)
            results = [
                algebra.choose(
                    is_taken.map(functools.partial(_broadcast, var.shape)),
                    new,
                    old,
                    is_real(var.dtype),
                    self.oracle,
                )
                for var, new, old in zip(op.outputs, interpreter.run(body, []), results, strict=True)
            ]
        return [_complete(x, var.shape) for x, var in zip(results, op.outputs, strict=True)]

    def _while(self, op: Op, operands: list[Exact], interpreter: Interpreter[Exact]) -> Sequence[Exact]:
        """Unroll a loop while its trips are known.

        The rest is an unknown function of its state, and of what one trip makes of any state.
        """
        test, body = op.bodies
        while (active := interpreter.run(test, operands)[0].known) is not None:
            if not active.any():
                return operands
            if not active.all():
                break
            self._spend([])
            operands = interpreter.run(body, operands)
        # A loop inside this one may read its state, and so needs other unknowns for its own.
        self._depth += 1
        types = tuple(var.dtype for var in op.outputs)
        state = [
            Exact(self.oracle.array(("state", self._depth, number, var.dtype), var.shape))
            for number, var in enumerate(op.outputs)
        ]
        trip = [*interpreter.run(test, state), *interpreter.run(body, state)]
        self._depth -= 1
        step = ExactStep(op, [*operands, *trip], self.oracle, _numpy_function(op))
        return step.unknown_arrays(("while", self._depth, types))


def place_of(op: Op) -> str:
    """Return " at file:line", or nothing for an operation without a line."""
    source = op.source or op.find_library_line()
    return f" at {source.position}" if source else ""


def _require_rule(op: Op) -> None:
    """Refuse an operation that may not be a function of its name, parameters and operands alone."""
    if op.origin:
        raise Obstacle("a PyTorch model is recorded on one input, and may run other code on another")
    calls_own_code = op.hidden and (op.name == "scatter" or not op.name.startswith("scatter"))
    if not op.bodies and (op.name not in RULES or RULES[op.name].kind is Kind.UNKNOWN or calls_own_code):
        raise Obstacle(f"it cannot see what {op.name} computes{place_of(op)}")


def _least_elements(block: Block) -> int:
    """Count the elements that a run reads and writes, but for those in branches and while loops."""
    plain = sum(var.size for op in block.ops if not op.bodies for var in (*op.inputs, *op.outputs))
    scans = (op for op in block.ops if op.name == "scan")
    return plain + sum(int(op.params["length"]) * _least_elements(op.bodies[0]) for op in scans)


def _inner_work(op: Op, operands: list[Exact]) -> float:
    """Estimate the work of an operation that does more than visit each element."""
    sizes = [var.size for var in (*op.inputs, *op.outputs)]
    if rule_of(op).on_matrix_unit:
        return math.sqrt(math.prod(sizes)) / _PRODUCTS_PER_RESIDUE
    if rule_of(op).exact in (indexing.gather, indexing.scatter_add) and operands[1].known is None:
        return min(sizes[0] * sizes[1], indexing.MOST_WORK)
    return 0


def _numpy_function(op: Op) -> Callable[..., Any]:
    return lambda *arrays: NUMPY_OPS[op.name](op, *arrays)


def _apply(step: ExactStep) -> list[Exact]:
    method, op = rule_of(step.op).exact, step.op
    variables = (*op.inputs, *op.outputs)
    # Arithmetic on float8 and the like is a quantiser's, and rounds on purpose.
    is_tiny = any(is_real(var.dtype) and var.dtype.itemsize == 1 for var in variables)
    # A product may be asked for in another dtype than its operands have.
    is_mixed = op.params.get("out_dtype") is not None
    if method is None or not all(var.size for var in op.outputs):
        return step.unknown_arrays()
    if method not in (*_MOVES, algebra.cast) and (is_tiny or is_mixed):
        return step.unknown_arrays()
    return [_complete(x, var.shape) for x, var in zip(method(step), op.outputs, strict=True)]


def _broadcast(shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    if x.shape[1:] == shape:
        return x
    return np.broadcast_to(x.reshape(x.shape + (1,) * (1 + len(shape) - x.ndim)), (len(x), *shape))


def _complete(value: Exact, shape: tuple[int, ...]) -> Exact:
    """Broadcast each part of a result to its full shape."""
    parts = (value.terms, value.masked, *(value.shift or ()), *(value.scale or ()), *(value.offset or ()))
    arrays = (value.known, value.wide)
    if all(x is None or x.shape == shape for x in (*parts, *arrays)):
        return value
    return value.map(functools.partial(_broadcast, shape))
