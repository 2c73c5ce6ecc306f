"""Suspects include the lines that make no operation, and need no more of a reference than its outputs."""

import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

X = jnp.asarray(np.random.default_rng(0).normal(size=(6, 6)), jnp.float32)


def texts(divergence):
    return [linecache.getline(file, line).strip() for file, line in divergence.suspects]


def test_a_line_that_has_lost_its_step_comes_first():
    def inner(x):
        h = jnp.sin(x)
        h = h
        return h.T

    found = parity.locate(lambda x: inner(x) @ x, lambda x: jnp.cbrt(jnp.sin(x)).T @ x, X)
    assert not found.confirmed and texts(found)[0].startswith("h = h")


class Mixer:
    def __init__(self, is_sorted=True):
        self.is_sorted = is_sorted

    def __call__(self, x):
        h = jnp.sin(x)
        if self.is_sorted:
            h = jnp.sort(h)
        return h @ x


class Model:
    def __init__(self):
        self.mixer = Mixer(is_sorted=False)

    def __call__(self, x):
        return self.mixer(x)


def test_a_flag_is_followed_to_the_constructor_that_sets_it():
    assert "is_sorted=False" in texts(parity.locate(Model(), Mixer(), X))[0]


def test_without_inner_values_the_line_whose_edits_look_like_the_error_comes_first():
    def candidate(x):
        left = jnp.sin(x[:, :3]) * 2 + jnp.cos(x[:, :3]) * x[:, :3]
        right = jnp.tanh(x[:, 3:])
        return jnp.concatenate([left, right], 1)

    def reference(x):
        left, right = np.split(np.asarray(x), 2, 1)
        return np.concatenate([np.sin(left) * 2 + np.cos(left) * left, np.arctan(right)], 1)

    found = parity.locate(candidate, reference, X)
    assert not found.confirmed and texts(found)[0].startswith("right =")


def test_a_mask_on_the_wrong_axis_is_put_where_it_gets_its_axes():
    def attend(x, valid, axis):
        mask = jnp.expand_dims(valid, axis)
        bias = jnp.where(mask, 0.0, -1e9)
        return jax.nn.softmax(x @ x.T / 6 + bias) @ x

    found = parity.locate(*(lambda x, m, a=a: attend(x, m, a) for a in (1, 0)), X, jnp.arange(6) < 4)
    assert found.confirmed and "along axis 1 for 0" in found.fix and texts(found)[0].startswith("mask =")


def test_an_edit_that_works_at_more_lines_than_are_shown_confirms_none():
    def chain(x):
        a = jnp.sin(x)
        b = a @ x
        c = b * x
        d = c @ x
        e = d * x
        f = e @ x
        return f * x

    def reference(x):
        x = np.asarray(x)
        return (((np.sin(x) @ x * x) @ x * x) @ x * x) * np.float32(3)

    found = parity.locate(chain, reference, X)
    assert not found.confirmed and "may only make up for a slip" in found.hints[0]


@pytest.mark.slow
def test_a_layer_that_is_called_in_the_place_of_another_is_named():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"gate": torch.nn.Linear(6, 6), "up": torch.nn.Linear(6, 6)})
    reference = parity.from_torch(model, lambda m, x: m["gate"](x).tanh() * m["up"](x))
    w, b = (jnp.asarray(reference.weights[f"up.{name}"]) for name in ("weight", "bias"))

    def linear(x):
        return x @ w.T + b

    def port(x):
        gate = linear(x)
        return jnp.tanh(gate) * linear(x)

    found = parity.locate(port, reference, X)
    assert "the weights of `gate` for those of `up`" in found.fix and texts(found)[0].startswith("gate =")
