"""Rules for operations whose result jumps: comparisons, orderings, and rounding to whole numbers.

Noisy lanes replay lane 0's decision, so that a jump never counts as noise. Each also makes its own
decision, on operands that are nudged by a rounding, for a following lane to try out.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .lanes import before, clean
from .step import Rule, Step, is_whole


def _nudged(step: Step, value: Any, exact: Any) -> Any:
    if jnp.iscomplexobj(value):
        return value
    return jnp.where(exact, value, step.shake(value, unit=step.held_unit))


def _untied(step: Step, value: Any, axis: int) -> Any:
    """Equal scores in some order: a correct program may break a tie either way."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    size = jnp.maximum(jnp.abs(value), np.finfo(value.dtype).tiny / step.held_unit**2)
    return step.shake(value, size=size, unit=step.held_unit, axes=[axis % value.ndim])


def _comparison(step: Step) -> Sequence[Any]:
    a, b = jnp.broadcast_arrays(*step.operands)
    # Operands that are equal without any noise are equal in every program: there, > for >= is a bug.
    return [step.decide(step.compute([_nudged(step, a, a == b), b])[0])]


def _replayed(step: Step) -> Sequence[Any]:
    return [step.decide(step.result)]


def _to_whole(step: Step) -> Sequence[Any]:
    value = step.operands[0]
    return [step.decide(step.compute([_nudged(step, value, is_whole(2 * jnp.real(value)))])[0])]


def _remainder(step: Step) -> Sequence[Any]:
    dividend, divisor = step.operands
    own = jnp.round((dividend - step.result) / divisor)
    quotient = step.decide(own)
    return [jnp.where(jnp.abs(own - quotient) > 0, step.result + (own - quotient) * divisor, step.result)]


def _extreme_index(step: Step) -> Sequence[Any]:
    return [step.decide(step.compute([_untied(step, step.operands[0], step.op.params["axes"][0])])[0])]


def _top(step: Step) -> Sequence[Any]:
    scores = step.operands[0]
    axis = step.op.params.get("axis", step.op.params.get("reduction_dimension", -1))
    indices = step.decide(step.compute([_untied(step, scores, axis)])[1])
    return [jnp.take_along_axis(scores, indices, axis), indices]


def _sort(step: Step) -> Sequence[Any]:
    axis, count = step.op.params["dimension"], step.op.params["num_keys"]
    keys = [_untied(step, key, axis) for key in step.operands[:count]]
    places = lax.broadcasted_iota(np.int32, keys[0].shape, axis)
    order = step.decide(lax.sort([*keys, places], axis, num_keys=count)[-1])
    return [jnp.take_along_axis(operand, order, axis) for operand in step.operands]


def _pooled_gradient(step: Step) -> Sequence[Any]:
    """The gradient of a max pool goes to each window's winner, which the second operand decides."""
    source, scores = step.operands
    chosen = jnp.where(
        step.follows, before(scores), jnp.where(step.lane.fine_gain > 0, clean(scores), scores)
    )
    return [step.shake(y) for y in step.compute([source, chosen])]


DECISIONS: dict[str, Rule] = {
    **dict.fromkeys(("lt", "le", "gt", "ge"), _comparison),
    **dict.fromkeys(("eq", "ne", "lt_to", "le_to", "eq_to", "sign"), _replayed),
    **dict.fromkeys(("floor", "ceil", "round", "convert_element_type"), _to_whole),
    **dict.fromkeys(("argmax", "argmin"), _extreme_index),
    **dict.fromkeys(("top_k", "approx_top_k"), _top),
    **dict.fromkeys(("select_and_scatter_add", "select_and_gather_add"), _pooled_gradient),
    "sort": _sort,
    "rem": _remainder,
}
