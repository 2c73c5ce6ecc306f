"""What a device does to each operation that a CPU does not: once as a simulation, and once as noise.

The simulation gives the one result that the device would. The noise gives the errors that any correct
program could make there.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..accelerators import Accelerator
from ..programs.program import Block, Op
from .lanes import lane_zero, uniform_like
from .products import (
    POWER_BELOW,
    Product,
    broadcast_along,
    estimate_truncation,
    multiplier,
    multiply_by_parts,
    product_of,
    simulated_product,
    summed_axes,
    terms_of,
)
from .rules.rule import ROUNDING, Kind, Method, Step, is_whole
from .rules.sums import LARGE
from .rules.table import kind_of, rule_of
from .rules.widths import FLOAT32, roundoff_of, unit_roundoff

Compute = Callable[[Sequence[Any]], list[Any]]

# A function for which a device has no figure is taken to be as inexact as those that it is computed from.
_BUILT_ON = {
    **dict.fromkeys(("exp2", "sinh", "cosh", "logistic", "pow"), ("exp",)),
    **dict.fromkeys(("log1p", "log2", "asinh", "acosh", "atanh"), ("log",)),
    "expm1": ("exp", "tanh"),
    "exp2m1": ("expm1",),
    "log2p1": ("log1p",),
}
# JAX takes `accuracy=` for these, and lowers them to the same code whatever it says.
_IGNORES_ACCURACY = ("logistic",)
# XLA's functions err by up to so many ulps on a CPU too, and their noise allows for that. The large figures
# come from an argument that rounds, far out in the function's range.
_ORDINARY_ULPS = 5.0
_ULPS_ON_CPU = {"tanh": 5.5, "erf": 6.5, "erf_inv": 65.5, "erfc": 66.5, "exp2": 69.0}
# An error under this share of one that the operation makes anyway adds less than 1% to its noise.
_NEGLIGIBLE = 1 / 8
# Roundings from TF32's on count as coarse, as half precision's do.
_COARSE = unit_roundoff(np.float16)
_LEAST_FLOAT16 = np.finfo(np.float16).tiny


@dataclasses.dataclass(frozen=True)
class Quirk:
    """How a device departs from a CPU in one operation. As an `Override`, it simulates that."""

    product: Product | None = None
    ulps: float = 0.0
    # x^y is exp(y log x), so the logarithm's error counts once for each unit in the result's logarithm.
    log_ulps: float = 0.0
    flushes: bool = False  # Whether subnormal float16 operands and results become zero.

    def __call__(self, op: Op, compute: Compute, operands: list[Any], op_controls: None) -> Sequence[Any]:
        if self.flushes:
            operands = [
                _flush_float16(x) if v.dtype == np.float16 else x
                for x, v in zip(operands, op.inputs, strict=True)
            ]
        if self.product:
            total, is_held_wider = (
                simulated_product(op, self.product, operands),
                operands[0].dtype != op.inputs[0].dtype,
            )
            results = [total if is_held_wider else total.astype(op.outputs[0].dtype)]
        elif self.exceeds_cpu_ulps(op):
            operands = [
                x.astype(np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in operands
            ]
            results = [self._add_ulp_error(op, compute(operands)[0]).astype(op.outputs[0].dtype)]
        else:
            results = compute(operands)
        return [_flush_float16(x) if self.flushes and x.dtype == np.float16 else x for x in results]

    def _add_ulp_error(self, op: Op, value: Any) -> Any:
        """Add errors that are spread evenly up to the largest, which is the only one that is published."""
        ulp = (value.view(np.uint32) & np.uint32(0x7F800000)).view(np.float32) * np.float32(2 * FLOAT32)
        share = uniform_like(value, np.uint32(0x9E3779B9)) / np.float32(math.sqrt(3))
        # Whole results, such as exp(0) and a saturated tanh, are right on any device.
        is_right = is_whole(value) & (jnp.abs(value) <= 1) | ~jnp.isfinite(value)
        return _clip_to_bounds(op, jnp.where(is_right, value, value + ulp * share * self._ulps_at(value)))

    def _ulps_at(self, value: Any) -> Any:
        if not self.log_ulps:
            return np.float32(self.ulps)
        return self.ulps + self.log_ulps * jnp.nan_to_num(jnp.abs(jnp.log(jnp.abs(value))), posinf=0.0)

    def exceeds_cpu_ulps(self, op: Op) -> bool:
        """Return whether the function is less exact than a CPU's, whose errors a simulation makes anyway."""
        return self.ulps > _ULPS_ON_CPU.get(op.name, _ORDINARY_ULPS)

    @property
    def is_coarse(self) -> bool:
        """Return whether its noise is as large as half precision's."""
        return self.product is not None and max(self.product.unit, _unit_of_sum(self.product)) >= _COARSE

    def beyond_cpu_noise(self, op: Op) -> "Quirk | None":
        """Return the part of this quirk that the operation's noise on a CPU does not cover."""
        unit, product = roundoff_of(op), self.product
        truncation = product.chain_of(op) * 2.0**-product.block.bits if product and product.block else 0.0
        if product and truncation < _NEGLIGIBLE * max(unit, product.unit):
            product = dataclasses.replace(product, block=None)
        if product and not product.block and product.unit <= FLOAT32 and not _unit_of_sum(product):
            product = None
        is_negligible = 2 * FLOAT32 * (self.ulps + self.log_ulps) < _NEGLIGIBLE * unit
        if is_negligible or not self.exceeds_cpu_ulps(op):
            return Quirk(product, flushes=self.flushes) if product or self.flushes else None
        return self

    def run_with_noise(self, step: Step, method: Method) -> Sequence[Any]:
        """Return the results of the operation's own `method`, with this quirk's noise added."""
        if self.flushes:
            pairs = zip(step.operands, step.op.inputs, strict=True)
            operands = [_add_flushing_noise(step, x) if var.dtype == np.float16 else x for x, var in pairs]
            step = step.with_operands(operands)
        results = [_noisy_product(step, method, self.product)] if self.product else list(method(step))
        if self.ulps:
            # An ulp is 2 roundoffs of the power of two below. An approximation's error is smooth, so half
            # as much again is shared by all elements, and does not average out in a sum.
            roundoffs = 2 * POWER_BELOW / math.sqrt(3) * self._ulps_at(results[0])
            value = step.perturb(results[0], roundoffs, unit=FLOAT32, stream=5)
            results = [_clip_to_bounds(step.op, value * (1 + _lane_wide_error(step) * roundoffs / 2))]
        pairs = zip(results, step.op.outputs, strict=True)
        return [
            _add_flushing_noise(step, x) if self.flushes and v.dtype == np.float16 else x for x, v in pairs
        ]


def quirks_of(block: Block, device: Accelerator | None, coarsest: float = math.inf) -> dict[Op, Quirk]:
    """Return the operations in which a device departs from a CPU, each with its quirk.

    With no device, they are those that name a dot algorithm.
    """
    found = ((op, _quirk_of(op, device, coarsest)) for op in block.walk() if not op.bodies)
    return {op: quirk for op, quirk in found if quirk != Quirk()}


def noisy_quirks(block: Block, device: Accelerator | None, coarsest: float = math.inf) -> dict[Op, Quirk]:
    """Return the quirks that add to a CPU's noise."""
    found = ((op, quirk.beyond_cpu_noise(op)) for op, quirk in quirks_of(block, device, coarsest).items())
    return {op: quirk for op, quirk in found if quirk and all(var.size for var in op.outputs)}


def _quirk_of(op: Op, device: Accelerator | None, coarsest: float) -> Quirk:
    product = product_of(op, device, coarsest) if rule_of(op).on_matrix_unit else None
    if device is None or kind_of(op) is not Kind.ROUNDING:
        return Quirk(product)
    flushes = device.flushes_float16 and any(var.dtype == np.float16 for var in (*op.inputs, *op.outputs))
    known, dtype = dict(device.ulps), op.outputs[0].dtype
    if not jnp.issubdtype(dtype, jnp.floating) or dtype == np.float64:
        return Quirk(product, flushes=flushes)
    if _divides(op):
        # erf is a quotient too, and is good to 8.5 ulps where the reciprocal's figure is 198. So that is not
        # the error of ordinary operands. A real device is allowed it, and a simulation fails nothing for it.
        return Quirk(ulps=0.0 if device.is_simulated else known.get("reciprocal", 0.0), flushes=flushes)
    ulps = known.get(op.name, max((known.get(name, 0.0) for name in _BUILT_ON.get(op.name, ())), default=0.0))
    ulps = min(ulps, _ulps_asked_for(op))
    is_composed = op.name == "pow" and "pow" not in known and ulps
    return Quirk(product, ulps, known.get("log", 0.0) if is_composed else 0.0, flushes)


def _divides(op: Op) -> bool:
    return op.name == "div" or (op.name == "integer_pow" and op.params["y"] < 0)


def obeys_accuracy(op: Op) -> bool:
    """Return whether the operation has an `accuracy=` that reaches the compiler."""
    return "accuracy" in op.params and op.name not in _IGNORES_ACCURACY


def _ulps_asked_for(op: Op) -> float:
    """Return the largest error that the operation's `accuracy=` leaves to a device."""
    accuracy = op.params["accuracy"] if obeys_accuracy(op) else None
    if isinstance(accuracy, lax.Tolerance):
        # Only a function whose values stay within 1 can meet an absolute tolerance by a relative error.
        relative = max(accuracy.rtol, accuracy.atol if rule_of(op).bounds else 0.0)
        return float(max(accuracy.ulps, relative / (2 * FLOAT32)))
    return 0.0 if accuracy == lax.AccuracyMode.HIGHEST else math.inf


class Simulation:
    """Some of a program's operations, each with its quirk. `platform` picks among `platform_dependent`."""

    def __init__(self, block: Block, quirks: dict[Op, Quirk], platform: str | None = None) -> None:
        self.quirks = {op: x for op, x in quirks.items() if x.product or x.flushes or x.exceeds_cpu_ulps(op)}
        self.platform = platform
        # Devices that do the same to a program share its compilation.
        self.key = platform, tuple(map(self.quirks.get, block.walk()))

    def override_for(self, op: Op) -> Quirk | None:
        return self.quirks.get(op)

    def controls_for(self, op: Op, controls: None) -> None:
        return None


def _clip_to_bounds(op: Op, value: Any) -> Any:
    bounds = rule_of(op).bounds
    return jnp.clip(value, *bounds) if bounds else value


def _flush_float16(value: Any) -> Any:
    return jnp.where(jnp.abs(value) < _LEAST_FLOAT16, jnp.zeros_like(value), value)


def _add_flushing_noise(step: Step, value: Any) -> Any:
    """Give each float16 subnormal an error of its whole size, since it may be flushed to zero."""
    size = jnp.where(jnp.abs(value) < np.float32(_LEAST_FLOAT16), value, 0)
    return step.perturb(value, 1 / _COARSE, size=size, unit=_COARSE, stream=6)


def _lane_wide_error(step: Step) -> Any:
    """Draw one number for the whole lane, whose standard deviation is float32's roundoff."""
    return _with_device_wide_noise(step).perturb(
        np.float32(0), 1.0, size=np.float32(1), unit=FLOAT32, stream=7
    )


def _with_device_wide_noise(step: Step) -> Step:
    """Return a step that draws the same errors as every other such step.

    A device makes the same error wherever a value occurs.
    """
    return dataclasses.replace(step, controls=step.controls._replace(salt=np.array(3, np.uint32)))


def _unit_of_sum(product: Product) -> float:
    """Return the roundoff of an accumulator that is narrower than float32, and else 0."""
    unit = 2.0 ** -(product.accumulator.bits + 1)
    return unit if unit > FLOAT32 else 0.0


def _noise_options(unit: float, roundoffs: float) -> dict[str, Any]:
    """Return the keywords for `Step.perturb`. An error below half precision's is magnified too."""
    own = unit if unit >= _COARSE else FLOAT32
    return {"roundoffs": roundoffs * unit / own, "unit": own}


def _noisy_product(step: Step, method: Method, product: Product) -> Any:
    op, operands, (which, axes) = step.op, list(step.operands), summed_axes(step.op)
    if product.unit > FLOAT32:
        operands[:2] = _perturb_factors(step, product.unit)
    spread = 0.0
    if block := product.block:
        # What truncation takes off a term or a block varies by 0.43 of a step, as a rounding's error does.
        terms = product.chain_of(op)
        spread = math.sqrt(terms * 4.0**-block.bits + terms / block.terms * 4.0**-block.sum_bits) / FLOAT32
        if op.name == "dot_general":
            which = int(op.inputs[1].size < op.inputs[0].size)
            axes = op.params["dimension_numbers"][0][which]
        operands[which] = step.perturb(
            operands[which], ROUNDING * spread / 2, unit=FLOAT32, axes=axes, stream=4
        )
    (total,) = method(step.with_operands(operands))
    if block:
        # The mean error is the same in every lane, so it is computed once. Each lane takes its own multiple.
        multiply = multiplier(op, step.operands[2:])
        bias = multiply_by_parts(
            lambda a, b: estimate_truncation(op, product, multiply, a, b)[0],
            *map(lane_zero, step.operands[:2]),
        )
        total = step.perturb(total, ROUNDING * spread / 2, unit=FLOAT32, stream=5)
        total = total + jnp.where(jnp.isfinite(bias), bias, 0) * (_lane_wide_error(step) / FLOAT32)
    if unit := _unit_of_sum(product):
        total = step.perturb(total, **_noise_options(unit, ROUNDING), stream=6)
    return total


def _perturb_factors(step: Step, unit: float) -> list[Any]:
    shared, size = _with_device_wide_noise(step), _noise_options(unit, ROUNDING)
    factors = step.operands[:2]
    large = int(factors[1].size >= factors[0].size)
    if step.op.name != "dot_general" or factors[large].size <= LARGE or step.facts.operands[large].is_noisy:
        return [shared.perturb(x, **size) for x in factors]
    # A weight matrix would be copied for each lane. An error for each term of the sum, which all the other
    # operand's rows share, moves the results as much.
    small, axes = factors[1 - large], step.op.params["dimension_numbers"][0][1 - large]
    shares = shared.perturb(broadcast_along(small, axes, np.ones(terms_of(step.op))), **size, axes=axes)
    factors[1 - large] = shared.perturb(small, **size) * shares
    return factors
