"""A pass says so when the weights' rounding hides their update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import details_of, fails_at

pytestmark = pytest.mark.usefixtures("without_diagnosis")

RNG = np.random.default_rng(0)
W, G = jnp.asarray(RNG.normal(size=(2, 8, 8)) / 4, "float32")


def steps(decay, warm_up=2000):
    optimiser = optax.adamw(optax.linear_schedule(0, 1e-3, warm_up), weight_decay=decay)

    def step(carry, _):
        updates, state = optimiser.update({"w": G}, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    return lambda params: jax.lax.scan(step, (params, optimiser.init(params)), length=3)


def test_a_warm_up_hides_the_weight_decay_in_the_weights_and_not_in_the_updates():
    weights = lambda *settings: lambda params: steps(*settings)(params)[0][0]
    report = parity.assert_parity(weights(0.0), weights(0.1), {"w": W})
    assert report.weakened and details_of(report, Kind.UPDATE_LOST)["names"] == ["output['w']"]
    with fails_at("output[1]['w']"):
        parity.assert_parity(steps(0.0), steps(0.1), {"w": W})
    assert not parity.assert_parity(weights(0.1, 1), weights(0.1, 1), {"w": W}).weakened


@pytest.mark.parametrize("rate", [1e-5, 1e-9, 0.0, 1e-2])
def test_the_share_that_is_stated_is_what_would_pass(rate):
    w = jnp.sign(W) + W
    report = parity.assert_parity(*[lambda w, g: w - rate * g] * 2, w, 4 * G)
    assert (Kind.UPDATE_LOST in report.kinds) == (rate < 1e-2)
    if rate == 1e-5:
        off_by = lambda share: (lambda w, g: w - (1 + share) * rate * g, lambda w, g: w - rate * g, w, 4 * G)
        share = details_of(report, Kind.UPDATE_LOST)["share"]
        parity.assert_parity(*off_by(share / 4))
        with fails_at("output"):
            parity.assert_parity(*off_by(share * 2))


def test_mutated_weights_count_too():
    step = lambda params, g: params.update(w=params["w"] - 1e-6 * g)
    assert Kind.UPDATE_LOST in parity.assert_parity(step, step, {"w": W}, G).kinds


@pytest.mark.parametrize(
    "function",
    [
        lambda p: p | {"adapter": p["adapter"] - 0.01 * jnp.sin(p["adapter"])},
        lambda p: {"base": p["base"] + 0 * G, "adapter": p["adapter"] - 0.01 * jnp.sin(p["adapter"])},
        lambda p: p | {"base": jnp.arcsinh(jnp.sinh(p["base"]))},
    ],
    ids=["handed back", "frozen", "round trip"],
)
def test_what_is_not_trained_is_no_lost_update(function):
    assert not parity.assert_parity(function, function, {"base": W, "adapter": G[0]}).weakened
