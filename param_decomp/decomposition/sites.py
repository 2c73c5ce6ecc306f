"""Sites: the matrices that can be decomposed, their names, and what each is given."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from .config import Config

KINDS = ("q", "k", "v", "o", "gate", "up", "down")
_MLP_KINDS = ("gate", "up", "down")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """A site's components: V [d_in, C] and U [C, d_out]. Stacked, both lead with a layer axis."""

    V: Array
    U: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """What makes a site live: masks on its components [B, T, C] and on its weight delta [B, T].

    Tokens whose `route` [B, T] is false take the frozen matrix instead. With no route, none does.
    """

    components: Array
    delta: Array
    route: Array | None = None


def site_name(layer: int, kind: str) -> str:
    """The name that Hugging Face gives the matrix, such as `layers.3.mlp.up_proj`."""
    return f"layers.{layer}.{'mlp' if kind in _MLP_KINDS else 'self_attn'}.{kind}_proj"


def parse_site(name: str) -> tuple[int, str]:
    """The layer and the kind of a site."""
    match = re.fullmatch(r"layers\.(\d+)\.\w+\.(\w+)_proj", name)
    if not match or match[2] not in KINDS or name != site_name(int(match[1]), match[2]):
        examples = ", ".join(site_name(0, kind) for kind in KINDS)
        raise ValueError(f"{name!r} is not a site. Those of the first layer are {examples}.")
    return int(match[1]), match[2]


def site_number(name: str) -> int:
    """A site's place among all the matrices of the target, whichever of them are decomposed."""
    layer, kind = parse_site(name)
    return layer * len(KINDS) + KINDS.index(kind)


def in_order(sites: Iterable[str]) -> tuple[str, ...]:
    """Sites in the order in which the forward reaches them."""
    return tuple(sorted(sites, key=site_number))


def matrix_shape(config: Config, kind: str) -> tuple[int, int]:
    """(d_in, d_out) for one kind of site."""
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    return {
        "q": (width, queries),
        "k": (width, keys),
        "v": (width, keys),
        "o": (queries, width),
        "gate": (width, inner),
        "up": (width, inner),
        "down": (inner, width),
    }[kind]


def site_shape(config: Config, name: str) -> tuple[int, int]:
    """(d_in, d_out) for one site, which the target must have."""
    layer, kind = parse_site(name)
    if layer >= config.num_hidden_layers:
        raise ValueError(f"There is no {name}: the target's last layer is {config.num_hidden_layers - 1}.")
    return matrix_shape(config, kind)


def random_components(config: Config, sizes: Mapping[str, int], key: Array) -> dict[str, Factors]:
    """Float32 V and U with `sizes[site]` components, scaled so that x V U is about as large as x."""
    components = {}
    for site, size in sizes.items():
        d_in, d_out = site_shape(config, site)
        v_key, u_key = jax.random.split(jax.random.fold_in(key, site_number(site)))
        components[site] = Factors(
            V=jax.random.normal(v_key, (d_in, size), jnp.float32) * d_in**-0.5,
            U=jax.random.normal(u_key, (size, d_out), jnp.float32) * size**-0.5,
        )
    return components


def check_masks(masks: Mapping[str, Mask], sizes: Mapping[str, int], tokens: Array) -> None:
    """Refuses masks that would otherwise be ignored or broadcast in silence."""
    for site, mask in masks.items():
        if site not in sizes:
            raise ValueError(f"{site} has a mask but is not decomposed. The sites are: {', '.join(sizes)}.")
        expected = {"components": (*tokens.shape, sizes[site]), "delta": tokens.shape, "route": tokens.shape}
        for field, shape in expected.items():
            value = getattr(mask, field)
            if value is not None and value.shape != shape:
                raise ValueError(f"The mask of {site} needs `{field}` of shape {shape}, not {value.shape}.")
        if mask.route is not None and mask.route.dtype != bool:
            raise ValueError(f"The route of {site} must be boolean, not {mask.route.dtype}.")
