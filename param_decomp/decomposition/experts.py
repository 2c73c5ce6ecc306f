"""A small mixture-of-experts layer, as a sampler runs it and as a trainer does, with replayable routes."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Experts:
    """A router [hidden, E], and each expert's MLP: up [E, hidden, inner] and down [E, inner, hidden]."""

    router: Array
    up: Array
    down: Array


def choose_routes(experts: Experts, x: Array, k: int) -> Array:
    """The `k` experts that score highest for each token [N, hidden]: [N, k]."""
    _, routes = jax.lax.top_k(x @ experts.router, k)
    return routes


def gathered_output(experts: Experts, x: Array, routes: Array) -> Array:
    """The sampler's way: fetch the weights of each token's own experts."""
    gates = jax.nn.softmax(jnp.take_along_axis(x @ experts.router, routes, axis=-1))
    inner = jax.nn.silu(jnp.einsum("nd,nkdi->nki", x, experts.up[routes]))
    return jnp.einsum("nk,nkd->nd", gates, jnp.einsum("nki,nkid->nkd", inner, experts.down[routes]))


def dense_output(experts: Experts, x: Array, routes: Array) -> Array:
    """The trainer's way: run every expert, and gate off those not in `routes`.

    Only the choice is replayed. The gates are computed anew, so the router still gets its gradient.
    """
    routed = jax.nn.one_hot(routes, experts.router.shape[1], dtype=bool).any(axis=1)
    gates = jax.nn.softmax(jnp.where(routed, x @ experts.router, -jnp.inf))
    inner = jax.nn.silu(jnp.einsum("nd,edi->nei", x, experts.up))
    return jnp.einsum("nei,eid->nd", inner * gates[..., None], experts.down)
