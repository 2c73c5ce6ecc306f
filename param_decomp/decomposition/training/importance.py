"""The causal-importance function, `ci_fn`, and the two ways in which its logits are squashed.

The method is that of Bushnaq, Braun and Sharkey, "Stochastic Parameter Decomposition" (2025).
"""

import dataclasses
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from ..config import Config
from ..sites import site_shape

# The slope that the method leaves outside [0, 1], so that a saturated logit can come back.
_LEAK = 0.01
# Keeps an input of zeros finite; far below the mean square of any other.
_NORM_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ImportanceFunction:
    """One hidden layer from a token's inputs at all sites to a logit for each component of each site."""

    sizes: tuple[tuple[str, int], ...] = dataclasses.field(metadata={"static": True})
    hidden_weight: Array
    hidden_bias: Array
    output_weight: Array
    output_bias: Array

    def __call__(self, site_inputs: Mapping[str, Array]) -> dict[str, Array]:
        """[B, T, d_in] to [B, T, C], by site."""
        inputs = [site_inputs[site].astype(self.hidden_weight.dtype) for site, _ in self.sizes]
        # Real models' sites differ in scale by orders of magnitude.
        scaled = [x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + _NORM_EPSILON) for x in inputs]
        hidden = jnp.concatenate(scaled, axis=-1) @ self.hidden_weight + self.hidden_bias[None, None]
        logits = jax.nn.gelu(hidden) @ self.output_weight + self.output_bias[None, None]
        ends = itertools.accumulate(size for _, size in self.sizes)
        return {
            site: logits[..., end - size : end] for (site, size), end in zip(self.sizes, ends, strict=True)
        }


def random_importance_function(
    config: Config, sizes: Mapping[str, int], width: int, key: Array
) -> ImportanceFunction:
    """Float32, with logits that start around one half, where both squashings pass gradients."""
    inputs, outputs = sum(site_shape(config, site)[0] for site in sizes), sum(sizes.values())
    hidden_key, output_key = jax.random.split(key)
    return ImportanceFunction(
        sizes=tuple(sizes.items()),
        hidden_weight=jax.random.normal(hidden_key, (inputs, width), jnp.float32) * inputs**-0.5,
        hidden_bias=jnp.zeros(width, jnp.float32),
        output_weight=jax.random.normal(output_key, (width, outputs), jnp.float32) * width**-0.5,
        output_bias=jnp.full(outputs, 0.5, jnp.float32),
    )


@jax.custom_vjp
def lower(z: Array) -> Array:
    """clip(z, 0, 1), for masks. At or below 0 it passes 1% of a gradient whose descent would raise z."""
    return jnp.clip(z, 0, 1)


def _lower_backward(z: Array, gradient: Array) -> tuple[Array]:
    return (jnp.where(z <= 0, _LEAK * jnp.minimum(gradient, 0), jnp.where(z <= 1, gradient, 0)),)


lower.defvjp(lambda z: (lower(z), z), _lower_backward)


def upper(z: Array) -> Array:
    """clip(z, 0, 1) plus 1% of what lies above 1, for the minimality term."""
    # At exactly 0, jnp.clip would pass half of that term's gradient, which is huge there for p below 1.
    return jnp.where(z > 1, 1 + _LEAK * (z - 1), jnp.where(z <= 0, 0, z))
