"""Methods for operations that add many terms, in an order that the backend chooses.

Adding K terms t one by one to a total y has an error variance of (0.43 u)² (K (Σt²/6 + y²/3) + y²).
Perturbing each term by a relative amount gives the Σt² part, and perturbing the total gives the rest. So
no rule squares anything, and none needs a second matrix product.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...programs.program import Op
from ..namespaces import ArrayNamespace
from .elementwise import size_of_narrowing
from .rule import ROUNDING, OpFacts, Step, is_whole
from .widths import FLOAT32

# Backends add in blocks and then add the blocks, so a run of roundings is at most about this long.
DOT_BLOCK = 512
SUM_BLOCK = 64
# Perturbing an operand copies it for each lane. Above this many elements, that is likely a weight matrix.
LARGE = 1 << 16
# Equal terms all round the same way while the total stays between two powers of two. A run of n of them
# is then off by up to n/4 roundoffs, and typically by 0.43 n/8. Up to this length, that is no more than
# the random error, 0.43 √(n/2), so it is not worth looking for.
_SHORT_RUN = 32


def run_length(terms: int, block: int) -> float:
    """Return how many roundings follow one another in a sum of so many terms."""
    return max(min(terms, block), min(terms / block, math.sqrt(terms)))


def _noisy_sum(step: Step, run: float, which: int, axes: Sequence[int], unit: float) -> Any:
    """Return the sum, with noise added to operand `which` along the summed `axes`, and then to the total."""
    inexact, operands = _inexactness(step, unit, step.operands), list(step.operands)
    if step.unit > unit:
        # A product in half precision may be split, as across devices, and then its parts round too.
        operands[which] = step.perturb(operands[which], inexact * ROUNDING, axes=axes, stream=1)
    else:
        roundoffs = inexact * ROUNDING * math.sqrt(run / 6 + 1)
        operands[which] = step.perturb(operands[which], roundoffs, unit=unit, axes=axes, stream=1)
    total = step.compute(operands)[0]
    total = step.perturb(total, inexact * ROUNDING * math.sqrt(run / 3 + 1), unit=unit)
    if run <= _SHORT_RUN:
        return total
    are_alike = step.xp.derive(_terms_are_alike, *step.operands)
    if not step.xp.may_hold(lambda: are_alike):
        return total
    # Equal terms all round the same way, so their errors add up, and do so alike in every row.
    bias = inexact * are_alike * np.float32(ROUNDING * run / 8)
    one = np.ones((1,) * total.ndim, np.finfo(total.dtype).dtype)
    return total * step.perturb(one, bias, unit=unit, stream=3)


def _inexactness(step: Step, unit: float, terms: Sequence[Any]) -> Any:
    """Return a factor for a sum's noise: 0 if the sum is exact in any order, and else 1."""

    def are_whole() -> bool:
        # The smallest operand is the quickest to show a fraction.
        return all(step.xp.derive(_is_all_whole, x) for x in sorted(terms, key=np.size))

    if not (step.may_be_whole and step.xp.may_hold(are_whole)):
        return 1.0
    return 1.0 - step.xp.derive(_is_exact_sum, step.result, 1 / unit, *terms)


def _is_all_whole(xp: ArrayNamespace, x: Any) -> Any:
    return is_whole(x, xp=xp).all()


def _is_exact_sum(xp: ArrayNamespace, total: Any, largest: Any, *operands: Any) -> Any:
    """Return 1 if whole numbers were summed, all small enough for every order to give the same total.

    Partial sums may exceed a total that cancels, so the terms must leave four bits of the significand free.
    """
    small = [xp.all(is_whole(x, xp=xp) & (xp.abs(x) < largest / 16)) for x in operands]
    return xp.all(xp.array([*small, xp.all(xp.abs(total) <= largest)])).astype(np.float32)


def _terms_are_alike(xp: ArrayNamespace, *operands: Any) -> Any:
    """Return whether the terms of a sum or a product are mostly equal."""
    small, *large = (xp.lane_zero(x).real for x in sorted(operands, key=lambda x: x.size))
    least, greatest = small.min(), small.max()
    if large:
        # Reading a weight matrix costs as much as the product, so the small operand is tested first.
        return xp.lazy_and(greatest - least == 0, lambda: xp.ptp(large[0]) == 0, large[0].size > LARGE)
    # It is enough that most terms are the least or the greatest, as in smoothed labels. Zeros round
    # nothing. Three quarters is a choice: it lies midway between a bare majority and all.
    is_extreme = (small == least) | (small == greatest)
    if not xp.may_hold(lambda: xp.count_nonzero(is_extreme) > small.size / 2):
        return False
    return xp.mean(is_extreme & (small != 0), dtype="float32") > 0.75


def matrix_product(step: Step) -> Sequence[Any]:
    contracted = step.op.params["dimension_numbers"][0]
    return _noisy_product(
        step, math.prod(step.op.inputs[0].shape[axis] for axis in contracted[0]), contracted
    )


def convolution(step: Step) -> Sequence[Any]:
    filters = step.op.inputs[1]
    return _noisy_product(
        step, filters.size // filters.shape[step.op.params["dimension_numbers"].rhs_spec[0]]
    )


def ragged_product(step: Step) -> Sequence[Any]:
    """Multiply by groups. Groups along the summed axis, as in a weight gradient, add only their own terms."""
    numbers, shape = step.op.params["ragged_dot_dimension_numbers"], step.op.inputs[0].shape
    contracted, (ragged,) = numbers.dot_dimension_numbers[0], numbers.lhs_ragged_dimensions
    terms = math.prod(shape[axis] for axis in contracted[0])
    (total,) = _noisy_product(step, terms, contracted)
    if ragged not in contracted[0] or step.unit > FLOAT32:
        return [total]
    # The sizes are known only at run time, so the noise of the longest possible sum is scaled down.
    sizes, run = step.operands[2], run_length(terms, DOT_BLOCK)
    own = sizes.reshape(-1, sizes.shape[-1]).max(0) * (terms // shape[ragged])
    share = jnp.sqrt((jnp.minimum(own, run) / 3 + 1) / (run / 3 + 1)).astype(total.dtype)
    scaled = step.result + (total - step.result) * jnp.expand_dims(share, range(1, total.ndim))
    return [jnp.where(jnp.isfinite(total), scaled, total)]


def factor_to_perturb(op: Op, facts: OpFacts) -> int:
    """Return which operand of a product gets the noise of its terms.

    The same perturbed operand serves a whole row of results, so it should be the one with more rows: the
    activations, whose errors then average out over a batch as the real ones do.
    """
    (lhs, rhs), noisy = op.inputs[:2], [operand.is_noisy for operand in facts.operands[:2]]
    if noisy[0] != noisy[1]:
        return noisy.index(True)
    return int((rhs.size > lhs.size) == (noisy[0] or max(lhs.size, rhs.size) <= LARGE))


def _noisy_product(step: Step, terms: int, axes: Sequence[Sequence[int]] | None = None) -> Sequence[Any]:
    """Sum so many products, along `axes` of each operand. Half precision is added in float32."""
    op = step.op
    lhs, rhs = op.inputs[:2]
    axes = axes or (range(len(lhs.shape)), range(len(rhs.shape)))
    if not all(jnp.issubdtype(var.dtype, jnp.inexact) for var in (lhs, rhs)):
        return [step.perturb(step.result)]
    which = factor_to_perturb(op, step.facts)
    total = _noisy_sum(step, run_length(terms, DOT_BLOCK), which, axes[which], step.storage_unit)
    if step.unit > FLOAT32:
        total = step.perturb(total, size=size_of_narrowing(step, total), stream=2)
    return [total]


def reduction(step: Step) -> Sequence[Any]:
    axes = step.op.params["axes"]
    return _noisy_reduction(step, math.prod(step.op.inputs[0].shape[axis] for axis in axes), axes)


def window(step: Step) -> Sequence[Any]:
    return _noisy_reduction(
        step, math.prod(step.op.params["window_dimensions"]), range(step.operands[0].ndim)
    )


def _noisy_reduction(step: Step, terms: int, axes: Sequence[int]) -> Sequence[Any]:
    return [_noisy_sum(step, run_length(terms, SUM_BLOCK), 0, axes, step.unit) if terms > 1 else step.result]


def across_devices(step: Step) -> Sequence[Any]:
    names = step.op.params.get("axes", step.op.params.get("axis_name"))
    names = names if isinstance(names, tuple) else (names,)
    shape = step.op.inputs[0].shape
    terms = math.prod(shape[name] if isinstance(name, int) else lax.axis_size(name) for name in names)

    def perturb(value: Any, roundoffs: float, stream: int) -> Any:
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            return value
        whole = is_whole(value) & (jnp.abs(value) < 1 / step.unit) if step.may_be_whole else False
        return step.perturb(value, ROUNDING * roundoffs, size=jnp.where(whole, 0, value), stream=stream)

    totals = step.compute([perturb(x, math.sqrt(terms / 6), 1) for x in step.operands])
    return [perturb(total, math.sqrt(terms / 3 + 1), 0) for total in totals]


def running_sum(step: Step) -> Sequence[Any]:
    """Round each partial sum, so that all later ones inherit its error, as in a plain loop."""
    totals, axis = step.result, step.op.params["axis"]
    inexact = _inexactness(step, step.unit, step.operands)
    terms = step.perturb(step.operands[0], inexact * ROUNDING, size=totals, axes=[axis], stream=1)
    # A tree of partial sums does not share its last few roundings between neighbours.
    return [step.perturb(step.compute([terms])[0], inexact * 2 * ROUNDING)]


def multiplication(step: Step, which: int = 0) -> Sequence[Any]:
    """Multiply many factors, each of which brings one relative rounding. Ones and zeros bring none."""
    operands = list(step.operands)
    factors = operands[which]
    size = jnp.where(jnp.abs(factors) == 1, 0, factors) if step.may_be_whole else None
    operands[which] = step.perturb(factors, size=size, axes=range(factors.ndim))
    return step.compute(operands)


def running_logsumexp(step: Step) -> Sequence[Any]:
    """Count four roundings for each step: a difference, an exponential, a logarithm and a sum."""
    length = step.op.inputs[0].shape[step.op.params["axis"]]
    size = jnp.maximum(jnp.abs(step.result), 1)
    return [step.perturb(step.result, 2 * ROUNDING * math.sqrt(run_length(length, SUM_BLOCK)), size=size)]


def scatter_add(step: Step) -> Sequence[Any]:
    """Add updates one by one. Only the indices tell how many each element gets."""
    operand, indices, updates = step.operands
    inexact = _inexactness(step, step.unit, [operand, updates])
    nothing = jnp.zeros_like(operand)
    count = jnp.abs(step.compute([nothing, indices, jnp.ones_like(updates)])[0]) - (operand == 0)
    count = jnp.maximum(count, 0)
    errors = step.perturb(updates, 16 * ROUNDING, axes=range(updates.ndim), stream=1) - updates
    errors = jnp.where(jnp.isfinite(errors), errors / 16, 0)  # Drawn 16 times larger, to survive rounding.
    total = step.result + step.compute([nothing, indices, errors])[0] * (inexact * jnp.sqrt(count / 6))
    return [step.perturb(total, inexact * ROUNDING * jnp.sqrt(count / 3 + (count > 0)))]


def fourier(step: Step) -> Sequence[Any]:
    """Count a twiddle and a sum for each of the log N stages. Their errors spread over the transform."""
    signal, lengths = step.operands[0], step.op.params["fft_lengths"]
    roundoffs = 2 * ROUNDING * math.sqrt(math.log2(max(math.prod(lengths), 2)))
    axes = range(signal.ndim - len(lengths), signal.ndim)
    spectrum = step.compute([step.perturb(signal, roundoffs, axes=axes, stream=1)])[0]
    return [step.perturb(spectrum, roundoffs / 2)]
