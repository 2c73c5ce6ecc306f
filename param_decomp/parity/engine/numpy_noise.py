"""Running the rules' noise methods in NumPy, for lanes that all replay the decisions of lane 0."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..programs.program import Op
from .lanes import Lane
from .namespaces import NUMPY
from .noise_model import OpNoise
from .numpy_ops import align_scalars
from .quirks import Compute
from .rules import elementwise, sums
from .rules.rule import Kind, Step
from .rules.table import rule_of
from .rules.widths import FLOAT32

# Draws are slices of one table, at random offsets. This many of them and their operands fit in the cache.
_CHUNK = 1 << 15

# The methods that use only `step.xp` and `step.perturb`, and so run in either namespace.
_PORTABLE_METHODS = {
    elementwise.add,
    elementwise.scale,
    elementwise.integer_power,
    elementwise.cast,
    elementwise.function,
    elementwise.gate,
    elementwise.square_root,
    elementwise.power,
    elementwise.narrowed_argument,
    sums.matrix_product,
    sums.reduction,
}


class NumpyNoise:
    """The random errors of one run in NumPy. All its lanes but the first have the same gains.

    It has the two methods of `OpControls` that make noise, for arrays with a leading axis of lanes.
    """

    def __init__(self, lane: Lane) -> None:
        self._lanes = len(lane.seed)
        self._fine_gain, self._coarse_gain = float(lane.fine_gain[-1]), float(lane.coarse_gain[-1])
        self._random = np.random.default_rng(lane.seed.tolist())
        self._offsets: list[int] = []
        self._constant_errors: dict[float, np.ndarray] = {}

    def perturb(
        self, value: np.ndarray, size: Any, roundoffs: Any, unit: float, axes: Sequence[int], stream: int
    ) -> np.ndarray:
        """Return `value` plus noise. All draws are independent, so `axes` and `stream` are not needed."""
        if isinstance(roundoffs, np.ndarray):
            size, roundoffs = (value if size is None else size)[:1] * roundoffs[:1], 1.0
        if size is not None:
            size = size[:1]
            if not (is_finite := np.isfinite(size)).all():
                size = np.where(is_finite, size, 0)
        if not roundoffs or not (size is None or size.flat[0] or size.any()):
            return value
        gain = self._coarse_gain if unit > FLOAT32 else self._fine_gain
        # Relative noise takes one multiplication, by draws whose mean is 1.
        table = _draws(float(roundoffs) * unit * gain, float(size is None), value.dtype)
        result = np.empty((self._lanes, *value.shape[1:]), value.dtype)
        result[0] = value[0]
        new, old = result.reshape(self._lanes, -1)[1:], value.reshape(len(value), -1)[len(value) > 1 :]
        if size is not None:
            shape = (1, *value.shape[1:])
            size = (size if size.shape == shape else np.broadcast_to(size, shape)).reshape(1, -1)
        width = max(_CHUNK // len(new), 1)
        for start in range(0, new.shape[1], width):
            part = np.s_[:, start : start + width]
            offset, target = self._next_offset(), new[part]
            draws = table[offset : offset + target.size].reshape(target.shape)
            if size is None:
                np.multiply(old[part], draws, out=target)
            else:
                np.add(old[part], np.multiply(size[part], draws, out=target), out=target)
        return result

    def perturb_constant(self, value: np.ndarray, roundoffs: float, unit: float) -> Any:
        """Return a constant with the one error that it has in each lane, wherever it occurs."""
        number = float(value.flat[0])
        if number not in self._constant_errors:
            ones = np.ones(1, value.dtype)
            self._constant_errors[number] = self.perturb(ones, None, roundoffs, unit, (), 0)
        return value * self._constant_errors[number].astype(value.dtype).reshape(-1, *[1] * (value.ndim - 1))

    def _next_offset(self) -> int:
        if not self._offsets:
            self._offsets = self._random.integers(_CHUNK, size=256).tolist()
        return self._offsets.pop()


@functools.lru_cache(maxsize=128)
def _draws(scale: float, mean: float, dtype: np.dtype) -> Any:
    return (mean + scale * _uniform_draws()).astype(dtype)


@functools.cache
def _uniform_draws() -> np.ndarray:
    return np.random.default_rng(0).uniform(-math.sqrt(3), math.sqrt(3), 2 * _CHUNK)


def with_noise(
    op: Op, op_noise: OpNoise, noise: NumpyNoise, compute: Compute
) -> Callable[[list[Any]], Sequence[Any]] | None:
    """Return a function that computes an operation in NumPy with its noise, or None if it needs JAX."""
    dtypes = [var.dtype for var in (*op.inputs, *op.outputs)]
    if op_noise.quirk or any(dtype == np.float16 or dtype.kind == "c" for dtype in dtypes):
        return None
    if op_noise.kind in (Kind.DECISION, Kind.QUANTISER):
        return lambda operands: compute([x[:1] for x in operands])
    rule, facts = rule_of(op), op_noise.facts
    method = rule.rounds
    if method is None or facts is None or any(dtype.kind in "biu" for dtype in dtypes):
        return None
    if getattr(method, "func", method) not in _PORTABLE_METHODS:
        return None

    def run(operands: list[Any]) -> Sequence[Any]:
        operands = operands if rule.on_matrix_unit else align_scalars(op, operands)
        return method(Step(op, rule, facts, op_noise.unit, operands, compute, noise, NUMPY))

    return run
