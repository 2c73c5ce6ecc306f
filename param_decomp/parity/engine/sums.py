"""Noise rules for operations that add many terms, in an order that the kernel chooses.

Adding K terms t one by one to a total y has an error variance of (0.43 u)² (K (Σt²/6 + y²/3) + y²).
Shaking each term by a relative amount gives the Σt² part, and shaking the total gives the rest. So no
rule squares anything, and none needs a second matrix product.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..programs.program import Op
from .lanes import clean
from .step import FLOAT32, ROUNDING, Rule, Step, is_whole

# Kernels add in blocks and then add the blocks, so a run of roundings is at most about this long.
_DOT_BLOCK = 512
_SUM_BLOCK = 64
# Shaking an operand copies it for each lane. Above this many elements, that is likely a weight matrix.
_LARGE = 1 << 16


def run_length(op: Op) -> float:
    """How many roundings follow one another in a product's or a reduction's sum."""
    shapes, params = [var.shape for var in op.inputs], op.params
    match op.name:
        case "dot_general":
            return _run_length(math.prod(shapes[0][i] for i in params["dimension_numbers"][0][0]), _DOT_BLOCK)
        case "conv_general_dilated":
            features = shapes[1][params["dimension_numbers"].rhs_spec[0]]
            return _run_length(op.inputs[1].size // max(features, 1), _DOT_BLOCK)
        case "ragged_dot_general":
            return _run_length(shapes[0][-1], _DOT_BLOCK)
        case "reduce_sum":
            return _run_length(math.prod(shapes[0][axis] for axis in params["axes"]), _SUM_BLOCK)
        case "reduce_window_sum":
            return _run_length(math.prod(params["window_dimensions"]), _SUM_BLOCK)
    return _run_length(max((max(shape, default=1) for shape in shapes), default=1), _SUM_BLOCK)


def _run_length(terms: int, block: int) -> float:
    return max(min(terms, block), min(terms / block, math.sqrt(terms)))


def _summed(step: Step, which: int, axes: Sequence[int], unit: float) -> Any:
    """The result, with operand `which` shaken along the summed `axes`, and then the total."""
    run = run_length(step.op)
    inexact: Any = 1.0
    if step.may_be_whole:
        inexact = 1.0 - _is_exact(step.result, 1 / unit, *step.operands)
    operands = list(step.operands)
    terms = inexact * ROUNDING * math.sqrt(run / 6 + 1)
    if step.unit > unit:
        # A product in half precision may be split, as across devices, and then its parts round too.
        operands[which] = step.shake(operands[which], inexact * ROUNDING, axes=axes, stream=1)
    else:
        operands[which] = step.shake(operands[which], terms, unit=unit, axes=axes, stream=1)
    total = step.compute(operands)[0]
    total = step.shake(total, inexact * ROUNDING * math.sqrt(run / 3 + 1), unit=unit)
    if run <= 32:
        return total
    # Equal terms all round the same way, so their errors add up, and do so alike in every row.
    bias = inexact * _terms_are_alike(*step.operands) * np.float32(ROUNDING * run / 8)
    return total * step.shake(np.ones((), jnp.finfo(total.dtype).dtype), bias, unit=unit, stream=3)


@jax.jit
def _is_exact(total: Any, largest: Any, *operands: Any) -> Any:
    """Whether whole numbers were summed, all small enough for every order to give the same total."""
    small = [jnp.all(is_whole(x) & (jnp.abs(x) < largest / 16)) for x in operands]
    return jnp.all(jnp.array([*small, jnp.all(jnp.abs(total) <= largest)])).astype(np.float32)


@jax.jit
def _terms_are_alike(*operands: Any) -> Any:
    """Reading a weight matrix costs as much as the product, so that waits until the small operand is."""
    small, *large = (jnp.real(clean(x)) for x in sorted(operands, key=jnp.size))
    if not large:
        # Most may be the least or the greatest, as in smoothed labels. Zeros round nothing.
        return (
            jnp.mean(((small == small.min()) | (small == small.max())) & (small != 0), dtype="float32") > 0.75
        )
    constant = jnp.ptp(small) == 0

    def both() -> Any:
        return constant & (jnp.ptp(large[0]) == 0)

    if large[0].size <= _LARGE or jax.sharding.get_abstract_mesh().manual_axes:
        return both()  # Under shard_map the branches of a cond could differ in type.
    return lax.cond(constant, both, lambda: constant)


def _product(step: Step) -> Sequence[Any]:
    """A matrix product or a convolution, which accumulates half precision in float32 and rounds once."""
    op = step.op
    lhs, rhs = op.inputs[:2]
    every = range(len(lhs.shape)), range(len(rhs.shape))
    axes = op.params["dimension_numbers"][0] if op.name == "dot_general" else every
    if not all(jnp.issubdtype(var.dtype, jnp.inexact) for var in (lhs, rhs)):
        return [step.shake(step.result)]
    # The same shaken operand serves a whole row of results, so it should be the one with more rows:
    # the activations, whose errors then average out over a batch as the real ones do.
    noisy = [var in step.facts.noisy for var in (lhs, rhs)]
    if noisy[0] != noisy[1]:
        which = noisy.index(True)
    else:
        which = int((rhs.size > lhs.size) == (noisy[0] or max(lhs.size, rhs.size) <= _LARGE))
    total = _summed(step, which, axes[which], step.held_unit)
    if step.unit > FLOAT32:
        exact = total == lax.reduce_precision(total, 8, jnp.finfo(op.outputs[0].dtype).nmant)
        total = step.shake(total, size=jnp.where(exact, 0, total), stream=2)
    return [total]


def _reduction(step: Step) -> Sequence[Any]:
    if run_length(step.op) <= 1:
        return [step.result]
    return [_summed(step, 0, step.op.params.get("axes", range(step.operands[0].ndim)), step.unit)]


def _across_devices(step: Step) -> Sequence[Any]:
    names = step.op.params.get("axes", step.op.params.get("axis_name"))
    names = names if isinstance(names, tuple) else (names,)
    shape = step.op.inputs[0].shape
    terms = math.prod(shape[name] if isinstance(name, int) else lax.axis_size(name) for name in names)

    def shake(value: Any, roundoffs: float, stream: int) -> Any:
        if not jnp.issubdtype(value.dtype, jnp.inexact):
            return value
        whole = is_whole(value) & (jnp.abs(value) < 1 / step.unit) if step.may_be_whole else False
        return step.shake(value, ROUNDING * roundoffs, size=jnp.where(whole, 0, value), stream=stream)

    totals = step.compute([shake(x, math.sqrt(terms / 6), 1) for x in step.operands])
    return [shake(total, math.sqrt(terms / 3 + 1), 0) for total in totals]


def _running_sum(step: Step) -> Sequence[Any]:
    """Each partial sum is rounded, and all later ones inherit the error, as in a plain loop."""
    totals, axis = step.result, step.op.params["axis"]
    inexact = 1.0 - _is_exact(totals, 1 / step.unit, *step.operands) if step.may_be_whole else 1.0
    terms = step.shake(step.operands[0], inexact * ROUNDING, size=totals, axes=[axis], stream=1)
    # A tree of partial sums does not share its last few roundings between neighbours.
    return [step.shake(step.compute([terms])[0], inexact * 2 * ROUNDING)]


def _multiplication(step: Step) -> Sequence[Any]:
    """Each factor brings one relative rounding. Ones and zeros bring none."""
    which = 2 if step.op.name == "scatter-mul" else 0
    operands = list(step.operands)
    factors = operands[which]
    size = jnp.where(jnp.abs(factors) == 1, 0, factors) if step.may_be_whole else None
    operands[which] = step.shake(factors, size=size, axes=range(factors.ndim))
    return step.compute(operands)


def _running_logsumexp(step: Step) -> Sequence[Any]:
    length = step.op.inputs[0].shape[step.op.params["axis"]]
    size = jnp.maximum(jnp.abs(step.result), 1)
    return [step.shake(step.result, 2 * ROUNDING * math.sqrt(_run_length(length, _SUM_BLOCK)), size=size)]


def _scatter_add(step: Step) -> Sequence[Any]:
    """Updates arrive one by one, and only the indices tell how many each element gets."""
    operand, indices, updates = step.operands
    inexact = 1.0 - _is_exact(step.result, 1 / step.unit, operand, updates) if step.may_be_whole else 1.0
    nothing = jnp.zeros_like(operand)
    count = jnp.abs(step.compute([nothing, indices, jnp.ones_like(updates)])[0]) - (operand == 0)
    count = jnp.maximum(count, 0)
    errors = step.shake(updates, 16 * ROUNDING, axes=range(updates.ndim), stream=1) - updates
    errors = jnp.where(jnp.isfinite(errors), errors / 16, 0)  # Drawn larger, to survive the subtraction.
    total = step.result + step.compute([nothing, indices, errors])[0] * (inexact * jnp.sqrt(count / 6))
    return [step.shake(total, inexact * ROUNDING * jnp.sqrt(count / 3 + (count > 0)))]


def _fourier(step: Step) -> Sequence[Any]:
    """Each of the log N stages has a twiddle and a sum, whose errors spread over the whole transform."""
    signal, lengths = step.operands[0], step.op.params["fft_lengths"]
    roundoffs = 2 * ROUNDING * math.sqrt(math.log2(max(math.prod(lengths), 2)))
    axes = range(signal.ndim - len(lengths), signal.ndim)
    spectrum = step.compute([step.shake(signal, roundoffs, axes=axes, stream=1)])[0]
    return [step.shake(spectrum, roundoffs / 2)]


SUMS: dict[str, Rule] = {
    **dict.fromkeys(("dot_general", "conv_general_dilated", "ragged_dot_general"), _product),
    **dict.fromkeys(("reduce_sum", "reduce_window_sum"), _reduction),
    **dict.fromkeys(("psum", "psum2", "psum_invariant", "reduce_scatter"), _across_devices),
    **dict.fromkeys(("reduce_prod", "cumprod", "scatter-mul"), _multiplication),
    **dict.fromkeys(("scatter-add", "scatter-sub"), _scatter_add),
    "cumsum": _running_sum,
    "cumlogsumexp": _running_logsumexp,
    "fft": _fourier,
}
