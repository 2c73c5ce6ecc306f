import functools

import jax
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.decomposition.training.draws import draw

SIZES = {"layers.0.self_attn.q_proj": 2, "layers.0.mlp.up_proj": 3, "layers.1.self_attn.q_proj": 2}
FIRST, _, THIRD = SIZES
ROWS, LENGTH = np.arange(4), 1500
drawn = jax.jit(functools.partial(draw, length=LENGTH, sizes=SIZES))


@pytest.mark.slow
def test_each_token_is_routed_to_a_non_empty_subset_of_uniformly_random_size():
    _, routes = jax.device_get(drawn(0, 0, ROWS))
    counts = np.bincount(sum(route.astype(int) for route in routes.values()).ravel(), minlength=4)
    # Five standard deviations of a share of 6,000 draws.
    assert counts[0] == 0 and np.allclose(counts[1:] / counts.sum(), 1 / 3, atol=0.03)
    assert np.allclose([route.mean() for route in routes.values()], 2 / 3, atol=0.03)


def test_sources_are_uniform_with_one_channel_more_than_components():
    sources, _ = jax.device_get(drawn(0, 0, ROWS))
    for site, source in sources.items():
        assert source.shape == (4, LENGTH, SIZES[site] + 1)
        assert source.min() >= 0 and source.max() < 1
        assert np.allclose(np.quantile(source, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.02)


def test_every_seed_step_row_and_site_has_draws_of_its_own():
    (ours, _), (other_seed, _), (other_step, _) = jax.device_get(
        [drawn(seed, step, ROWS) for seed, step in ((0, 0), (1, 0), (0, 1))]
    )
    for other in (other_seed[FIRST][0], other_step[FIRST][0], ours[FIRST][1], ours[THIRD][0]):
        assert np.mean(ours[FIRST][0] == other) < 0.01


def test_a_row_gets_the_same_draws_wherever_it_lies_in_a_devices_share():
    forward, backward = jax.device_get([drawn(0, 3, rows) for rows in (ROWS, ROWS[::-1])])
    parity.assert_close(jax.tree.map(lambda x: x[::-1], backward), forward, rtol=0, atol=0)


def test_a_sites_sources_do_not_depend_on_the_other_sites():
    alone, _ = jax.jit(functools.partial(draw, length=LENGTH, sizes={THIRD: 2}))(0, 0, ROWS)
    parity.assert_close(alone[THIRD], drawn(0, 0, ROWS)[0][THIRD], rtol=0, atol=0)
