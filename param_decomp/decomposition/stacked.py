"""The stacked implementation: V and U on a leading layer axis, run by `lax.scan`."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from .sites import KINDS, Factors, Mask, check_masks, site_name
from .target import Layer, Target, run_layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacks:
    """For each decomposed kind, V [L, d_in, C] and U [L, C, d_out] over the same L layers from `first` on."""

    first: int = dataclasses.field(metadata={"static": True})
    kinds: dict[str, Factors]

    @property
    def layers(self) -> range:
        depths = {len(array) for array in jax.tree.leaves(self.kinds)}
        if len(depths) > 1:
            raise ValueError(f"Every stacked V and U must cover as many layers, but they cover {depths}.")
        return range(self.first, self.first + max(depths, default=0))

    def places(self) -> dict[str, tuple[str, int]]:
        """Each site's kind, and its index on the layer axis."""
        return {
            site_name(layer, kind): (kind, index)
            for index, layer in enumerate(self.layers)
            for kind in KINDS
            if kind in self.kinds
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """Implements `interface.Model`."""

    target: Target[Layer]
    components: Stacks

    @property
    def sizes(self) -> dict[str, int]:
        kinds = self.components.kinds
        return {site: kinds[kind].V.shape[-1] for site, (kind, _) in self.components.places().items()}

    def clean_output(self, tokens: Array) -> Array:
        return self.target.logits(self._run_frozen(self.target.embed(tokens), slice(None)))

    def site_inputs(self, tokens: Array) -> dict[str, Array]:
        def body(hidden: Array, layer: Layer) -> tuple[Array, dict[str, Array]]:
            seen = {}

            def project(kind: str, x: Array) -> Array:
                if kind in self.components.kinds:
                    seen[kind] = x
                return layer.project(kind, x)

            return run_layer(self.target.config, layer, hidden, project), seen

        hidden = self._run_frozen(self.target.embed(tokens), slice(self.components.first))
        return self._by_site(lax.scan(body, hidden, self._decomposed_layers())[1])

    def weight_deltas(self) -> dict[str, Array]:
        return self._by_site(self._stacked_deltas())

    def masked_output(self, tokens: Array, masks: Mapping[str, Mask]) -> Array:
        check_masks(masks, self.sizes, tokens)
        Slice = tuple[Layer, dict[str, Factors], dict[str, Array], dict[str, Mask]]

        def body(hidden: Array, this: Slice) -> tuple[Array, None]:
            layer, factors, deltas, live = this

            def project(kind: str, x: Array) -> Array:
                if kind not in live:
                    return layer.project(kind, x)
                V, U, D = (
                    array.astype(x.dtype) for array in (factors[kind].V, factors[kind].U, deltas[kind])
                )
                mask = live[kind]
                masked = ((x @ V) * mask.components) @ U + (x @ D) * mask.delta[..., None]
                if mask.route is None:
                    return masked
                return jnp.where(mask.route[..., None], masked, layer.project(kind, x))

            return run_layer(self.target.config, layer, hidden, project), None

        layers = self.components.layers
        hidden = self._run_frozen(self.target.embed(tokens), slice(layers.start))
        live = self._stacked_masks(masks)
        slices = (self._decomposed_layers(), self.components.kinds, self._stacked_deltas(), live)
        hidden, _ = lax.scan(body, hidden, slices)
        return self.target.logits(self._run_frozen(hidden, slice(layers.stop, None)))

    def _run_frozen(self, hidden: Array, span: slice) -> Array:
        def body(hidden: Array, layer: Layer) -> tuple[Array, None]:
            return run_layer(self.target.config, layer, hidden, layer.project), None

        if not range(self.target.config.num_hidden_layers)[span]:
            return hidden
        return lax.scan(body, hidden, jax.tree.map(lambda array: array[span], self.target.layers))[0]

    def _decomposed_layers(self) -> Layer:
        layers, depth = self.components.layers, self.target.config.num_hidden_layers
        if layers.start < 0 or layers.stop > depth:
            raise ValueError(
                f"The components cover layers {layers.start} to {layers.stop - 1}, "
                f"but the target's are 0 to {depth - 1}."
            )
        decomposed: Layer = jax.tree.map(lambda array: array[layers.start : layers.stop], self.target.layers)
        return decomposed

    def _stacked_deltas(self) -> dict[str, Array]:
        matrices = self._decomposed_layers().matrices
        return {
            kind: matrices[kind].astype(factors.V.dtype) - factors.V @ factors.U
            for kind, factors in self.components.kinds.items()
        }

    def _stacked_masks(self, masks: Mapping[str, Mask]) -> dict[str, Mask]:
        """One mask on a layer axis for each kind that is live anywhere."""
        dtype = self.target.embedding.dtype
        stacked = {}
        for kind in self.components.kinds:
            column = [masks.get(site_name(layer, kind)) for layer in self.components.layers]
            if not (live := [mask for mask in column if mask is not None]):
                continue
            # A scan has one body, so a site that is not live is one to which no token is routed.
            nobody = jnp.zeros(live[0].delta.shape, bool)
            filled = [mask or dataclasses.replace(live[0], route=nobody) for mask in column]
            routes = [~nobody if mask.route is None else mask.route for mask in filled]
            stacked[kind] = Mask(
                components=jnp.stack([mask.components.astype(dtype) for mask in filled]),
                delta=jnp.stack([mask.delta.astype(dtype) for mask in filled]),
                route=None if all(mask.route is None for mask in filled) else jnp.stack(routes),
            )
        return stacked

    def _by_site(self, by_kind: Mapping[str, Array]) -> dict[str, Array]:
        return {site: by_kind[kind][index] for site, (kind, index) in self.components.places().items()}


def frozen_output(target: Target[Layer], tokens: Array) -> Array:
    """The logits of a target with nothing decomposed."""
    return Stacked(target, Stacks(0, {})).clean_output(tokens)
