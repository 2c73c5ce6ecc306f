"""Methods for operations whose result jumps: comparisons, orderings, and rounding to a grid.

Noisy lanes replay lane 0's decision, so that a jump never counts as noise. Each also makes its own
decision, on operands that are nudged by a rounding, for a following lane to try out.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..lanes import Mode, lane_zero, previous_lane
from .rule import Step, is_whole


def _nudge(step: Step, value: Any, exact: Any) -> Any:
    """Add one rounding's noise to a value, except where it is `exact`."""
    if jnp.iscomplexobj(value):
        return value
    return jnp.where(exact, value, step.perturb(value, unit=step.storage_unit))


def _break_ties(step: Step, value: Any, axis: int) -> Any:
    """Put equal scores in a random order, since a correct program may break a tie either way."""
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return value
    size = jnp.maximum(jnp.abs(value), np.finfo(value.dtype).tiny / step.storage_unit**2)
    return step.perturb(value, size=size, unit=step.storage_unit, axes=[axis % value.ndim])


def comparison(step: Step) -> Sequence[Any]:
    a, b = jnp.broadcast_arrays(*step.operands)
    # Operands that are equal without any noise are equal in every program: there, > for >= is a bug.
    return [step.decide(step.compute([_nudge(step, a, a == b), b])[0])]


def plain_decision(step: Step) -> Sequence[Any]:
    """Decide on the operands as they are, without nudging them."""
    return [step.decide(step.result)]


def to_grid(step: Step) -> Sequence[Any]:
    value = step.operands[0]
    # A value that lies on a boundary before any noise does so in every program, and all break the tie alike.
    on_boundary = is_whole(2 * jnp.real(value)) if step.facts.operands[0].is_noisy else True
    return [step.decide(step.compute([_nudge(step, value, on_boundary)])[0])]


def remainder(step: Step) -> Sequence[Any]:
    dividend, divisor = step.operands
    own = jnp.round((dividend - step.result) / divisor)
    quotient = step.decide(own)
    return [jnp.where(jnp.abs(own - quotient) > 0, step.result + (own - quotient) * divisor, step.result)]


def extreme_index(step: Step) -> Sequence[Any]:
    return [step.decide(step.compute([_break_ties(step, step.operands[0], step.op.params["axes"][0])])[0])]


def top(step: Step) -> Sequence[Any]:
    scores = step.operands[0]
    axis = step.op.params.get("axis", step.op.params.get("reduction_dimension", -1))
    indices = step.decide(step.compute([_break_ties(step, scores, axis)])[1])
    return [jnp.take_along_axis(scores, indices, axis), indices]


def sort(step: Step) -> Sequence[Any]:
    axis, count = step.op.params["dimension"], step.op.params["num_keys"]
    keys = [_break_ties(step, key, axis) for key in step.operands[:count]]
    places = lax.broadcasted_iota(np.int32, keys[0].shape, axis)
    order = step.decide(lax.sort([*keys, places], axis, num_keys=count)[-1])
    return [jnp.take_along_axis(operand, order, axis) for operand in step.operands]


def pooled_gradient(step: Step) -> Sequence[Any]:
    """Send a max pool's gradient to each window's winner, which the second operand decides."""
    source, scores = step.operands
    chosen = jnp.where(
        step.controls.mode == Mode.FOLLOW,
        previous_lane(scores),
        jnp.where(step.controls.mode == Mode.REPLAY, lane_zero(scores), scores),
    )
    return [step.perturb(y) for y in step.compute([source, chosen])]
