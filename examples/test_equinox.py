"""Equinox: modules are arguments as they are, with their static fields and activation functions."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from param_decomp import parity


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    linear: eqx.nn.Linear
    activation: Callable

    def __init__(self, key):
        self.norm = eqx.nn.LayerNorm(8)
        self.linear = eqx.nn.Linear(8, 8, key=key)
        self.activation = jax.nn.gelu

    def __call__(self, x):
        return x + self.activation(self.linear(self.norm(x)))


def scanned(stacked, x):
    arrays, static = eqx.partition(stacked, eqx.is_array)
    return jax.lax.scan(lambda x, layer: (jax.vmap(eqx.combine(layer, static))(x), None), x, arrays)[0]


def unscanned(blocks, x):
    for block in blocks:
        x = jax.vmap(block)(x)
    return x


def new_blocks():
    return [Block(key) for key in jax.random.split(jax.random.key(0), 3)]


def new_batch(seed):
    return jax.random.normal(jax.random.key(seed), (4, 8))


@eqx.filter_jit(donate="all-except-first")
def train_step(x, blocks):
    loss, grads = eqx.filter_value_and_grad(lambda blocks: jnp.square(unscanned(blocks, x)).mean())(blocks)
    return eqx.apply_updates(blocks, jax.tree.map(lambda g: -0.1 * g, grads)), loss


@parity.pin
def forward():
    return parity.Case(scanned, parity.stack(new_blocks()), new_batch(1))


def test_the_loop_holds_the_pin():
    forward.check(lambda stacked, x: unscanned(parity.unstack(stacked), x))


def test_the_exact_gelu_does_not():
    def candidate(stacked, x):
        stacked = eqx.tree_at(
            lambda block: block.activation, stacked, lambda x: jax.nn.gelu(x, approximate=False)
        )
        return unscanned(parity.unstack(stacked), x)

    with pytest.raises(parity.Mismatch):
        forward.check(candidate)


def test_the_step_donates_the_model():
    parity.assert_donates(train_step, new_batch(1), new_blocks(), donated=(1,))


def test_training_lowers_the_loss_and_leaves_our_model_alive():
    blocks = new_blocks()
    _, losses = parity.rollout(lambda blocks, x: train_step(x, blocks), blocks, [new_batch(1)] * 3)
    assert losses[0] > losses[1] > losses[2]
    parity.assert_close(blocks, new_blocks(), rtol=0, atol=0)
