"""Noise rules for operations on single elements."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..comparison.tolerances import is_inexact
from .lanes import clean
from .step import FLOAT32, ROUNDING, Rule, Step, is_whole

# Libraries promise one to three units in the last place for the elementary functions, and several
# times that for the special ones, which they build from the elementary.
ELEMENTARY = 1.5
_SPECIAL = 6.0
# An operand this large that absorbs the other is an attention mask, which every program absorbs alike.
_MASK = 2.0**24


def _rounded(step: Step, value: Any, roundoffs: float = ROUNDING, size: Any = None) -> Any:
    if step.op.outputs[0].dtype == np.float16 and step.unit > FLOAT32:
        # float16 is subnormal below 6e-5, where the error stops shrinking with the value.
        size = jnp.abs(value if size is None else size)
        size = jnp.where(size > 0, jnp.maximum(size, np.float32(np.finfo(np.float16).tiny)), size)
    return step.shake(value, roundoffs, size=size)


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
    number = functools.partial(np.asarray, dtype=total.dtype)
    absorbed = lax.lt(smaller, lax.mul(total, number(np.finfo(total.dtype).eps / 2)))
    exact = lax.bitwise_or(
        lax.eq(smaller, number(0)), lax.bitwise_and(absorbed, lax.ge(total, number(_MASK)))
    )
    return lax.select(exact, lax.full_like(total, 0), lax.max(total, smaller))


def _with_constants(rule: Rule) -> Rule:
    """A constant such as 0.999 is rounded once, and that one error enters every element on every trip.

    So it builds up over a loop, where a rewrite that spells the constant as 1 - 0.001 has another.
    """

    def shaken(step: Step) -> Sequence[Any]:
        if step.unit > FLOAT32:
            return rule(step)
        alike = dataclasses.replace(step, salt=1)
        pairs = zip(step.op.inputs, step.operands, strict=True)
        operands = [alike.shake(x) if var in step.facts.decimals else x for var, x in pairs]
        return rule(dataclasses.replace(step, operands=operands))

    return shaken


def _add(step: Step) -> Sequence[Any]:
    if step.op.inputs[0] in step.facts.from_bits:
        return [step.result]  # A uniform draw: random bits in [1, 2), less one.
    size = _size_of_sum(step.result, *step.operands)
    inexact = _unless_whole(step, size, *step.operands)
    if inexact is not size and step.facts.factors_of(step.op.outputs[0]):
        # (q - zero) * scale may become q * scale - zero * scale. Only a mask's ones stay exact then.
        a, b = map(jnp.abs, step.operands)
        inexact = jnp.where((jnp.minimum(a, b) > 1) & (jnp.maximum(a, b) < _MASK), size, inexact)
    return [_rounded(step, step.result, size=inexact)]


def _scale(step: Step) -> Sequence[Any]:
    product, size = step.result, None
    if jnp.iscomplexobj(product):
        return [step.shake(product, 2 * ROUNDING)]  # Each part is two products and a sum.
    factors = list(zip(step.op.inputs, step.operands, strict=True))[step.op.name == "div" :]
    if any(var.literal is not None and abs(math.frexp(float(var.literal))[0]) == 0.5 for var, _ in factors):
        return [product]  # A power of two.
    for var, value in factors:
        if var.literal is None and step.facts.may_be_whole(var):
            size = jnp.where(jnp.abs(value) == 1, 0, product if size is None else size)
    if step.may_be_whole:
        size = _unless_whole(step, product if size is None else size, product, *step.operands)
    return [_rounded(step, product, size=size)]


def _power(step: Step) -> Sequence[Any]:
    exponent = step.op.params.get("y", 2)
    if exponent in (0, 1):
        return [step.result]
    # Repeated multiplication rounds once per factor, and a negative power once more.
    roundings = (abs(exponent) - (exponent > 0)) * (4 if jnp.iscomplexobj(step.result) else 1)
    size = _unless_whole(step, step.result, step.result, *step.operands)
    return [_rounded(step, step.result, ROUNDING * math.sqrt(roundings), size)]


def _cast(step: Step) -> Sequence[Any]:
    source, target = step.op.inputs[0].dtype, step.op.outputs[0].dtype
    value = step.result
    if step.unit <= FLOAT32:
        return [step.shake(value)] if is_inexact(source) and step.facts.noisy & {*step.op.inputs} else [value]
    # XLA may skip this rounding when it fuses, so it is noise even on an exact operand.
    digits = step.op.params.get("mantissa_bits", jnp.finfo(target).nmant)
    exact = value == lax.reduce_precision(value, 8 if value.itemsize == 4 else 11, digits)
    return [_rounded(step, value, size=jnp.where(exact, 0, value))]


def _function(
    step: Step,
    roundoffs: float = ELEMENTARY,
    domain: tuple[float, float] | None = None,
    bounds: tuple[float, float] | None = None,
    least: float = 0.0,
    operands_round: bool = False,
) -> Sequence[Any]:
    """`domain` and `bounds` keep noise from making NaN. Below `least`, the error is absolute."""
    operands, is_real = list(step.operands), not jnp.iscomplexobj(step.operands[0])
    if operands_round:
        operands = [step.shake(x, unit=step.held_unit, stream=2 + i) for i, x in enumerate(operands)]
    if domain is not None and is_real:
        low, high = domain
        mirrored = low + jnp.abs(operands[0] - low) if low else jnp.abs(operands[0])
        mirrored = high - jnp.abs(high - mirrored) if math.isfinite(high) else mirrored
        inside = (operands[0] >= low) & (operands[0] <= high)
        operands[0] = jnp.where(clean(inside) & ~inside, mirrored, operands[0])
    value = step.compute(operands)[0]
    size = jnp.maximum(jnp.abs(value), least) if least else None
    if step.op.name in ("sqrt", "pow"):
        size = _unless_whole(step, value, value, *step.operands)
    if step.unit > FLOAT32:
        # Half precision is computed in float32 and rounded once, but for the logistic, which XLA expands.
        value = _rounded(step, value, ROUNDING * (2 if step.op.name == "logistic" else 1))
    else:
        value = step.shake(value, roundoffs, size=size)
    return [jnp.clip(value, *bounds) if bounds and is_real else value]


def _gate(step: Step, **options: Any) -> Sequence[Any]:
    """Where it gates a value, as in GELU and SiLU, it is as often written 1 + erf or 1 + tanh."""
    factors = step.facts.factors_of(step.op.outputs[0])
    gates = bool(factors) and all(var.literal is None for var in factors)
    return _function(step, least=gates * ROUNDING / ELEMENTARY * options["bounds"][1], **options)


def _incomplete(step: Step, is_probability: bool = True) -> Sequence[Any]:
    """The incomplete gamma and beta functions are exp(t), where terms as large as lgamma's cancel in t.

    So the smaller tail has a relative error of that many roundoffs. Lanczos's lgamma shifts by about 8.
    """
    value = _function(step, roundoffs=_SPECIAL, operands_round=True)[0]
    shapes = step.operands[:-1]
    shifted = sum(shapes) + 8 * len(shapes)
    tail = jnp.minimum(value, 1 - value) if is_probability else value
    value = step.shake(value, 1.0, size=tail * shifted * jnp.log(shifted), unit=step.held_unit, stream=1)
    return [jnp.clip(value, 0, 1) if is_probability else value]


def _narrowed(step: Step) -> Sequence[Any]:
    """A 64-bit argument that JAX rounds on entry, while NumPy code sees all of it."""
    value = step.result
    return [step.shake(value, size=None if jnp.iscomplexobj(value) else jnp.where(is_whole(value), 0, value))]


def _modulus(step: Step) -> Sequence[Any]:
    return [step.shake(step.result, 2 * ROUNDING)]


def _with(**options: Any) -> Rule:
    return functools.partial(_function, **options)


_POSITIVE, _UNIT = (0.0, math.inf), (-1.0, 1.0)

ARITHMETIC: dict[str, Rule] = {
    **dict.fromkeys(("add", "add_any", "sub"), _with_constants(_add)),
    **dict.fromkeys(("mul", "div"), _with_constants(_scale)),
    **dict.fromkeys(("integer_pow", "square"), _power),
    **dict.fromkeys(("convert_element_type", "reduce_precision"), _cast),
    **dict.fromkeys(("abs", "sign"), _modulus),
    "name": _narrowed,
    "sqrt": _with(roundoffs=ROUNDING, domain=_POSITIVE),
    "pow": _with_constants(_with(roundoffs=2 * ELEMENTARY)),
    **dict.fromkeys(("fma", "fmuladd", "one_minus_square"), _with(roundoffs=ROUNDING, operands_round=True)),
}

FUNCTIONS: dict[str, Rule] = {
    **dict.fromkeys("exp expm1 exp2m1 tan sinh cosh asinh atan atan2 cbrt".split(), _function),
    **dict.fromkeys("tanpi atanpi atan2pi log2p1".split(), _function),
    "exp2": _with(operands_round=True),  # Lowered as exp(x ln 2).
    **dict.fromkeys(("log", "log2", "rsqrt"), _with(domain=_POSITIVE)),
    **dict.fromkeys(("sin", "cos", "sinpi", "cospi", "tanh", "erf"), _with(bounds=_UNIT)),
    **dict.fromkeys(("asin", "acos", "atanh", "asinpi", "acospi"), _with(domain=_UNIT)),
    "logistic": functools.partial(_gate, bounds=(0.0, 1.0)),
    "log1p": _with(domain=(-1.0, math.inf)),
    "acosh": _with(domain=(1.0, math.inf)),
    "erf_inv": _with(domain=_UNIT, operands_round=True),
    "erfc": functools.partial(_gate, bounds=(0.0, 2.0), operands_round=True),
    **dict.fromkeys(("lgamma", "digamma"), _with(roundoffs=_SPECIAL, least=1.0)),
    **dict.fromkeys(
        "bessel_i0e bessel_i1e polygamma zeta random_gamma_grad".split(),
        _with(roundoffs=_SPECIAL, operands_round=True),
    ),
    **dict.fromkeys(("igamma", "igammac", "regularized_incomplete_beta"), _incomplete),
    "igamma_grad_a": functools.partial(_incomplete, is_probability=False),
}
