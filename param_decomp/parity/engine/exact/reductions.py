"""The exact methods of sums, products and maxima of many elements."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..rules.widths import names_algorithm
from . import field
from .algebra import as_shift, exponential_of, is_finite, logarithm_of, remembered
from .terms import Obstacle, Oracle, Terms, where, whole
from .values import Exact, ExactMethod, ExactStep, Exponent, is_real


def _on_numbers(method: ExactMethod) -> ExactMethod:
    """Restrict a method to finite operands that are not booleans, whose sums saturate."""

    def restricted(step: ExactStep) -> Sequence[Exact]:
        is_plain = all(map(is_finite, step.operands)) and step.op.outputs[0].dtype != np.bool_
        return method(step) if is_plain else step.unknown_arrays()

    return restricted


def _rows(terms: Terms, axes: Sequence[int]) -> Terms:
    """Gather some axes into one, which comes last."""
    kept = [n for axis, n in enumerate(terms.shape) if axis not in axes]
    count, sources = math.prod(terms.shape[axis] for axis in axes), [axis + 1 for axis in axes]
    return terms.map(lambda x: np.moveaxis(x, sources, range(-len(axes), 0)).reshape(len(x), *kept, count))


def _common_scale(value: Exact, axes: Sequence[int], oracle: Oracle) -> Exponent | None:
    """Return the scale that all the terms of each sum share, if they do."""
    for scale in filter(None, (value.scale, value.offset)):
        logs, exps = (_rows(terms, axes) for terms in scale)
        if logs.shape[-1] and oracle.equal(logs, logs.map(lambda x: x[..., :1])).all():
            return Exponent(logs.map(lambda x: x[..., 0]), exps.map(lambda x: x[..., 0]))
    return None


@_on_numbers
def total(step: ExactStep) -> list[Exact]:
    (x,), axes = step.operands, step.op.params["axes"]
    count = max(1, math.prod(x.terms.shape[axis] for axis in axes))
    result = Exact(
        x.terms.sum(axes),
        scale=_common_scale(x, axes, step.oracle),
        span=(min(0, count * x.span[0]), max(0, count * x.span[1])),
        is_nonnegative=x.is_nonnegative,
    )
    return [remembered(result, step.oracle)]


@_on_numbers
def running_total(step: ExactStep) -> list[Exact]:
    (x,), length = step.operands, step.shape[step.op.params["axis"]]

    def add_up(terms: Terms) -> Terms:
        return terms.sums(length, field.linear(step.numpy, terms.residues))

    shift = x.shift and Exponent(add_up(x.shift.log), _running_product(step, x.shift.exp))
    return [Exact(add_up(x.terms), shift=shift)]


@_on_numbers
def running_logsumexp(step: ExactStep) -> list[Exact]:
    if not is_real(step.op.inputs[0].dtype):
        return step.unknown_arrays()
    terms, axis = exponential_of(step.operands[0], step.oracle).terms, step.op.params["axis"]
    order = -1 if step.op.params["reverse"] else 1
    add_up = lambda x: np.moveaxis(np.moveaxis(x, axis + 1, 0)[::order].cumsum(0)[::order], 0, axis + 1)
    return [
        logarithm_of(Exact(terms.sums(step.shape[axis], field.linear(add_up, terms.residues))), step.oracle)
    ]


def _in_float64(step: ExactStep, **changes: Any) -> Callable[..., np.ndarray]:
    """Return the operation as a function of whole numbers with lanes, in float64."""
    params = {**step.op.params, **changes}

    def function(*arrays: np.ndarray) -> np.ndarray:
        with jax.enable_x64(True):
            lanes = [[x[i % len(x)].astype(np.float64) for x in arrays] for i in range(max(map(len, arrays)))]
            return np.stack([step.op.primitive(operands, params)[0] for operands in lanes])

    return function


def _require_short(count: int) -> int:
    if count > field.MOST_TERMS:
        raise Obstacle(f"it has a sum of {count} terms, which is too long")
    return count


@_on_numbers
def window_total(step: ExactStep) -> list[Exact]:
    terms, count = step.operands[0].terms, _require_short(math.prod(step.op.params["window_dimensions"]))
    return [Exact(terms.sums(count, field.linear(_in_float64(step), terms.residues)))]


def _bilinear(step: ExactStep, function: Callable[..., Any], count: int) -> list[Exact]:
    (a, b), result = (x.terms for x in step.operands), step.op.outputs[0].dtype
    sources = [var.dtype for var in step.op.inputs]
    widens = all(is_real(x) and is_real(result) and result.itemsize >= max(4, x.itemsize) for x in sources)
    if names_algorithm(step.op) or not (widens or all(x == result for x in sources)):
        return step.unknown_arrays()
    _require_short(count)
    residues = field.bilinear(function, a.residues, b.residues)
    return [Exact(a.product(b, residues).sums(count, residues))]


@_on_numbers
def matrix_product(step: ExactStep) -> list[Exact]:
    (summed, _), (batch, _) = step.op.params["dimension_numbers"]
    (result,) = _bilinear(step, step.numpy, math.prod(step.op.inputs[0].shape[axis] for axis in summed))
    if batch or not (scale := _common_scale(step.operands[0], summed, step.oracle)):
        return [result]
    # The free axes of the left operand come first in the result.
    extend = lambda x: x.reshape(x.shape + (1,) * (1 + len(step.shape) - x.ndim))
    return [dataclasses.replace(result, scale=Exponent(scale.log.map(extend), scale.exp.map(extend)))]


@_on_numbers
def convolution(step: ExactStep) -> list[Exact]:
    kernel, outputs = step.op.inputs[1], step.op.params["dimension_numbers"].rhs_spec[0]
    function = _in_float64(step, precision=None, preferred_element_type=None)
    return _bilinear(step, function, kernel.size // max(1, kernel.shape[outputs]))


def _multiply_rows(rows: Terms) -> Terms:
    """Multiply along the last axis, in pairs."""
    while rows.shape[-1] != 1:
        padding = [(0, 0)] * len(rows.shape) + [(0, rows.shape[-1] % 2 if rows.shape[-1] else 2)]
        rows = rows.map(functools.partial(np.pad, pad_width=padding, constant_values=1))
        rows = rows.map(lambda x: x[..., ::2]) * rows.map(lambda x: x[..., 1::2])
    return rows.map(lambda x: x[..., 0])


@_on_numbers
def product(step: ExactStep) -> list[Exact]:
    return [Exact(_multiply_rows(_rows(step.operands[0].terms, step.op.params["axes"])))]


def _running_product(step: ExactStep, terms: Terms) -> Terms:
    """Multiply by doubling the distance that each element has covered."""
    axis, order = step.op.params["axis"] + 1, -1 if step.op.params["reverse"] else 1
    rows, distance = terms.map(lambda x: np.moveaxis(x, axis, -1)[..., ::order]), 1
    while distance < rows.shape[-1]:
        is_first = np.arange(rows.shape[-1]) < distance
        earlier = rows.map(functools.partial(np.roll, shift=distance, axis=-1))
        rows, distance = where(is_first, rows, rows * earlier), 2 * distance
    return rows.map(lambda x: np.moveaxis(x[..., ::order], -1, axis))


running_product = _on_numbers(lambda step: [Exact(_running_product(step, step.operands[0].terms))])


def all_or_any(step: ExactStep) -> list[Exact]:
    if step.op.inputs[0].dtype != np.bool_:
        return step.unknown_arrays()
    rows = _rows(step.operands[0].terms, step.op.params["axes"])
    return [Exact(_multiply_rows(rows) if step.op.name == "reduce_and" else 1 - _multiply_rows(1 - rows))]


def _of_rows(step: ExactStep, *labels: Terms) -> Terms:
    """Return an unknown function of the elements in each row, which sees their order only by `labels`."""
    (x,), axes, oracle = step.operands, step.op.params["axes"], step.oracle
    kind, terms, dtype = step.op.name, x.terms, step.op.inputs[0].dtype
    if kind == "argmin" and is_real(dtype) and is_finite(x):
        kind, terms = "argmax", -terms
    name = kind, dtype, step.op.outputs[0].dtype
    parts = oracle.elementwise((name, "element"), _rows(terms, axes), *labels)
    if x.masked:
        mask = _rows(x.masked, axes)
        parts = parts * (1 - mask) + mask * oracle.array((name, "masked"), (1,) * len(mask.shape))
    return oracle.elementwise(name, parts.sum([len(parts.shape) - 1]))


def extreme(step: ExactStep) -> list[Exact]:
    terms = _of_rows(step)
    is_shift = step.op.name == "reduce_max" and is_real(step.op.inputs[0].dtype)
    return [as_shift(terms, step.oracle) if is_shift else Exact(terms)]


def extreme_index(step: ExactStep) -> list[Exact]:
    length = step.op.inputs[0].shape[step.op.params["axes"][0]]
    return [Exact(_of_rows(step, whole(np.arange(length).reshape(*[1] * len(step.shape), -1))))]
