"""Hypothesis strategies for small models of any depth, width and set of sites."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

from fixtures import tiny
from param_decomp.decomposition.sites import KINDS, site_name


@st.composite
def configs(draw):
    shared = draw(st.integers(1, 2))
    return dataclasses.replace(
        tiny.CONFIG,
        num_hidden_layers=draw(st.sampled_from([3, 1, 2, 4])),
        hidden_size=draw(st.sampled_from([8, 5, 12])),
        intermediate_size=draw(st.sampled_from([10, 3])),
        num_attention_heads=shared * draw(st.integers(1, 3)),
        num_key_value_heads=shared,
        head_dim=draw(st.sampled_from([4, 2, 8])),
        rms_norm_eps=draw(st.sampled_from([1e-5, 0.25])),
        rope_scaling=draw(st.sampled_from([None, tiny.CONFIG.rope_scaling])),
        tie_word_embeddings=draw(st.booleans()),
    )


@st.composite
def stackable_sizes(draw, config):
    first = draw(st.integers(0, config.num_hidden_layers - 1))
    last = draw(st.integers(first, config.num_hidden_layers - 1))
    kinds = draw(st.dictionaries(st.sampled_from(KINDS), st.integers(1, 5), min_size=1))
    return {site_name(layer, kind): size for layer in range(first, last + 1) for kind, size in kinds.items()}


def any_sizes(config):
    sites = [site_name(layer, kind) for layer in range(config.num_hidden_layers) for kind in KINDS]
    return st.dictionaries(st.sampled_from(sites), st.integers(1, 5), min_size=2, max_size=8)


@st.composite
def cases(draw, sizes_for):
    """An unstacked model of NumPy arrays, tokens, and masks for some of its sites."""
    config = draw(configs())
    sizes = draw(sizes_for(config))
    uses = {site: draw(st.sampled_from(["routed", "live", "frozen"])) for site in sizes}
    live = {site: size for site, size in sizes.items() if uses[site] != "frozen"}
    routed = [site for site in sizes if uses[site] == "routed"]
    shape = draw(st.sampled_from([(2, 4), (1, 1), (3, 2)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    tokens = tiny.draw_tokens(rng, shape, config)
    return tiny.draw_model(rng, config, sizes), tokens, tiny.draw_masks(rng, live, shape, routed)
