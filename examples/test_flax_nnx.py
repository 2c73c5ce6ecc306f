"""Flax NNX: what a call mutates, here BatchNorm's statistics, is pinned along with what it returns."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

from param_decomp import parity


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, momentum=0.9, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.norm(self.linear(x)))


@nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
def scanned(block, x):
    return block(x)


def unscanned(stacked, x):
    blocks = parity.unstack(stacked)
    for block in blocks:
        x = block(x)
    nnx.update(
        stacked, nnx.state(parity.stack(blocks))
    )  # The blocks are copies, so carry their statistics back.
    return x


def new_model():
    rngs = nnx.Rngs(0)
    return parity.stack([Block(rngs) for _ in range(3)])


def new_state():
    model = new_model()
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


def new_batch(seed):
    return jax.random.normal(jax.random.key(seed), (6, 8))


@nnx.jit(donate_argnums=0)
def train_step(state, x):
    model, optimizer = state
    loss, grads = nnx.value_and_grad(lambda model: jnp.square(scanned(model, x)).mean())(model)
    optimizer.update(model, grads)
    return loss


@parity.pin
def forward():
    return parity.Case(scanned, new_model(), new_batch(1))


def test_the_loop_holds_the_pin():
    forward.check(unscanned)


def test_another_momentum_does_not_although_the_outputs_are_equal():
    def candidate(stacked, x):
        stacked.norm.momentum = 0.5
        return unscanned(stacked, x)

    with pytest.raises(parity.Mismatch, match=r"args\[0\]\.norm\.mean") as caught:
        forward.check(candidate)
    assert all(leaf.name != "output" for leaf in caught.value.report.bad_leaves)


def test_the_step_donates_the_model_and_the_optimizer():
    parity.assert_donates(train_step, new_state(), new_batch(1))


def test_training_lowers_the_loss():
    _, losses = parity.rollout(lambda state, x: (state, train_step(state, x)), new_state, [new_batch(1)] * 3)
    assert losses[0] > losses[1] > losses[2]
