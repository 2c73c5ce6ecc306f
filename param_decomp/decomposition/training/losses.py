"""The four terms of the loss."""

from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from ..interface import Model
from ..sites import Mask
from ..target import widened
from .importance import ImportanceFunction, lower, upper

_Value = TypeVar("_Value")
# Keeps the derivative of importance ** p finite at zero importance.
_MINIMALITY_EPSILON = 1e-12


class Terms(NamedTuple, Generic[_Value]):
    """One value for each term of the loss: the terms themselves, or their weights."""

    faithfulness: _Value
    minimality: _Value
    stochastic: _Value
    adversarial: _Value


def loss_terms(
    model: Model,
    ci_fn: ImportanceFunction,
    adversarial_sources: Mapping[str, Array],
    tokens: Array,
    random_sources: Mapping[str, Array],
    routes: Mapping[str, Array],
    p: Array,
) -> Terms[Array]:
    """Adversarial sources are [T, C + 1], shared by all rows; random ones are [B, T, C + 1]."""
    clean = jax.nn.log_softmax(widened(model.clean_output(tokens)))
    logits = ci_fn(model.site_inputs(tokens))
    importances = {site: lower(z) for site, z in logits.items()}

    def reconstruction(masks: Mapping[str, Mask]) -> Array:
        masked = jax.nn.log_softmax(widened(model.masked_output(tokens, masks)))
        return jnp.mean(jnp.sum(jnp.exp(clean) * (clean - masked), axis=-1))

    deltas = jnp.concatenate([delta.ravel() for delta in model.weight_deltas().values()])
    all_logits = jnp.concatenate(list(logits.values()), axis=-1)
    return Terms(
        faithfulness=jnp.mean(deltas * deltas),
        minimality=jnp.sum(jnp.mean((upper(all_logits) + _MINIMALITY_EPSILON) ** p, axis=(0, 1))),
        stochastic=reconstruction(
            {site: _mask(ci, random_sources[site], routes[site]) for site, ci in importances.items()}
        ),
        adversarial=reconstruction(
            {site: _mask(ci, adversarial_sources[site][None], None) for site, ci in importances.items()}
        ),
    )


def _mask(importance: Array, source: Array, route: Array | None) -> Mask:
    """A source can lower a component's mask as far as its importance. The last channel masks the delta."""
    source = source.astype(importance.dtype)
    delta = jnp.broadcast_to(source[..., -1], importance.shape[:-1])
    return Mask(importance + (1 - importance) * source[..., :-1], delta, route)
