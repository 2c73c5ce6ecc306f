"""Methods for linear algebra. A stable routine gives the exact answer for a slightly different matrix."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ..lanes import lane_zero
from .rule import ROUNDING, Step


def _is_float(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _order(step: Step) -> int:
    return max(step.op.inputs[0].shape[-2:])


def elimination(step: Step) -> Sequence[Any]:
    """Eliminate or substitute. Each entry is a sum of up to n terms, so its error is relative.

    The sum counts as n/3 + 1 roundings, as any does, and the division by the pivot as one more.
    """
    roundoffs = ROUNDING * math.sqrt(_order(step) / 3 + 2)
    operands = [
        step.perturb(x, roundoffs, axes=range(x.ndim), stream=1 + i) if _is_float(x) else x
        for i, x in enumerate(step.operands)
    ]
    return [step.perturb(y, roundoffs) if _is_float(y) else y for y in step.compute(operands)]


def _root_mean_square(matrix: Any, axes: tuple[int, ...]) -> Any:
    """Return the root mean square along `axes`, rescaled so that squaring cannot overflow."""
    peak = jnp.max(jnp.abs(matrix), axes, keepdims=True, initial=0)
    scaled = jnp.abs(matrix) / jnp.where(peak > 0, peak, 1)
    return peak * jnp.sqrt(jnp.mean(scaled * scaled, axes, keepdims=True))


def rotation(
    step: Step, mixed: tuple[int, ...] = (-2, -1), realign: Callable[[list[Any]], list[Any]] = list
) -> Sequence[Any]:
    """Reflect or rotate, which mixes entries along some axes: a column's in QR, and else the matrix's.

    Each of the n reflections rounds an entry four times, and so does each of four steps that build one:
    the squares, their root, the shift and the scaling.
    """
    matrix = step.operands[0]
    roundoffs = 2 * ROUNDING * math.sqrt(_order(step) + 4)
    size = _root_mean_square(matrix, mixed)
    perturbed = step.perturb(matrix, roundoffs, size=size, axes=range(matrix.ndim), stream=1)
    results = realign(step.compute([perturbed, *step.operands[1:]]))

    def perturb(value: Any, stream: int) -> Any:
        if value.ndim < matrix.ndim:
            return step.perturb(value, roundoffs, stream=stream)
        # The zeros of a triangular factor are exact.
        size = jnp.where(value == 0, 0, _root_mean_square(value, (-2,)))
        return step.perturb(value, roundoffs, size=size, axes=(value.ndim - 1,), stream=stream)

    return [perturb(y, 2 + i) if _is_float(y) else y for i, y in enumerate(results)]


def _signs_toward_lane_zero(vectors: Any) -> Any:
    """Return the sign that turns each column toward lane 0's, since an arbitrary sign is not noise."""
    overlap = jnp.sum(jnp.conj(vectors) * lane_zero(vectors), -2, keepdims=True)
    return jnp.where(overlap == 0, 1, jnp.sign(overlap))


def align_eigenvectors(results: list[Any]) -> list[Any]:
    return [results[0] * _signs_toward_lane_zero(results[0]), *results[1:]]


def align_singular_vectors(results: list[Any]) -> list[Any]:
    if len(results) == 1:
        return results
    values, left, right = results
    signs = _signs_toward_lane_zero(left)
    rank = min(left.shape[-1], right.shape[-2])
    rows = jnp.conj(jnp.swapaxes(signs[..., :rank], -1, -2))
    return [values, left * signs, right.at[..., :rank, :].multiply(rows)]
