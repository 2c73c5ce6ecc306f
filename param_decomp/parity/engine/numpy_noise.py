"""The noise of the commonest rules once more, in NumPy, for lanes that replay lane 0's decisions.

It follows the methods in `rules/`, and leaves out their rarer terms, so it is never the larger of the two.
tests/parity/engine/test_kernels_in_numpy.py holds it to them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..programs.program import Op
from .lanes import Lane
from .masks import is_fill
from .noise_model import OpNoise
from .numpy_ops import align_scalars
from .rules import elementwise, sums
from .rules.rule import ROUNDING, Kind, OpFacts
from .rules.table import rule_of
from .rules.widths import FLOAT32

# Draws are slices of one table, at random places. This many of them and their operands fit in the cache.
_CHUNK = 1 << 15

Run = Callable[[Sequence[np.ndarray]], np.ndarray]
"""An operation's kernel, which gives its one result."""


class NumpyNoise:
    """The random errors of one run. All its lanes but the first have the same gains."""

    def __init__(self, lane: Lane) -> None:
        self.lanes, self._gains = len(lane.seed), (float(lane.fine_gain[-1]), float(lane.coarse_gain[-1]))
        self._random = np.random.default_rng(lane.seed.tolist())
        self._places: list[int] = []
        self._decimals: dict[float, np.ndarray] = {}

    def perturb(
        self, value: np.ndarray, roundoffs: float, unit: float, size: np.ndarray | None = None
    ) -> np.ndarray:
        """As `Step.perturb`. A `size` has one lane, and is finite."""
        scale = roundoffs * unit * self._gains[unit > FLOAT32]
        table = _draws(scale, float(size is None), value.dtype)
        result = np.empty((self.lanes, *value.shape[1:]), value.dtype)
        result[0] = value[0]
        new, old = result.reshape(self.lanes, -1)[1:], value.reshape(len(value), -1)[len(value) > 1 :]
        sizes = None if size is None else np.broadcast_to(size, (1, *value.shape[1:])).reshape(1, -1)
        step = max(_CHUNK // len(new), 1)
        for start in range(0, new.shape[1], step):
            part = np.s_[:, start : start + step]
            at, target = self._place(), new[part]
            draws = table[at : at + target.size].reshape(target.shape)
            if sizes is None:
                np.multiply(old[part], draws, out=target)
            else:
                np.add(old[part], np.multiply(sizes[part], draws, out=target), out=target)
        return result

    def decimal(self, value: np.ndarray, unit: float) -> Any:
        """A constant such as 0.1 has one error in each lane, wherever it occurs."""
        number = float(value.flat[0])
        if number not in self._decimals:
            self._decimals[number] = self.perturb(np.ones(1, value.dtype), ROUNDING, unit)
        return value * self._decimals[number].astype(value.dtype).reshape(-1, *[1] * (value.ndim - 1))

    def _place(self) -> int:
        if not self._places:
            self._places = self._random.integers(_CHUNK, size=256).tolist()
        return self._places.pop()


@functools.lru_cache(maxsize=128)
def _draws(scale: float, mean: float, dtype: np.dtype) -> Any:
    return (mean + scale * _uniform()).astype(dtype)


@functools.cache
def _uniform() -> np.ndarray:
    return np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), 2 * _CHUNK)


Method = Callable[[Op, OpNoise, NumpyNoise, list[np.ndarray], Run], np.ndarray]


def method_for(op: Op, perturb: OpNoise) -> Method | None:
    """None where the rule's own method must run."""
    if perturb.quirk or any(
        var.dtype == np.float16 or var.dtype.kind == "c" for var in (*op.inputs, *op.outputs)
    ):
        return None
    if perturb.kind in (Kind.DECISION, Kind.QUANTISER):
        return _replayed
    rounds = rule_of(op).rounds
    if isinstance(rounds, functools.partial) and rounds.func in (elementwise.function, elementwise.gate):
        return _function
    return _METHODS.get(rounds) if all(var.dtype.kind not in "biu" for var in op.inputs) else None


def _facts(perturb: OpNoise) -> OpFacts:
    assert perturb.facts is not None
    return perturb.facts


def _replayed(
    op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run
) -> np.ndarray:
    return run([x[:1] for x in operands])


def _with_decimals(
    op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray]
) -> list[np.ndarray]:
    pairs = zip(_facts(perturb).operands, align_scalars(op, operands), strict=True)
    return [
        jolts.decimal(x, perturb.unit) if x_facts.is_decimal and perturb.unit <= FLOAT32 else x
        for x_facts, x in pairs
    ]


def _unless_whole(
    perturb: OpNoise, result: np.ndarray, operands: Sequence[np.ndarray], size: Any = None
) -> Any:
    """The size of the noise, which is nothing where whole numbers give an exact result."""
    if not all(operand.may_be_whole for operand in _facts(perturb).operands):
        return size
    is_exact = np.abs(result[:1]) <= 1 / perturb.unit
    for x in (result, *operands):
        is_exact &= x[:1] == np.floor(x[:1])
        if not is_exact.any():
            return size
    return np.where(is_exact, 0, _finite(result) if size is None else size)


def _finite(value: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(value[:1]), value[:1], 0)


def _add(op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run) -> np.ndarray:
    if _facts(perturb).operands[0].is_from_bits:
        return run(operands)
    a, b = operands = _with_decimals(op, perturb, jolts, operands)
    result = run(operands)
    total, smaller = np.abs(result[:1]), np.minimum(np.abs(a[:1]), np.abs(b[:1]))
    size = np.maximum(total, smaller)
    size[(smaller == 0) | is_fill(total, smaller, total.dtype) | ~np.isfinite(size)] = 0
    return jolts.perturb(result, ROUNDING, perturb.unit, _unless_whole(perturb, result, operands, size))


def _scale(op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run) -> np.ndarray:
    operands = _with_decimals(op, perturb, jolts, operands)
    result, size = run(operands), None
    factors = list(zip(_facts(perturb).operands, operands, strict=True))[op.name == "div" :]
    if any(known.is_power_of_two for known, _ in factors):
        return result
    for known, value in factors:
        if known.may_be_whole and not known.is_literal and (ones := np.abs(value[:1]) == 1).any():
            size = np.where(ones, 0, _finite(result) if size is None else size)
    return jolts.perturb(result, ROUNDING, perturb.unit, _unless_whole(perturb, result, operands, size))


def _integer_power(
    op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run
) -> np.ndarray:
    exponent, result = op.params.get("y", 2), run(operands)
    roundoffs = ROUNDING * math.sqrt(abs(exponent) - (exponent > 0))
    return jolts.perturb(result, roundoffs, perturb.unit, _unless_whole(perturb, result, operands))


def _cast(op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run) -> np.ndarray:
    result = run(operands)
    if perturb.unit <= FLOAT32:
        return (
            jolts.perturb(result, ROUNDING, perturb.unit) if _facts(perturb).operands[0].is_noisy else result
        )
    return _stored(op, perturb, jolts, result)


def _stored(op: Op, perturb: OpNoise, jolts: NumpyNoise, value: np.ndarray) -> np.ndarray:
    """A value that is rounded to half precision, unless that holds it exactly."""
    is_exact = value[:1].astype(op.outputs[0].dtype).astype(value.dtype) == value[:1]
    size = np.where(is_exact, 0, _finite(value)) if is_exact.any() else None
    return value if is_exact.all() else jolts.perturb(value, ROUNDING, perturb.unit, size)


def _function(
    op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run
) -> np.ndarray:
    rule, storage_unit = rule_of(op), min(perturb.unit, FLOAT32)
    options = getattr(rule.rounds, "keywords", {})
    roundoffs = {"sqrt": ROUNDING, "pow": 2 * elementwise.ELEMENTARY}.get(op.name, elementwise.ELEMENTARY)
    if op.name == "pow":
        operands = _with_decimals(op, perturb, jolts, operands)
    if options.get("operands_round"):
        operands = [jolts.perturb(x, ROUNDING, storage_unit) for x in operands]
    if rule.domain and len(x := operands[0]) > 1 and (x < rule.domain[0]).any():
        operands = [np.where(x[:1] >= rule.domain[0], rule.domain[0] + np.abs(x - rule.domain[0]), x)]
    result = run(operands)
    size = _unless_whole(perturb, result, operands) if op.name in ("sqrt", "pow") else None
    is_gate = getattr(rule.rounds, "func", None) is elementwise.gate and _facts(perturb).is_gate
    if is_gate and rule.bounds:
        size = np.maximum(np.abs(_finite(result)), ROUNDING / elementwise.ELEMENTARY * rule.bounds[1])
    if perturb.unit <= FLOAT32 or is_gate:
        result = jolts.perturb(result, roundoffs, storage_unit, size)
    if perturb.unit > FLOAT32:
        result = jolts.perturb(result, options.get("half_roundoffs", ROUNDING), perturb.unit)
    return np.clip(result, *rule.bounds, out=result) if rule.bounds else result


def _summed(
    perturb: OpNoise,
    jolts: NumpyNoise,
    operands: list[np.ndarray],
    run: Run,
    length: float,
    which: int,
    unit: float,
) -> np.ndarray:
    # The smaller operand is the quicker to show a fraction.
    are_whole = ((x[0] == np.floor(x[0])).all() for x in sorted(operands, key=np.size))
    if all(known.may_be_whole for known in _facts(perturb).operands) and all(are_whole):
        return run(operands)
    terms = (ROUNDING, perturb.unit) if perturb.unit > unit else (ROUNDING * math.sqrt(length / 6 + 1), unit)
    operands[which] = jolts.perturb(operands[which], *terms)
    return jolts.perturb(run(operands), ROUNDING * math.sqrt(length / 3 + 1), unit)


def _product(op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run) -> np.ndarray:
    terms = math.prod(op.inputs[0].shape[axis] for axis in op.params["dimension_numbers"][0][0])
    length, which = sums.run_length(terms, sums.DOT_BLOCK), sums.factor_to_perturb(op, _facts(perturb))
    total = _summed(perturb, jolts, operands, run, length, which, min(perturb.unit, FLOAT32))
    return _stored(op, perturb, jolts, total) if perturb.unit > FLOAT32 else total


def _reduction(
    op: Op, perturb: OpNoise, jolts: NumpyNoise, operands: list[np.ndarray], run: Run
) -> np.ndarray:
    terms = op.inputs[0].size // op.outputs[0].size
    length = sums.run_length(terms, sums.SUM_BLOCK)
    return _summed(perturb, jolts, operands, run, length, 0, perturb.unit) if terms > 1 else run(operands)


_METHODS: dict[Any, Method] = {
    elementwise.add: _add,
    elementwise.scale: _scale,
    elementwise.integer_power: _integer_power,
    elementwise.cast: _cast,
    elementwise.square_root: _function,
    elementwise.power: _function,
    sums.matrix_product: _product,
    sums.reduction: _reduction,
}
