"""The exact methods of elementwise operations. Each uses only identities that hold for all real numbers."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from ..rules.widths import unit_roundoff
from .terms import Oracle, Terms, blend, where, whole
from .values import Exact, ExactMethod, ExactStep, Exponent, flatten, is_real, merge

# Larger arrays are not variances, and remembering each element would cost more than the run.
_MOST_REMEMBERED = 4096
# Larger whole exponents are left to an unknown function.
_HIGHEST_POWER = 64


def on_finite(method: ExactMethod) -> ExactMethod:
    """Restrict a method to finite operands, since 0 * inf is not 0."""
    return lambda step: method(step) if all(map(is_finite, step.operands)) else step.unknown_elements()


def is_finite(value: Exact) -> bool:
    return value.masked is None and (value.wide is None or bool(np.isfinite(value.wide).all()))


def _is_float(step: ExactStep) -> bool:
    return is_real(step.op.inputs[0].dtype)


def _is_boolean(step: ExactStep) -> bool:
    return bool(step.op.inputs[0].dtype == np.bool_)


def identity(step: ExactStep) -> list[Exact]:
    return step.operands


def _times(a: Exponent | None, b: Exponent | None) -> Exponent | None:
    return Exponent(a.log + b.log, a.exp * b.exp) if a and b else a or b


def _inverse(a: Exponent | None, oracle: Oracle) -> Exponent | None:
    return a and Exponent(-a.log, oracle.reciprocal(a.exp))


def _sum(a: Exact, b: Exact, oracle: Oracle) -> Exact:
    masked = a.masked + b.masked - a.masked * b.masked if a.masked and b.masked else a.masked or b.masked
    scale = a.scale or b.scale
    if a.scale and b.scale and not oracle.equal(a.scale.log, b.scale.log).all():
        scale = None
    return Exact(
        a.terms + b.terms,
        masked=masked,
        shift=_times(a.shift, b.shift),
        scale=scale,
        span=(a.span[0] + b.span[0], a.span[1] + b.span[1]),
    )


def _negative(a: Exact, oracle: Oracle) -> Exact:
    return Exact(-a.terms, shift=_inverse(a.shift, oracle), scale=a.scale, span=(-a.span[1], -a.span[0]))


def add(step: ExactStep) -> list[Exact]:
    a, b = step.aligned
    return step.unknown_elements() if _is_boolean(step) else [_sum(a, b, step.oracle)]


def subtract(step: ExactStep) -> list[Exact]:
    a, b = step.aligned
    if not is_finite(b):
        return step.unknown_elements()
    negative = _negative(b, step.oracle)
    return [dataclasses.replace(_sum(a, negative, step.oracle), offset=negative.shift if a.shift else None)]


@on_finite
def negate(step: ExactStep) -> list[Exact]:
    return [_negative(step.operands[0], step.oracle)]


def multiply(step: ExactStep) -> list[Exact]:
    a, b = step.aligned
    for x, factor in ((a, b), (b, a)):
        if x.masked and is_finite(factor) and factor.wide is not None and (factor.wide > 0).all():
            return [Exact(x.terms * factor.terms, masked=x.masked)]
    if not (is_finite(a) and is_finite(b)):
        return step.unknown_elements()
    is_square = step.op.inputs[0] is step.op.inputs[1] and _is_float(step)
    largest = math.inf if _is_float(step) else max(map(abs, a.span)) * max(map(abs, b.span))
    product = Exact(
        a.terms * b.terms,
        scale=_times(a.scale, b.scale),
        span=(-largest, largest) if largest < 2**64 else (-math.inf, math.inf),
        is_nonnegative=is_square or (a.is_nonnegative and b.is_nonnegative),
    )
    return [remembered(product, step.oracle)]


@on_finite
def divide(step: ExactStep) -> list[Exact]:
    if not _is_float(step):
        return step.unknown_elements()
    (a, b), oracle = step.aligned, step.oracle
    quotient = Exact(
        a.terms * _reciprocal(b, oracle),
        scale=_times(a.scale, _inverse(b.scale, oracle)),
        is_nonnegative=a.is_nonnegative and b.wide is not None and bool((b.wide > 0).all()),
    )
    return [remembered(quotient, oracle)]


def _reciprocal(a: Exact, oracle: Oracle) -> Terms:
    """Invert a value. A masked softmax's denominator is an unknown function, so its scale comes out first."""
    if not (a.scale and a.terms.has_choices):
        return oracle.reciprocal(a.terms)
    inverse = oracle.reciprocal(a.scale.exp)
    return oracle.reciprocal(a.terms * inverse) * inverse


def remembered(value: Exact, oracle: Oracle) -> Exact:
    """Tell the oracle of a sum of squares, so that it knows the same number when it is written otherwise."""
    if value.is_nonnegative and value.terms.degree and math.prod(value.terms.shape) <= _MOST_REMEMBERED:
        oracle.learn_nonnegative(value.terms)
    return value


def _power(step: ExactStep, exponent: int) -> list[Exact]:
    a, is_float = step.aligned[0], _is_float(step)
    if abs(exponent) > _HIGHEST_POWER or (exponent < 0 and not is_float):
        return step.unknown_elements()
    base = _reciprocal(a, step.oracle) if exponent < 0 else a.terms
    return [Exact(base ** abs(exponent), is_nonnegative=is_float and exponent > 0 and exponent % 2 == 0)]


square = on_finite(lambda step: _power(step, 2))
integer_power = on_finite(lambda step: _power(step, step.op.params["y"]))
one_minus_square = on_finite(lambda step: [Exact(1 - step.operands[0].terms ** 2)])


@on_finite
def power(step: ExactStep) -> list[Exact]:
    """Spell a power with one known exponent, if that is whole or half of a whole, by products and roots."""
    base, exponents = step.aligned[0], step.operands[1].known
    if _is_float(step) and exponents is not None and len(np.unique(exponents)) == 1:
        exponent = float(exponents.flat[0])
        if exponent.is_integer():
            return _power(step, int(exponent))
        if abs(exponent) == 0.5:
            root = _root(base.terms, step.oracle)
            return [Exact(root if exponent > 0 else step.oracle.reciprocal(root))]
    return step.unknown_elements()


def _function(formula: Callable[[Exact, Oracle], Exact | Terms]) -> ExactMethod:
    """Make the method of a function of one finite real number."""

    def method(step: ExactStep) -> list[Exact]:
        if not (_is_float(step) and is_finite(step.operands[0])):
            return step.unknown_elements()
        result = formula(step.operands[0], step.oracle)
        return [result if isinstance(result, Exact) else Exact(result)]

    return method


def _root(x: Terms, oracle: Oracle) -> Terms:
    return oracle.elementwise("sqrt", x)


def _exponential(x: Terms, oracle: Oracle) -> tuple[Terms, Terms]:
    """Return exp(x) as a numerator and a denominator, exp(x / 2) and exp(-x / 2), so that exp(0) is 1."""
    return oracle.elementwise("exp", x), oracle.elementwise("exp", -x)


def _shifted_exponential(x: Exact, oracle: Oracle) -> tuple[Terms, Terms]:
    if x.shift is None:
        return _exponential(x.terms, oracle)
    top, bottom = _exponential(x.terms - x.shift.log, oracle)
    return top * x.shift.exp, bottom


def exponential_of(x: Exact, oracle: Oracle) -> Exact:
    top, bottom = _shifted_exponential(x, oracle)
    terms = top * oracle.reciprocal(bottom)
    terms = terms * (1 - x.masked) if x.masked else terms
    return Exact(terms, scale=x.shift, offset=x.offset, is_nonnegative=True)


def exp(step: ExactStep) -> list[Exact]:
    return [exponential_of(step.operands[0], step.oracle)] if _is_float(step) else step.unknown_elements()


def logarithm_of(x: Exact, oracle: Oracle) -> Exact:
    rest = x.terms * oracle.reciprocal(x.scale.exp) if x.scale else x.terms
    logarithm = where(oracle.note(rest).equals(1), rest - 1, oracle.elementwise("log", rest))
    # Later reciprocals of this factor must be those that a division would give.
    factor = oracle.reciprocal(oracle.reciprocal(rest)) if rest.has_choices else rest
    shift = _times(Exponent(logarithm, factor), x.scale)
    return Exact(logarithm + x.scale.log if x.scale else logarithm, shift=shift)


def _logistic(x: Exact, oracle: Oracle) -> Terms:
    top, bottom = _shifted_exponential(x, oracle)
    return top * oracle.reciprocal(top + bottom)


sqrt = _function(lambda x, oracle: _root(x.terms, oracle))
rsqrt = _function(lambda x, oracle: oracle.reciprocal(_root(x.terms, oracle)))
expm1 = _function(lambda x, oracle: exponential_of(x, oracle).terms - 1)
log = _function(logarithm_of)
log1p = _function(lambda x, oracle: logarithm_of(Exact(x.terms + 1), oracle))
logistic = _function(_logistic)
tanh = _function(lambda x, oracle: _logistic(Exact(x.terms * 2), oracle) * 2 - 1)


def _odd(name: str, x: Terms, oracle: Oracle) -> Terms:
    return oracle.elementwise(name, x) - oracle.elementwise(name, -x)


sin = _function(lambda x, oracle: _odd("sin", x.terms, oracle))
cos = _function(lambda x, oracle: oracle.elementwise("cos", x.terms) + oracle.elementwise("cos", -x.terms))
erf = _function(lambda x, oracle: _odd("erf", x.terms, oracle))
erfc = _function(lambda x, oracle: 1 - _odd("erf", x.terms, oracle))


def part_of(z: Exact, name: str, dtype: np.dtype, oracle: Oracle) -> Terms:
    """Return the "real" or the "imag" part of complex numbers."""
    return oracle.elementwise((name, dtype), z.terms)


def complex_part(step: ExactStep) -> list[Exact]:
    return [Exact(part_of(step.operands[0], step.op.name, step.op.inputs[0].dtype, step.oracle))]


def is_positive(x: Terms, oracle: Oracle) -> Terms:
    return where(x.equals(0), x, oracle.elementwise("positive", x)).as_choice()


def _sign(x: Terms, oracle: Oracle) -> Terms:
    return is_positive(x, oracle) - is_positive(-x, oracle)


sign = _function(lambda x, oracle: _sign(x.terms, oracle))
absolute = _function(lambda x, oracle: x if x.is_nonnegative else x.terms * _sign(x.terms, oracle))


def _less(step: ExactStep, a: Exact, b: Exact) -> Terms:
    """Return a < b. Integers may have overflowed, so their difference does not tell."""
    oracle, dtype = step.oracle, step.op.inputs[0].dtype
    if is_real(dtype) and is_finite(a) and is_finite(b):
        return is_positive(b.terms - a.terms, oracle)
    return oracle.elementwise(("less", dtype), flatten(a, oracle), flatten(b, oracle)).as_choice()


def comparison(step: ExactStep) -> list[Exact]:
    (a, b), name, dtype = step.aligned, step.op.name, step.op.inputs[0].dtype
    has_nan = any(x.wide is not None and np.isnan(x.wide).any() for x in (a, b))
    # A value is compared with itself to test for NaN.
    if has_nan or step.op.inputs[0] is step.op.inputs[1] or not (is_real(dtype) or _is_whole(dtype)):
        return step.unknown_elements()
    if name in ("eq", "ne"):
        differs = _less(step, a, b) + _less(step, b, a)
        return [Exact(differs if name == "ne" else 1 - differs)]
    strict = _less(step, a, b) if name in ("lt", "ge") else _less(step, b, a)
    return [Exact(strict if name in ("lt", "gt") else 1 - strict)]


def _is_whole(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def as_shift(terms: Terms, oracle: Oracle) -> Exact:
    """Mark a maximum as something that `exp` takes out, so that it cancels in a softmax."""
    return as_factor(Exact(terms), oracle)


def as_factor(x: Exact, oracle: Oracle) -> Exact:
    """Mark a whole value so, for the identity exp(a + b) = exp(a) * exp(b)."""
    factor = exponential_of(dataclasses.replace(x, masked=None), oracle).terms
    return dataclasses.replace(x, shift=Exponent(x.terms, factor))


def _extreme(a: Terms, b: Terms, direction: int, oracle: Oracle) -> Terms:
    gap = a - b
    return (a + b + gap * _sign(gap, oracle) * direction).halved()


def _pick_extreme(a: Exact, b: Exact, direction: int, oracle: Oracle) -> Exact:
    """Return the larger of two real values for a direction of 1, and the smaller for -1."""
    for x, bound in ((a, b), (b, a)):
        if bound.wide is not None and (bound.wide == -direction * np.inf).all():
            return dataclasses.replace(x, known=None, wide=None)
        is_floor = direction == 1 and bound.wide is not None and not bound.wide.any()
        if is_floor and is_finite(x) and oracle.is_nonnegative(x.terms):
            return x
    if is_finite(a) and is_finite(b):
        terms = _extreme(a.terms, b.terms, direction, oracle)
    else:
        terms = oracle.elementwise(("extreme", direction), flatten(a, oracle), flatten(b, oracle))
    return as_shift(terms, oracle) if direction == 1 and (a.shift or b.shift) else Exact(terms)


def extreme(step: ExactStep, direction: int) -> list[Exact]:
    a, b = step.aligned
    return [_pick_extreme(a, b, direction, step.oracle)] if _is_float(step) else step.unknown_elements()


maximum, minimum = functools.partial(extreme, direction=1), functools.partial(extreme, direction=-1)


def clamp(step: ExactStep) -> list[Exact]:
    if not _is_float(step):
        return step.unknown_elements()
    low, x, high = step.aligned
    return [_pick_extreme(_pick_extreme(low, x, 1, step.oracle), high, -1, step.oracle)]


def _logic(formula: Callable[..., Terms]) -> ExactMethod:
    def method(step: ExactStep) -> list[Exact]:
        if not _is_boolean(step):
            return step.unknown_elements()
        return [Exact(formula(*(x.terms for x in step.aligned)))]

    return method


both = _logic(lambda a, b: a * b)
either = _logic(lambda a, b: a + b - a * b)
just_one = _logic(lambda a, b: a + b - a * b * 2)
opposite = _logic(lambda a: 1 - a)


def select(step: ExactStep) -> list[Exact]:
    which, *cases = step.aligned
    if which.known is not None:
        index = which.known.astype(np.int64)
        return [merge(lambda *arrays: np.choose(index[None], arrays, mode="clip"), cases)]
    if not _is_boolean(step) or len(cases) != 2:
        return step.unknown_elements()
    return [choose(which.terms, cases[1], cases[0], is_real(step.op.outputs[0].dtype), step.oracle)]


def choose(condition: Terms, a: Exact, b: Exact, is_float: bool, oracle: Oracle) -> Exact:
    """Return `a` where a boolean is true, and else `b`."""
    if a.masked or b.masked:
        masks = [x.masked or x.terms.map(np.zeros_like) for x in (a, b)]
        # Where one side is surely minus infinity its terms are free, and the other's will do for both.
        is_a_out, is_b_out = (mask.equals(1) & (not mask.degree) for mask in masks)
        terms = blend(condition, a.terms, b.terms)
        if (is_a_out | is_b_out).all():
            terms = where(is_a_out, b.terms, a.terms)
        shift = a.shift if is_b_out.all() else b.shift if is_a_out.all() else None
        return Exact(terms, masked=blend(condition, *masks).as_choice(), shift=shift)
    terms = blend(condition, a.terms, b.terms)
    if is_float and is_finite(a) and is_finite(b):
        terms = _as_extreme(condition, a.terms, b.terms, terms, oracle)
    if a.shift or b.shift:
        return as_shift(terms, oracle)
    return Exact(terms, span=(min(a.span[0], b.span[0]), max(a.span[1], b.span[1])))


def _as_extreme(condition: Terms, a: Terms, b: Terms, terms: Terms, oracle: Oracle) -> Terms:
    """Spell `where(a > b, a, b)` and its like as a maximum or minimum, since a tie makes no difference."""
    if condition.degree != 1:
        return terms
    above, below = is_positive(a - b, oracle), is_positive(b - a, oracle)
    for direction, strict, loose in ((1, above, 1 - below), (-1, below, 1 - above)):
        if (matches := oracle.equal(condition, strict) | oracle.equal(condition, loose)).any():
            terms = where(matches, _extreme(a, b, direction, oracle), terms)
    return terms


def cast(step: ExactStep) -> list[Exact]:
    """Keep a value through a cast that cannot change it. One that may round or wrap is unknown."""
    (x,), source, target = step.operands, step.op.inputs[0].dtype, step.op.outputs[0].dtype
    if source == target:
        return [x]
    if is_real(source) and is_real(target) and _holds(target, source):
        return [dataclasses.replace(x, known=None, wide=None)]
    if _is_whole(source) and (is_real(target) or _is_whole(target)):
        low, high = (0, 1) if source == np.bool_ else x.span
        if all(first <= low and high <= last for first, last in map(_whole_range, (source, target))):
            return [Exact(x.terms.as_choice() if x.terms.degree else x.terms, span=(low, high))]
    if target == np.bool_ and (is_real(source) or _is_whole(source)):
        zero = Exact(whole(np.zeros((1,) * len(step.shape), int)))
        return [Exact(_less(step, x, zero) + _less(step, zero, x))]
    return step.unknown_elements()


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    return wide.itemsize >= 4 and wide.itemsize > narrow.itemsize


def _whole_range(dtype: np.dtype) -> tuple[float, float]:
    """Return the range in which a dtype holds every whole number."""
    if dtype == np.bool_:
        return 0, 1
    if is_real(dtype):
        return (-1 / unit_roundoff(dtype), 1 / unit_roundoff(dtype)) if dtype.itemsize > 1 else (1, 0)
    return np.iinfo(dtype).min, np.iinfo(dtype).max
