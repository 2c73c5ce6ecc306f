"""Methods for operations on single elements."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from ...comparison.tolerances import is_inexact
from ..masks import LEAST_FILL, is_fill
from ..namespaces import ArrayNamespace
from .rule import ROUNDING, Interval, Method, Step, is_whole
from .widths import FLOAT32

# Over their whole domains, the root mean square error of XLA's functions on a CPU is up to 1.3 roundoffs
# for the elementary ones (expm1, tanh), and 4.7 for the special ones (lgamma). These are rounded up.
ELEMENTARY = 1.5
SPECIAL = 5.0
# An operation without a rule is taken for a sum of some hundreds of terms: 0.43 √(256 / 3) roundoffs.
_UNKNOWN = 4.0


def _add_rounding(step: Step, value: Any, roundoffs: float = ROUNDING, size: Any = None) -> Any:
    """Add the noise of rounding a value to the operation's own dtype."""
    if step.op.outputs[0].dtype == np.float16 and step.unit > FLOAT32:
        # float16 is subnormal below 6e-5, where the error stops shrinking with the value.
        size = jnp.abs(value if size is None else size)
        size = jnp.where(size > 0, jnp.maximum(size, np.float32(np.finfo(np.float16).tiny)), size)
    return step.perturb(value, roundoffs, size=size)


def _zero_where(step: Step, is_exact: Any, size: Any, value: Any) -> Any:
    """Return the `size` of a value's noise, with zero where it is exact. None stands for its own size."""
    if not step.xp.may_hold(lambda: is_exact):
        return size
    return step.xp.derive(_where_inexact, is_exact, value if size is None else size)


def _where_inexact(xp: ArrayNamespace, is_exact: Any, size: Any) -> Any:
    return xp.where(is_exact, 0, size)


def _zero_where_whole(step: Step, size: Any, result: Any, *values: Any) -> Any:
    """Return the `size` of a result's noise, with zero where the `values` are whole.

    Whole numbers give an exact result while it fits the significand, so masks and counts have no noise.
    """
    if not step.may_be_whole:
        return size
    is_exact = step.xp.derive(_is_whole_and_small, 1 / step.unit, step.result, *values)
    return _zero_where(step, is_exact, size, result)


def _is_whole_and_small(xp: ArrayNamespace, largest: Any, result: Any, first: Any, *others: Any) -> Any:
    is_first_whole = is_whole(first, xp=xp)
    if not xp.may_hold(lambda: is_first_whole):
        return is_first_whole
    is_exact = is_first_whole & (xp.abs(result) <= largest)
    return is_exact & is_whole(*others, xp=xp) if others else is_exact


def size_of_narrowing(step: Step, value: Any) -> Any:
    """Return the size of the error in rounding a float32 to the result's dtype. Zero where that holds it."""
    dropped = np.finfo(np.float32).nmant - ml_dtypes.finfo(step.op.outputs[0].dtype).nmant
    return _zero_where(step, step.xp.derive(_lacks_bits, value, np.uint32(2**dropped - 1)), None, value)


def _lacks_bits(xp: ArrayNamespace, value: Any, bits: Any) -> Any:
    return value.view(np.uint32) & bits == 0


def _with_constants(method: Method) -> Method:
    """Wrap a method so that a constant such as 0.999 has one error, in every element and on every trip.

    That error builds up over a loop, where a rewrite that spells the constant as 1 - 0.001 has another.
    """

    @functools.wraps(method)
    def wrapper(step: Step) -> Sequence[Any]:
        if step.unit > FLOAT32 or not any(known.is_decimal for known in step.facts.operands):
            return method(step)
        operands = [
            step.controls.perturb_constant(x, ROUNDING, step.unit) if known.is_decimal else x
            for known, x in zip(step.facts.operands, step.operands, strict=True)
        ]
        return method(step.with_operands(operands))

    return wrapper


@_with_constants
def add(step: Step) -> Sequence[Any]:
    """Add or subtract, with one rounding."""
    total = step.result
    if step.facts.operands[0].is_from_bits:
        return [total]  # A uniform draw: random bits in [1, 2), less one.
    size = step.xp.derive(_size_of_sum, total, *step.operands)
    inexact = _zero_where_whole(step, size, total, *step.operands)
    if inexact is not size and step.facts.is_only_scaled:
        inexact = step.xp.derive(_size_if_distributed, size, inexact, *step.operands)
    return [_add_rounding(step, total, size=inexact)]


def _size_of_sum(xp: ArrayNamespace, total: Any, a: Any, b: Any) -> Any:
    """Count terms that cancel at their own size, since a rewrite may scale them before it adds them."""
    total, smaller = xp.abs(total), xp.minimum(xp.abs(a), xp.abs(b))
    size, is_exact = xp.maximum(total, smaller), smaller == 0
    if xp.may_hold(lambda: total >= LEAST_FILL):
        is_exact = is_exact | is_fill(total, smaller, total.dtype)
    return xp.where(is_exact, 0, size) if xp.may_hold(lambda: is_exact) else size


def _size_if_distributed(xp: ArrayNamespace, size: Any, inexact: Any, a: Any, b: Any) -> Any:
    """Give whole numbers their noise back, since (q - zero) * scale may become q * scale - zero * scale.

    Only a mask's ones stay exact then.
    """
    a, b = xp.abs(a), xp.abs(b)
    return xp.where((xp.minimum(a, b) > 1) & (xp.maximum(a, b) < LEAST_FILL), size, inexact)


@_with_constants
def scale(step: Step) -> Sequence[Any]:
    """Multiply or divide, with one rounding."""
    product, size = step.result, None
    if product.dtype.kind == "c":
        return [step.perturb(product, 2 * ROUNDING)]  # Each part is two products and a sum.
    pairs = list(zip(step.facts.operands, step.operands, strict=True))
    factors = pairs[1:] if step.op.name == "div" else pairs
    if any(known.is_power_of_two for known, _ in factors):
        return [product]
    for known, value in factors:
        if known.may_be_whole and not known.is_literal:  # It may be a mask, whose ones round nothing.
            size = _zero_where(step, step.xp.derive(_is_one, value), size, product)
    size = _zero_where_whole(step, size, product, product, *step.operands)
    return [_add_rounding(step, product, size=size)]


def _is_one(xp: ArrayNamespace, value: Any) -> Any:
    return xp.abs(value) == 1


def integer_power(step: Step) -> Sequence[Any]:
    """Raise to a whole power. Repeated multiplication rounds once per factor, and a reciprocal once more."""
    exponent, result = step.op.params.get("y", 2), step.result
    if exponent in (0, 1):
        return [result]
    # A complex product is twice as far off, which counts as four roundings.
    roundings = (abs(exponent) - (exponent > 0)) * (4 if result.dtype.kind == "c" else 1)
    size = _zero_where_whole(step, None, result, result, *step.operands)
    return [_add_rounding(step, result, ROUNDING * math.sqrt(roundings), size)]


def cast(step: Step) -> Sequence[Any]:
    """Cast to a narrower float, with one rounding."""
    value = step.result
    if step.unit > FLOAT32:
        # XLA may skip this rounding when it fuses, so it is noise even on an exact operand.
        return [_add_rounding(step, value, size=size_of_narrowing(step, value))]
    is_noisy = step.facts.operands[0].is_noisy and is_inexact(step.op.inputs[0].dtype)
    return [step.perturb(value) if is_noisy else value]


def function(
    step: Step,
    roundoffs: float = ELEMENTARY,
    *,
    half_roundoffs: float = ROUNDING,
    least: float = 0.0,
    operands_round: bool = False,
    excess: Callable[[ArrayNamespace, Any], Any] | None = None,
    is_exact_if_whole: bool = False,
) -> Sequence[Any]:
    """Apply a function that is off by so many roundoffs of its result, or of `least` if that is larger.

    Half precision is computed in float32 and rounded, which leaves `half_roundoffs`. With `operands_round`,
    the function first scales or squares its operands, which acts as an error in them. `excess` gives
    the further roundoffs at each operand, where XLA's formula is known to be poor.
    """
    xp, operands, is_real = step.xp, step.operands, step.operands[0].dtype.kind != "c"
    if operands_round:
        operands = [step.perturb(x, unit=step.storage_unit, stream=2 + i) for i, x in enumerate(operands)]
    if step.rule.domain and is_real and xp.may_hold(lambda: _is_outside(operands[0], step.rule.domain)):
        operands = [_mirror_into(xp, operands[0], step.rule.domain), *operands[1:]]
    value = step.result if operands is step.operands else step.compute(operands)[0]
    size = xp.derive(_at_least, value, least) if least else None
    if excess and is_real:
        roundoffs = roundoffs + excess(xp, operands[0])
    if is_exact_if_whole:
        size = _zero_where_whole(step, None, value, value, *step.operands)
    # Beside a rounding to half precision, float32's error counts only where it is absolute.
    if step.unit <= FLOAT32 or least:
        value = step.perturb(value, roundoffs, size=size, unit=step.storage_unit)
    if step.unit > FLOAT32:
        value = _add_rounding(step, value, half_roundoffs)
    return [xp.clip(value, *step.rule.bounds) if step.rule.bounds and is_real else value]


def _is_outside(x: Any, domain: Any) -> Any:
    low, high = domain
    return (x < low) | (x > high) if math.isfinite(high) else x < low


def _mirror_into(xp: ArrayNamespace, x: Any, domain: Interval) -> Any:
    """Mirror an operand back into the domain, where only noise has taken it out."""
    low, high = domain
    mirrored = low + xp.abs(x - low) if low else xp.abs(x)
    mirrored = high - xp.abs(high - mirrored) if math.isfinite(high) else mirrored
    inside = (x >= low) & (x <= high)
    return xp.where(xp.lane_zero(inside) & ~inside, mirrored, x)


def _at_least(xp: ArrayNamespace, value: Any, least: Any) -> Any:
    return xp.maximum(xp.abs(value), least)


def excess_of_log1p(xp: ArrayNamespace, x: Any) -> Any:
    """Return the error of the rational function that XLA uses where |x| < √2 - 1, which shows in float64.

    Measured on jax 0.8.0 and 0.10.2, it falls from 237 roundoffs at the negative end to 4.5 at -0.357, as
    x^27 does.
    """
    if x.dtype != np.float64:
        return 0.0
    nearness = x / (1 - math.sqrt(2))
    return xp.where((nearness > 0) & (nearness <= 1), 237 * nearness**27, 0)


def excess_of_atanh(xp: ArrayNamespace, x: Any) -> Any:
    """Return the error of (log1p(x) - log1p(-x)) / 2, of which the inexact term is 0.6 near √2 - 1."""
    return 0.6 * excess_of_log1p(xp, -xp.abs(x))


def excess_of_cbrt(xp: ArrayNamespace, x: Any) -> Any:
    """Return the error of jax 0.8's x^(1/3). The exponent is off by half a roundoff, which ln x magnifies."""
    return xp.nan_to_num(xp.abs(xp.log(xp.abs(x))) / 6, posinf=0.0)


def excess_of_polygamma(xp: ArrayNamespace, order: Any) -> Any:
    """Return the error of the factor exp(lgamma(order + 1)). The order must be whole, so it gets no noise."""
    return SPECIAL * lax.lgamma(order + 1)


def square_root(step: Step) -> Sequence[Any]:
    return function(step, ROUNDING, is_exact_if_whole=True)


@_with_constants
def power(step: Step) -> Sequence[Any]:
    """Raise to a real power, which counts as two elementary functions: a logarithm and an exponential."""
    return function(step, 2 * ELEMENTARY, is_exact_if_whole=True)


def gate(step: Step, **options: Any) -> Sequence[Any]:
    """Apply a function that may gate a value, as in GELU and SiLU.

    There it is as often written 1 + erf or 1 + tanh. That form has an absolute error, of one rounding of the
    function's upper bound.
    """
    assert step.rule.bounds is not None
    least = ROUNDING / ELEMENTARY * step.rule.bounds[1] if step.facts.is_gate else 0.0
    return function(step, least=least, **options)


def incomplete_function(step: Step, is_probability: bool = True) -> Sequence[Any]:
    """Apply an incomplete gamma or beta function.

    These are exp(t), where terms as large as lgamma's cancel in t. So the smaller tail has a relative error
    of that many roundoffs. Lanczos's lgamma shifts by about 8.
    """
    value = function(step, SPECIAL, operands_round=True)[0]
    shapes = step.operands[:-1]
    shifted = sum(shapes) + 8 * len(shapes)
    tail = jnp.minimum(value, 1 - value) if is_probability else value
    value = step.perturb(value, 1.0, size=tail * shifted * jnp.log(shifted), unit=step.storage_unit, stream=1)
    return [jnp.clip(value, 0, 1) if is_probability else value]


def narrowed_argument(step: Step) -> Sequence[Any]:
    """Add the noise of a 64-bit argument that JAX rounds on entry, while NumPy code sees all of it."""
    value = step.result
    size = None if jnp.iscomplexobj(value) else _zero_where(step, is_whole(value, xp=step.xp), None, value)
    return [step.perturb(value, size=size)]


def modulus(step: Step) -> Sequence[Any]:
    """Take a complex number's modulus, with four roundings: two squares, a sum and a root."""
    return [step.perturb(step.result, 2 * ROUNDING)]


def unknown_operation(step: Step) -> Sequence[Any]:
    """Run an operation that has no rule. Its operands get noise too, in case it cancels."""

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
