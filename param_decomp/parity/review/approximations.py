"""Recognising the tests that are meant to be approximate, whose two sides need not agree within rounding."""

import ast
import collections
import re
from collections.abc import Hashable, Iterator

import jax
import numpy as np

from ..comparison.host import rms, rms_distance
from ..comparison.tolerances import is_inexact
from ..engine.arithmetic import PLAIN
from ..engine.rules.rule import Kind
from ..engine.rules.table import kind_of
from ..engine.stepwise import SeenValue, run_stepwise
from ..noise.samples import Sampler
from ..noise.wide import cancellations
from ..programs.edits import set_constants
from ..programs.program import Block, Op, Program
from .comparisons import Comparison
from .history import copy_to_host
from .literals import last_digits, significant_digits
from .measurement import Case
from .sites import Function, functions_behind

TYPED = "numbers that were typed to a few digits"
FINITE_DIFFERENCE = "a finite difference"
MONTE_CARLO = "a Monte Carlo estimate"
ITERATION = "an iteration that converges"
QUANTISED = "a quantised computation"

# A finite difference loses at least this factor to cancellation.
_CANCELS = 2.0
# An iteration has at least the first number of steps. With the second it counts as one unless it reads new
# data in each step, and with the third in any case. It has settled once its steps shrink to this share.
_FEWEST_STEPS, _SEVERAL_STEPS, _MANY_STEPS, _SETTLED = 5, 16, 200, 0.2
# An estimate averages at least so many draws, and is drawn again so many times.
_FEWEST_DRAWS, _REDRAWS = 50, 4
_NUMERICAL_DERIVATIVE = re.compile(
    r"finite_?diff|numerical_?(jvp|grad|deriv|jac)|approx_fprime|check_grads", re.IGNORECASE
)


def approximation_in(case: Case) -> str:
    """Name the way in which a comparison is approximate on purpose, or return ""."""
    is_beyond = case.elements.is_beyond_rounding
    sides = [(side, program) for side, program in enumerate(case.programs) if program]
    if any(_iterates(case, *side) for side in sides):
        return ITERATION
    if _is_finite_difference(case):
        return FINITE_DIFFERENCE
    if is_beyond and any(_averages_draws(case, *side) for side in sides):
        return MONTE_CARLO
    if is_beyond and any(_is_typed(case, side) for side in (0, 1)):
        return TYPED
    return QUANTISED if sum(_quantises(x) for _, x in sides) == 1 and len(sides) == 2 else ""


def _is_typed(case: Case, side: int) -> bool:
    """Return whether the last digit of typed numbers explains the error, perhaps through arithmetic."""
    comparison, elements = case.comparison, case.elements
    if case.programs[side] is None:
        units = [last_digits(leaf.sides[side].values) for leaf in comparison.leaves]
        slack = comparison.joined([0.0 if x is None else x for x in units])
        return bool((elements.error <= elements.needed + slack).all())
    replay = case.measurement.replay
    arrays = [
        copy_to_host(x)
        for x in map(replay.inputs.__getitem__, replay.own_inputs(side))
        if is_inexact(x.dtype)
    ]
    digits = [significant_digits(x) for x in arrays]
    if not (typed := [count for count in digits if count and count > 2]) or None in digits:
        return False
    return rms(elements.error) <= 10.0 ** (1 - min(typed)) * rms(elements.expected)


def _is_finite_difference(case: Case) -> bool:
    """Return whether a side takes a difference quotient, going by its operations and by the source."""
    programs = [program for program in case.programs if program]
    differences = {program: ops for program in programs if (ops := _differences_of_one_line(program))}
    if any(_NUMERICAL_DERIVATIVE.search(x.code.co_name) for x in case.comparison.route.frames):
        return True
    if (differences or len(programs) == 1) and _is_written_as_quotient(case.comparison):
        return True
    return any(cancellations(x, 64).get(op, 0) > _CANCELS for x, ops in differences.items() for op in ops[:1])


def _differences_of_one_line(program: Program) -> list[Op]:
    """List the subtractions of two results of one line, such as `f(x + h) - f(x)`, that are then scaled."""
    ops = list(program.block.walk())
    makers = {var: op for op in ops for var in op.outputs}
    scaled = {var for op in ops if op.name in ("mul", "div") for var in op.inputs}

    def is_of_one_line(op: Op) -> bool:
        first, second = map(makers.get, op.inputs)
        if not (first and second) or first is second:
            return False
        return (first.name, first.source) == (second.name, second.source)

    return [op for op in ops[::-1] if op.name == "sub" and op.outputs[0] in scaled and is_of_one_line(op)]


def _is_written_as_quotient(comparison: Comparison) -> bool:
    """Return whether the test's source takes a finite difference, which NumPy would compute unseen."""
    functions = list(functions_behind(comparison.route.frames, comparison.line))
    names = (
        getattr(x, "id", None) or getattr(x, "attr", None) or getattr(x, "name", None)
        for f in functions
        for x in ast.walk(f)
    )
    return any(_NUMERICAL_DERIVATIVE.search(x) for x in names if isinstance(x, str)) or any(
        map(_has_quotient, functions)
    )


def _has_quotient(function: Function) -> bool:
    """Look for `(a - b) / h`, where `h` is a small number, or a name that is also added to something."""
    nodes = list(ast.walk(function))
    sums = [x for x in nodes if isinstance(x, ast.BinOp | ast.AugAssign) and isinstance(x.op, ast.Add)]
    added = [x.right if isinstance(x, ast.BinOp) else x.value for x in sums]
    added += [
        x.args[0]
        for x in nodes
        if isinstance(x, ast.Call) and getattr(x.func, "attr", "") in ("add", "set") and x.args
    ]
    added += [x.value for x in nodes if isinstance(x, ast.Assign) and isinstance(x.targets[0], ast.Subscript)]
    steps = {x.id for term in added for x in ast.walk(term) if isinstance(x, ast.Name)}
    for node in nodes:
        match node:
            case ast.BinOp(ast.BinOp(op=ast.Sub()), ast.Div(), divisor):
                parts = list(ast.walk(divisor))
                is_step = any(
                    getattr(x, "id", None) in steps
                    or (isinstance(x, ast.Constant) and isinstance(x.value, float) and x.value < 0.1)
                    for x in parts
                )
                if is_step and not any(isinstance(x, ast.Call | ast.Add) for x in parts):
                    return True
    return False


def _averages_draws(case: Case, side: int, program: Program) -> bool:
    """Return whether other random draws move one side by about its error, and about within its tolerance."""
    replay, elements = case.measurement.replay, case.elements
    read = {var for op in program.block.ops for var in op.reads}
    own = {
        program.block.inputs[i]: replay.inputs[i]
        for i in replay.own_inputs(side)
        if program.block.inputs[i] in read
    }
    keys = {
        var: x
        for var, x in own.items()
        if not isinstance(x.dtype, np.dtype) or (x.dtype == np.uint32 and x.shape == (2,))
    }
    length = max((max(var.shape, default=0) for var in own.keys() - keys.keys()), default=0)
    draws = {var: copy_to_host(x) for var, x in own.items() if var not in keys and length in var.shape}
    if max((x.size for x in draws.values()), default=0) < max(_FEWEST_DRAWS, 10 * elements.error.size):
        draws = {}
    moves = []
    for number in range(_REDRAWS if keys or draws else 0):
        rows = np.random.default_rng(number).integers(max(length, 1), size=length)
        redrawn = {var: x.take(rows, x.shape.index(length)) for var, x in draws.items()}
        redrawn |= {var: jax.random.fold_in(x, number) for var, x in keys.items()}
        outputs = (x.value for x in run_stepwise(set_constants(program, redrawn), PLAIN, use_numpy=True))
        moves.append(
            rms_distance(case.side_in(dict(zip(program.names, outputs, strict=True)), side), elements[side])
        )
    move = rms(np.array(moves))
    return (
        rms(elements.error) < 8 * move
        and move < 4 * rms(elements.allowed)
        and move < 20 * rms(elements.error)
    )


def _iterates(case: Case, side: int, program: Program) -> bool:
    """Return whether one side approaches a value step by step, and the other does not take such steps too."""
    measurement, other = case.measurement, case.programs[1 - side]
    if Sampler(program, samples=2).solvers:
        return True
    if measurement.is_cut_short(case.comparison, side):
        return measurement.replay.repeats(side) >= max(
            _SEVERAL_STEPS, 2 * measurement.replay.repeats(1 - side)
        )
    steps = _most_repeats(program)
    if steps < _FEWEST_STEPS or (other and 2 * _most_repeats(other) >= steps):
        return False
    is_closed = any(_is_closed_loop(op) and op.likely_trips >= _SEVERAL_STEPS for op in program.block.walk())
    return is_closed or steps >= _MANY_STEPS or _has_settled(program)


def _is_closed_loop(op: Op) -> bool:
    """Return whether a scan computes floats from its carry alone, with no new data in each step."""
    if op.name != "scan" or any(is_inexact(var.dtype) for var in op.inputs[op.carried :]):
        return False
    is_read = any(x.name in ("dynamic_slice", "gather") for x in op.bodies[0].walk())
    return not is_read and any(is_inexact(var.dtype) for var in op.inputs)


def _most_repeats(program: Program) -> int:
    counts: collections.Counter[Hashable] = collections.Counter()
    for op, trips in _updates(program.block, 1):
        counts[_place(op)] += trips
    return max(counts.values(), default=0)


def _updates(block: Block, trips: int) -> Iterator[tuple[Op, int]]:
    for op in block.ops:
        for body in op.bodies:
            yield from _updates(body, trips * op.likely_trips)
        if op.name in ("add", "sub") and is_inexact(op.outputs[0].dtype):
            yield op, trips


def _place(op: Op) -> Hashable:
    library = op.find_library_line()
    return *((x.file, x.line, x.offset) for x in (*op.stack, library) if x), op.name, op.outputs[0].shape


def _has_settled(program: Program) -> bool:
    """Return whether most of the sums that a program makes again and again end up changing little."""
    places = {op: _place(op) for op, _ in _updates(program.block, 1)}
    latest: dict[Hashable, np.ndarray] = {}
    steps: dict[Hashable, list[float]] = collections.defaultdict(list)

    def watch(seen: SeenValue) -> None:
        if seen.op and (place := places.get(seen.op)):
            if place in latest:
                steps[place].append(rms_distance(seen.value, latest[place]))
            latest[place] = np.asarray(seen.value)

    run_stepwise(program, PLAIN, watch=watch, use_numpy=True)
    settled = [x[-1] <= _SETTLED * max(x) for x in steps.values() if len(x) >= _FEWEST_STEPS - 1 and max(x)]
    return 2 * sum(settled) > len(settled)


def _quantises(program: Program) -> bool:
    return any(not op.bodies and kind_of(op) is Kind.QUANTISER for op in program.block.walk())
