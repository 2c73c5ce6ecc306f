"""The unstacked implementation: each site has its own V and U, and a Python loop runs the layers."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from .sites import Factors, Mask, check_masks, in_order, parse_site, site_name, site_shape
from .target import Layer, Target, run_layer

# Given a site's name, its frozen matrix and its input, gives its output.
_AtSite = Callable[[str, Array, Array], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unstacked:
    """Implements `interface.Model`, for any set of sites, each with its own number of components."""

    target: Target[tuple[Layer, ...]]
    components: dict[str, Factors]

    @property
    def sizes(self) -> dict[str, int]:
        return {site: self._factors(site).V.shape[1] for site in in_order(self.components)}

    def clean_output(self, tokens: Array) -> Array:
        return self.target.logits(self._run(tokens, lambda site, matrix, x: x @ matrix))

    def site_inputs(self, tokens: Array) -> dict[str, Array]:
        seen = {}

        def at_site(site: str, matrix: Array, x: Array) -> Array:
            seen[site] = x
            return x @ matrix

        self._run(tokens, at_site)
        return {site: seen[site] for site in self.sizes}

    def weight_deltas(self) -> dict[str, Array]:
        return {site: self._delta(site) for site in self.sizes}

    def masked_output(self, tokens: Array, masks: Mapping[str, Mask]) -> Array:
        check_masks(masks, self.sizes, tokens)

        def at_site(site: str, matrix: Array, x: Array) -> Array:
            if site not in masks:
                return x @ matrix
            mask, factors = masks[site], self.components[site]
            activations = (x @ factors.V.astype(x.dtype)) * mask.components.astype(x.dtype)
            rest = (x @ self._delta(site).astype(x.dtype)) * mask.delta.astype(x.dtype)[..., None]
            output = activations @ factors.U.astype(x.dtype) + rest
            return output if mask.route is None else jnp.where(mask.route[..., None], output, x @ matrix)

        return self.target.logits(self._run(tokens, at_site))

    def _run(self, tokens: Array, at_site: _AtSite) -> Array:
        def project(index: int, kind: str, x: Array) -> Array:
            return at_site(site_name(index, kind), self.target.layers[index].matrices[kind], x)

        hidden = self.target.embed(tokens)
        for index, layer in enumerate(self.target.layers):
            hidden = run_layer(self.target.config, layer, hidden, functools.partial(project, index))
        return hidden

    def _delta(self, site: str) -> Array:
        index, kind = parse_site(site)
        factors = self.components[site]
        return self.target.layers[index].matrices[kind].astype(factors.V.dtype) - factors.V @ factors.U

    def _factors(self, site: str) -> Factors:
        (d_in, d_out), factors = site_shape(self.target.config, site), self.components[site]
        size = factors.V.shape[-1]
        if (factors.V.shape, factors.U.shape) != ((d_in, size), (size, d_out)):
            raise ValueError(
                f"{site} needs V of shape ({d_in}, C) and U of shape (C, {d_out}), "
                f"not {factors.V.shape} and {factors.U.shape}."
            )
        return factors
