"""A mixture-of-experts layer in the sampler against the same layer in the trainer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fixtures import tiny
from param_decomp import parity
from param_decomp.decomposition.experts import Experts, choose_routes, dense_output, gathered_output

RNG = np.random.default_rng(0)
EXPERTS = Experts(*(tiny.normal(RNG, *shape, scale=0.3) for shape in ((12, 8), (8, 12, 6), (8, 6, 12))))
X, K = tiny.normal(RNG, 1024, 12), 2


@jax.jit
def trainer_choosing(experts, x):
    return dense_output(experts, x, choose_routes(experts, x, K))


@jax.jit
def sampler(experts, x):
    """It scores the experts with a router rounded to bfloat16, as an inference engine might."""
    coarse = dataclasses.replace(experts, router=jax.lax.reduce_precision(experts.router, 8, 7))
    routes = choose_routes(coarse, x, K)
    return gathered_output(experts, x, routes), routes


def test_routes_chosen_on_each_side_fail_and_pass_once_they_are_replayed():
    output, routes = sampler(EXPERTS, X)
    own = np.argsort(X @ EXPERTS.router)[:, -K:]
    assert 0 < (np.sort(routes) != np.sort(own)).any(axis=1).mean() < 0.02

    assert parity.measure(trainer_choosing, EXPERTS, X).compare(output).verdict == "fail"
    replayed = parity.measure(jax.jit(dense_output), EXPERTS, X, routes).compare(output)
    assert replayed.ok, replayed


def test_a_tie_broken_the_other_way_is_inconclusive_and_names_the_routers_line():
    tied = dataclasses.replace(EXPERTS, router=EXPERTS.router[:, [0, 1, 2, 3, 4, 5, 6, 6]])
    routes = jax.jit(choose_routes, static_argnums=2)(tied, X, K)
    other_way = jnp.array([0, 1, 2, 3, 4, 5, 7, 6])[routes]
    report = parity.measure(trainer_choosing, tied, X).compare(jax.jit(gathered_output)(tied, X, other_way))
    assert report.verdict == "inconclusive" and "experts.py" in str(report), report


@pytest.mark.slow
def test_replayed_routes_still_give_the_router_its_gradient():
    _, routes = sampler(EXPERTS, X)
    args = EXPERTS, X[:32], routes[:32]
    parity.assert_parity(jax.jit(gathered_output), jax.jit(dense_output), *args, grad=True)
    gradient = jax.jit(jax.grad(lambda *args: dense_output(*args).sum()))(*args)
    assert np.abs(gradient.router).max() > 0.1
