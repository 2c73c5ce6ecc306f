"""Methods for operations on single elements."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...comparison.tolerances import is_inexact
from ..lanes import lane_zero
from ..masks import LEAST_FILL, is_fill
from .rule import ROUNDING, Method, Step, is_whole
from .widths import FLOAT32

# Over their whole domains, the root mean square error of XLA's functions on a CPU is up to 1.3 roundoffs
# for the elementary ones (expm1, tanh), and 4.7 for the special ones (lgamma). These are rounded up.
ELEMENTARY = 1.5
SPECIAL = 5.0
# An operation without a rule is taken for a sum of some hundreds of terms: 0.43 √(256 / 3) roundoffs.
_UNKNOWN = 4.0


def _add_rounding(step: Step, value: Any, roundoffs: float = ROUNDING, size: Any = None) -> Any:
    if step.op.outputs[0].dtype == np.float16 and step.unit > FLOAT32:
        # float16 is subnormal below 6e-5, where the error stops shrinking with the value.
        size = jnp.abs(value if size is None else size)
        size = jnp.where(size > 0, jnp.maximum(size, np.float32(np.finfo(np.float16).tiny)), size)
    return step.perturb(value, roundoffs, size=size)


def _unless_whole(step: Step, size: Any, *values: Any) -> Any:
    """Whole numbers give an exact result while it fits the significand: masks and counts have no noise."""
    if not step.may_be_whole:
        return size
    return _zero_where_whole(size, 1 / step.unit, step.result, *values)


@jax.jit
def _zero_where_whole(size: Any, largest: Any, result: Any, *values: Any) -> Any:
    return jnp.where(is_whole(*values) & (jnp.abs(result) <= largest), 0, size)


@jax.jit
def _size_of_sum(total: Any, a: Any, b: Any) -> Any:
    """Terms that cancel count at their own size, since a rewrite may scale them before it adds them."""
    total, smaller = lax.abs(total), lax.min(lax.abs(a), lax.abs(b))
    exact = (smaller == 0) | is_fill(total, smaller, total.dtype)
    return lax.select(exact, lax.full_like(total, 0), lax.max(total, smaller))


def _with_constants(method: Method) -> Method:
    """A constant such as 0.999 is rounded once, and that one error enters every element on every trip.

    So it builds up over a loop, where a rewrite that spells the constant as 1 - 0.001 has another.
    """

    def shaken(step: Step) -> Sequence[Any]:
        if step.unit > FLOAT32:
            return method(step)
        alike = dataclasses.replace(step, controls=step.controls._replace(salt=np.array(1, np.uint32)))
        pairs = zip(step.facts.operands, step.operands, strict=True)
        operands = [alike.perturb(x) if known.is_decimal else x for known, x in pairs]
        return method(dataclasses.replace(step, operands=operands))

    return shaken


@_with_constants
def add(step: Step) -> Sequence[Any]:
    if step.facts.operands[0].is_from_bits:
        return [step.result]  # A uniform draw: random bits in [1, 2), less one.
    size = _size_of_sum(step.result, *step.operands)
    inexact = _unless_whole(step, size, *step.operands)
    if inexact is not size and step.facts.is_only_scaled:
        # (q - zero) * scale may become q * scale - zero * scale. Only a mask's ones stay exact then.
        a, b = map(jnp.abs, step.operands)
        inexact = jnp.where((jnp.minimum(a, b) > 1) & (jnp.maximum(a, b) < LEAST_FILL), size, inexact)
    return [_add_rounding(step, step.result, size=inexact)]


@_with_constants
def scale(step: Step) -> Sequence[Any]:
    product, size = step.result, None
    if jnp.iscomplexobj(product):
        return [step.perturb(product, 2 * ROUNDING)]  # Each part is two products and a sum.
    factors = list(zip(step.facts.operands, step.operands, strict=True))[step.op.name == "div" :]
    if any(known.is_power_of_two for known, _ in factors):
        return [product]
    for known, value in factors:
        if known.may_be_whole and not known.is_literal:  # It may be a mask, whose ones round nothing.
            size = jnp.where(jnp.abs(value) == 1, 0, product if size is None else size)
    if step.may_be_whole:
        size = _unless_whole(step, product if size is None else size, product, *step.operands)
    return [_add_rounding(step, product, size=size)]


def integer_power(step: Step) -> Sequence[Any]:
    exponent = step.op.params.get("y", 2)
    if exponent in (0, 1):
        return [step.result]
    # Repeated multiplication rounds once per factor, and a negative power once more.
    # A complex product is twice as far off, which counts as four roundings.
    roundings = (abs(exponent) - (exponent > 0)) * (4 if jnp.iscomplexobj(step.result) else 1)
    size = _unless_whole(step, step.result, step.result, *step.operands)
    return [_add_rounding(step, step.result, ROUNDING * math.sqrt(roundings), size)]


def cast(step: Step) -> Sequence[Any]:
    value = step.result
    if step.unit <= FLOAT32:
        return [
            step.perturb(value)
            if step.facts.operands[0].is_noisy and is_inexact(step.op.inputs[0].dtype)
            else value
        ]
    # XLA may skip this rounding when it fuses, so it is noise even on an exact operand.
    exact = value == lax.reduce_precision(
        value, jnp.finfo(value.dtype).nexp, jnp.finfo(step.op.outputs[0].dtype).nmant
    )
    return [_add_rounding(step, value, size=jnp.where(exact, 0, value))]


def function(
    step: Step,
    roundoffs: float = ELEMENTARY,
    *,
    half_roundoffs: float = ROUNDING,
    least: float = 0.0,
    operands_round: bool = False,
    excess: Callable[[Any], Any] | None = None,
    is_exact_if_whole: bool = False,
) -> Sequence[Any]:
    """A function whose result is off by so many roundoffs, or by that many of `least` if it is smaller.

    Half precision is computed in float32 and rounded, which leaves `half_roundoffs`. With `operands_round`,
    the function first scales or squares its operands, which acts as an error in them. `excess` gives
    the further roundoffs at each operand, where XLA's formula is known to be poor.
    """
    operands, is_real = list(step.operands), not jnp.iscomplexobj(step.operands[0])
    if operands_round:
        operands = [step.perturb(x, unit=step.storage_unit, stream=2 + i) for i, x in enumerate(operands)]
    if step.rule.domain and is_real:
        # An operand that only noise has taken out of the domain is mirrored back into it.
        low, high = step.rule.domain
        mirrored = low + jnp.abs(operands[0] - low) if low else jnp.abs(operands[0])
        mirrored = high - jnp.abs(high - mirrored) if math.isfinite(high) else mirrored
        inside = (operands[0] >= low) & (operands[0] <= high)
        operands[0] = jnp.where(lane_zero(inside) & ~inside, mirrored, operands[0])
    value = step.compute(operands)[0]
    size = jnp.maximum(jnp.abs(value), least) if least else None
    if excess and is_real:
        roundoffs = roundoffs + excess(operands[0])
    if is_exact_if_whole:
        size = _unless_whole(step, value, value, *step.operands)
    # Beside a rounding to half precision, float32's error counts only where it is absolute.
    if step.unit <= FLOAT32 or least:
        value = step.perturb(value, roundoffs, size=size, unit=step.storage_unit)
    if step.unit > FLOAT32:
        value = _add_rounding(step, value, half_roundoffs)
    return [jnp.clip(value, *step.rule.bounds) if step.rule.bounds and is_real else value]


def excess_of_log1p(x: Any) -> Any:
    """Where |x| < √2 - 1, XLA uses a rational function that is too coarse for float64 at the negative end.

    Measured on jax 0.8.0 and 0.10.2, its error falls from 237 roundoffs there to 4.5 at -0.357, as x^27 does.
    """
    if x.dtype != np.float64:
        return 0.0
    nearness = x / (1 - math.sqrt(2))
    return jnp.where((nearness > 0) & (nearness <= 1), 237 * nearness**27, 0)


def excess_of_atanh(x: Any) -> Any:
    """It is (log1p(x) - log1p(-x)) / 2, and near √2 - 1 the inexact term makes up 0.6 of that."""
    return 0.6 * excess_of_log1p(-jnp.abs(x))


def excess_of_cbrt(x: Any) -> Any:
    """jax 0.8 computes x^(1/3). The exponent is off by half a roundoff of itself, which ln x magnifies."""
    return jnp.nan_to_num(jnp.abs(jnp.log(jnp.abs(x))) / 6, posinf=0.0)


def excess_of_polygamma(order: Any) -> Any:
    """It has the factor exp(lgamma(order + 1)). The order itself gets no noise, since it must be whole."""
    return SPECIAL * lax.lgamma(order + 1)


def square_root(step: Step) -> Sequence[Any]:
    return function(step, ROUNDING, is_exact_if_whole=True)


@_with_constants
def power(step: Step) -> Sequence[Any]:
    """It counts as two elementary functions, a logarithm and an exponential."""
    return function(step, 2 * ELEMENTARY, is_exact_if_whole=True)


def gate(step: Step, **options: Any) -> Sequence[Any]:
    """Where a function gates a value, as in GELU and SiLU, it is as often written 1 + erf or 1 + tanh.

    That form has an absolute error, of one rounding of the function's upper bound.
    """
    assert step.rule.bounds is not None
    return function(step, least=step.facts.is_gate * ROUNDING / ELEMENTARY * step.rule.bounds[1], **options)


def incomplete_function(step: Step, is_probability: bool = True) -> Sequence[Any]:
    """The incomplete gamma and beta functions are exp(t), where terms as large as lgamma's cancel in t.

    So the smaller tail has a relative error of that many roundoffs. Lanczos's lgamma shifts by about 8.
    """
    value = function(step, SPECIAL, operands_round=True)[0]
    shapes = step.operands[:-1]
    shifted = sum(shapes) + 8 * len(shapes)
    tail = jnp.minimum(value, 1 - value) if is_probability else value
    value = step.perturb(value, 1.0, size=tail * shifted * jnp.log(shifted), unit=step.storage_unit, stream=1)
    return [jnp.clip(value, 0, 1) if is_probability else value]


def narrowed_argument(step: Step) -> Sequence[Any]:
    """A 64-bit argument that JAX rounds on entry, while NumPy code sees all of it."""
    value = step.result
    return [
        step.perturb(value, size=None if jnp.iscomplexobj(value) else jnp.where(is_whole(value), 0, value))
    ]


def modulus(step: Step) -> Sequence[Any]:
    """Of a complex number: two squares, a sum and a root, which are four roundings."""
    return [step.perturb(step.result, 2 * ROUNDING)]


def unknown_operation(step: Step) -> Sequence[Any]:
    """For an operation without a rule. Its operands are shaken too, in case it cancels."""

    def perturb(value: Any, stream: int) -> Any:
        if not is_inexact(getattr(value, "dtype", None)):
            return value
        value = step.perturb(value, _UNKNOWN, unit=step.storage_unit, axes=range(value.ndim), stream=stream)
        return step.perturb(value, stream=stream + 1) if step.unit > FLOAT32 and not stream else value

    # Whole numbers may be indices or flags.
    operands = [
        jnp.where(x == jnp.round(x), x, perturb(x, 2 + i)) if is_inexact(getattr(x, "dtype", None)) else x
        for i, x in enumerate(step.operands)
    ]
    return [perturb(result, 0) for result in step.compute(operands)]
