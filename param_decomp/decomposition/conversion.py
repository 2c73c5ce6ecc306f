"""Lossless conversion between the two layouts. It can be traced and differentiated."""

import operator
from collections.abc import Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from .sites import KINDS, Factors, in_order, parse_site, site_name
from .stacked import Stacked, Stacks
from .target import Layer, Target
from .unstacked import Unstacked

_Tree = TypeVar("_Tree")


class NotStackable(ValueError):
    """The sites do not form one block of layers by kinds, with one shape and dtype for each kind."""


def to_stacked(model: Unstacked) -> Stacked:
    return Stacked(stack_target(model.target), stack_components(model.components))


def to_unstacked(model: Stacked) -> Unstacked:
    return Unstacked(unstack_target(model.target), unstack_components(model.components))


def stack_target(target: Target[tuple[Layer, ...]]) -> Target[Layer]:
    layers = _stack(target.layers, [f"layers.{index}" for index in range(len(target.layers))])
    return Target(target.config, target.embedding, layers, target.final_norm, target.head)


def unstack_target(target: Target[Layer]) -> Target[tuple[Layer, ...]]:
    layers = tuple(_pick(target.layers, index) for index in range(target.config.num_hidden_layers))
    return Target(target.config, target.embedding, layers, target.final_norm, target.head)


def stack_components(components: Mapping[str, Factors]) -> Stacks:
    places = [parse_site(site) for site in in_order(components)]
    if not places:
        return Stacks(0, {})
    layers = range(places[0][0], places[-1][0] + 1)
    kinds = [kind for kind in KINDS if any(kind == present for _, present in places)]
    columns = {kind: [site_name(layer, kind) for layer in layers] for kind in kinds}
    if missing := in_order(site for column in columns.values() for site in column if site not in components):
        raise NotStackable(
            f"A stack needs the same kinds of site in every layer from {layers[0]} to {layers[-1]}, "
            f"but these are missing: {', '.join(missing)}. Decompose them too, or keep the model unstacked."
        )
    stacks = {kind: _stack([components[site] for site in sites], sites) for kind, sites in columns.items()}
    return Stacks(layers.start, stacks)


def unstack_components(stacks: Stacks) -> dict[str, Factors]:
    return {site: _pick(stacks.kinds[kind], index) for site, (kind, index) in stacks.places().items()}


def _stack(trees: Sequence[_Tree], names: Sequence[str]) -> _Tree:
    # jnp.stack would promote mixed dtypes, which the way back could not undo.
    for tree, name in zip(trees, names, strict=True):
        for (path, ours), first in zip(
            jax.tree.leaves_with_path(tree), jax.tree.leaves(trees[0]), strict=True
        ):
            if (ours.shape, ours.dtype) != (first.shape, first.dtype):
                leaf = jax.tree_util.keystr(path)
                raise NotStackable(
                    f"{name}{leaf} is {ours.dtype}{list(ours.shape)}, but {names[0]}{leaf} is "
                    f"{first.dtype}{list(first.shape)}. A stack has one dtype and one number of components "
                    "for each kind: make them equal, or keep the model unstacked."
                )
    stacked: _Tree = jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)
    return stacked


def _pick(tree: _Tree, index: int) -> _Tree:
    picked: _Tree = jax.tree.map(operator.itemgetter(index), tree)
    return picked
