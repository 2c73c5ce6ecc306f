"""Steps of `torch.optim` against optax, and BatchNorm's running statistics."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from torch import nn

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding

BATCHES = np.random.default_rng(0).normal(size=(3, 16, 8)).astype(np.float32)
RATE, DECAY = 1e-2, 0.1


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    nn.init.zeros_(model[0].bias)  # Then nothing but the updates is in it, with all their errors.
    return model


def train_in_pytorch(model, batches, **options):
    optimiser, losses = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, **options), []
    for x in batches:
        optimiser.zero_grad()
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return model.state_dict(), torch.tensor(losses)


def train_in_jax(optimiser, weights, batches):
    def loss(w, x):
        hidden = jnp.tanh(x @ w["0.weight"].T + w["0.bias"])
        return jnp.square(hidden @ w["2.weight"].T + w["2.bias"] - x).mean()

    def step(carry, x):
        value, gradients = jax.value_and_grad(loss)(carry[0], x)
        updates, state = optimiser.update(gradients, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), value

    (weights, _), losses = jax.lax.scan(step, (weights, optimiser.init(weights)), batches)
    return weights, losses


def check(optimiser, **options):
    reference = parity.from_torch(network(), functools.partial(train_in_pytorch, **options))
    port = functools.partial(train_in_jax, optimiser)
    return parity.assert_parity(port, reference.apply, reference.weights, BATCHES)


@pytest.mark.slow
@pytest.mark.xdist_group("training against pytorch")
class TestAdamW:
    @pytest.mark.parametrize(
        "options", [{}, *(pytest.param({key: True}, marks=pytest.mark.sweep) for key in ("foreach", "fused"))]
    )
    def test_three_steps_pass(self, options):
        report = check(optax.adamw(RATE, weight_decay=DECAY), **options)
        assert not report.weakened and Kind.MAGNIFIED_CONSTANT in report.kinds

    @pytest.mark.parametrize(
        "optimiser",
        [
            pytest.param(
                optax.adamw(RATE, eps=0, eps_root=1e-8, weight_decay=DECAY), id="epsilon under the root"
            ),
            pytest.param(optax.chain(optax.add_decayed_weights(DECAY), optax.adam(RATE)), id="coupled decay"),
            pytest.param(optax.adamw(RATE, b2=0.998, weight_decay=DECAY), id="another beta"),
        ],
    )
    def test_another_update_fails(self, optimiser, without_diagnosis):
        with pytest.raises(parity.Mismatch):
            check(optimiser)


def test_a_constant_that_float32_has_changed_outright_is_not_excused(without_diagnosis):
    def correct(decay, rate=1.0):
        reference = parity.from_torch(lambda x, step: x + rate * x / (1 - decay ** int(step)))
        return parity.assert_parity(
            lambda x, step: x + rate * x / (1 - decay**step), reference, BATCHES, jnp.int32(2)
        )

    assert Kind.MAGNIFIED_CONSTANT in correct(0.999).kinds
    with pytest.raises(parity.Mismatch):
        correct(0.999999, rate=1e-8)


def batch_norm(weights, x, momentum=0.1, ddof=1):
    y = (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * weights["weight"] + weights["bias"]
    mean = (1 - momentum) * weights["running_mean"] + momentum * x.mean(0)
    return y, mean, (1 - momentum) * weights["running_var"] + momentum * x.var(0, ddof=ddof)


class TestRunningStatistics:
    reference = parity.from_torch(nn.BatchNorm1d(8), lambda m, x: (m(x), m.running_mean, m.running_var))

    def test_they_are_compared(self):
        assert not parity.assert_parity(
            batch_norm, self.reference.apply, self.reference.weights, BATCHES[0]
        ).weakened

    @pytest.mark.parametrize("bug", [{"momentum": 0.9}, {"ddof": 0}])
    def test_another_convention_fails(self, bug, without_diagnosis):
        port = functools.partial(batch_norm, **bug)
        with fails_at("output[2]"):
            parity.assert_parity(port, self.reference.apply, self.reference.weights, BATCHES[0])

    def test_a_check_that_leaves_them_out_is_weakened(self):
        model = nn.BatchNorm1d(8)
        weights = parity.from_torch(model).weights
        report = parity.assert_parity(lambda x: batch_norm(weights, x)[0], model, BATCHES[0])
        assert has_finding(report, Kind.STATISTICS_NOT_RETURNED, names=["running_mean", "running_var"])
