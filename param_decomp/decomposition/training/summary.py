"""The slow tier's reductions. They run on the device, so that little crosses to the host."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..interface import Implementation
from ..target import Target
from .importance import lower
from .state import State

BINS = 20


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """By site, the share of tokens on which each component has any importance, and its mean importance: [C].

    `histogram` [BINS] counts the importances of all sites in equal bins over [0, 1].
    """

    density: dict[str, Array]
    mean_importance: dict[str, Array]
    histogram: Array


@functools.partial(jax.jit, static_argnums=0)
def summarize(implementation: Implementation, target: Target[Any], state: State, tokens: Array) -> Summary:
    """Its arrays share no buffer with `state`, so the next step may donate that while they are pending."""
    logits = state.ci_fn(implementation(target, state.components).site_inputs(tokens))
    importances = {site: lower(z).reshape(-1, z.shape[-1]) for site, z in logits.items()}
    everything = jnp.concatenate(list(importances.values()), axis=-1).ravel()
    return Summary(
        density={site: jnp.mean(ci > 0, axis=0, dtype=ci.dtype) for site, ci in importances.items()},
        mean_importance={site: jnp.mean(ci, axis=0) for site, ci in importances.items()},
        histogram=jnp.bincount(jnp.minimum((everything * BINS).astype(jnp.int32), BINS - 1), length=BINS),
    )
