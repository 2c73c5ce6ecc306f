"""A step's random sources and routes. They depend on seed, step, site and row, not on layout or device."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from ..sites import site_number

# A float32 holds this many bits exactly, so sources are the same numbers on every machine.
_SOURCE_BITS = 24


def draw(
    seed: int, step: Array, rows: Array, length: int, sizes: Mapping[str, int]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Uniform sources [B, T, C + 1] and routes [B, T] by site, for these `rows` [B] of the whole batch."""
    step_key = jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), step)
    row_keys = jax.vmap(lambda row: jax.random.fold_in(step_key, row))(rows)

    def bits(streams: list[int], channels: int) -> Array:
        """[streams, B, T, channels]. Drawn together, since each call of threefry compiles slowly."""

        def one(stream: Array, key: Array) -> Array:
            return jax.random.bits(jax.random.fold_in(key, stream), (length, channels), jnp.uint32)

        return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(jnp.array(streams, jnp.uint32), row_keys)

    # Stream 0 belongs to no site. A site's channels are its components, its weight delta and its rank.
    drawn: dict[str, Array] = {}
    for size in set(sizes.values()):
        sites = [site for site in sizes if sizes[site] == size]
        drawn.update(zip(sites, bits([1 + site_number(site) for site in sites], size + 2), strict=True))
    sources = {
        site: (drawn[site][..., :-1] >> (32 - _SOURCE_BITS)).astype(jnp.float32) * 2.0**-_SOURCE_BITS
        for site in sizes
    }

    # A token goes to one site picked at random and to all that rank below it: never to none, and to
    # each number of sites equally often.
    ranks = jnp.stack([drawn[site][..., -1] for site in sizes], axis=-1)
    picked = (bits([0], 1)[0] % len(sizes)).astype(jnp.int32)
    routed = ranks <= jnp.take_along_axis(ranks, picked, axis=-1)
    return sources, {site: routed[..., index] for index, site in enumerate(sizes)}
