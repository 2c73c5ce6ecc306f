"""Plain JAX: a residual network under `lax.scan`, rewritten as a loop over a list of layers."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings

from param_decomp import parity
from param_decomp.parity import strategies


def block(layer, x):
    return x + jnp.tanh(x @ layer["w"] + layer["b"])


@jax.jit
def scanned(stacked, x):
    return jax.lax.scan(lambda x, layer: (block(layer, x), None), x, stacked)[0]


def unscanned(layers, x):
    for layer in layers:
        x = block(layer, x)
    return x


def rewritten(stacked, x):
    return unscanned(parity.unstack(stacked), x)


def new_model():
    w, b = jax.random.split(jax.random.key(0))
    return {"w": jax.random.normal(w, (3, 8, 8)) / 8**0.5, "b": jax.random.normal(b, (3, 8)) / 10}


def new_batch(seed):
    return jax.random.normal(jax.random.key(seed), (4, 8))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(forward, params, x):
    loss, grads = jax.value_and_grad(lambda params: jnp.square(forward(params, x)).mean())(params)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), loss


@parity.pin
def forward():
    return parity.Case(scanned, new_model(), new_batch(1), grad=True)


def test_the_loop_holds_the_pin():
    forward.check(rewritten)


def test_layers_in_the_wrong_order_do_not():
    with pytest.raises(parity.Mismatch):
        forward.check(lambda stacked, x: unscanned(parity.unstack(stacked)[::-1], x))


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(strategies.layer_stacks(depths=(1, 2)), strategies.arrays((4, 8)))
def test_they_agree_on_other_weights_and_depths(layers, x):
    parity.assert_parity(rewritten, scanned, parity.stack(layers), x)


def test_the_loop_survives_jax_transformations():
    parity.assert_variants(unscanned, parity.unstack(new_model()), new_batch(1))


def test_the_step_donates_and_does_not_wait():
    layers = parity.unstack(new_model())
    parity.assert_donates(train_step, unscanned, layers, new_batch(1), donated=(1,))
    parity.assert_nonblocking(train_step, unscanned, layers, new_batch(1))


def test_both_train_alike():
    def old(stacked, batches):
        return parity.rollout(functools.partial(train_step, scanned), stacked, batches)

    def new(stacked, batches):
        layers, losses = parity.rollout(
            functools.partial(train_step, unscanned), parity.unstack(stacked), batches
        )
        return parity.stack(layers), losses

    parity.assert_parity(new, old, new_model(), [new_batch(1), new_batch(2)])
