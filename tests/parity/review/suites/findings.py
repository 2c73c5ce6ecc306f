"""A suite whose assertions each end in a comment with the finding that they should get."""

# ruff: noqa: PT009
import functools
import threading
import unittest

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model import W, X, dense, dense_in_reverse, stacked, transformer_inputs
from numpy.testing import assert_allclose

AT_IMPORT = dense(X, W)
IN_NUMPY = np.tanh(X @ W / 4)


def assert_near(a, b, tolerance=1e-5):
    jax.tree.map(lambda x, y: assert_allclose(x, y, rtol=tolerance, atol=tolerance), a, b)


def test_saved_outputs():
    output, saved = np.asarray(stacked(*transformer_inputs())), np.load("saved.npy")
    assert np.isfinite(np.asarray(stacked(*transformer_inputs()))).all()
    assert_allclose(output, saved, rtol=1e-5, atol=1e-6)  # flaky
    assert_allclose(stacked(*transformer_inputs()), jnp.asarray(saved))  # flaky


def test_the_same_bits_from_the_same_program():
    output = dense(X, W)
    before = np.array(output)
    assert_allclose(output, before)  # sound
    assert_allclose(np.array(dense(X, W)).T, np.array(dense(X, W)).T)  # sound
    assert_allclose(dense(X, W), AT_IMPORT)  # sound


def test_a_file_that_the_test_wrote(tmp_path):
    np.savez(tmp_path / "output.npz", output=dense(X, W))
    assert_allclose(dense(X, W), np.load(tmp_path / "output.npz")["output"])  # sound


def test_what_every_machine_rounds_alike():
    assert_allclose(jnp.asarray(X) * W, X * W)  # sound


def test_a_missing_factor():
    assert_allclose(dense(X, W) * 0.95, IN_NUMPY, rtol=0.1, atol=1e-3)  # differs


def test_a_factor_that_half_precision_hides():
    x, w = jnp.asarray(X, jnp.bfloat16), jnp.asarray(W, jnp.bfloat16)
    chex.assert_trees_all_close(dense(x, w), dense(X, W), atol=5e-2)  # sound
    scaled = jax.jit(lambda x, w: dense(x, w) * 1.01)
    chex.assert_trees_all_close(scaled(x, w), dense(x, w), atol=5e-2)  # differs


def test_a_small_error_in_one_unrecorded_number():
    assert_allclose(dense(X, W)[0, 0], IN_NUMPY[0, 0] * 1.001, rtol=0.1)  # unmeasured
    assert_allclose(dense(X, W)[0, 0], IN_NUMPY[0, 0] * 1.05, rtol=0.1)  # differs


def test_zeros_would_pass():
    chex.assert_trees_all_close({"a": dense(X, W)}, {"a": IN_NUMPY}, rtol=1.2)  # empty
    assert_allclose(dense(X, W) - dense_in_reverse(X, W), 0, atol=1e-5)  # sound
    assert_near([dense(X, W), jnp.asarray(X) * 1e-9], [IN_NUMPY, X * 1e-9])  # loose


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_the_worst_call_counts(scale):
    assert_near(dense(X, W) * scale, dense_in_reverse(X, W) * scale)  # empty


def test_a_wrapper():
    assert_near(dense(X, W), dense_in_reverse(X, W), tolerance=1e-1)  # loose


def test_functions_inside_the_test():
    def compare(a, b):
        assert_allclose(a, b, atol=1e-5)

    def run():
        compare(dense(X, W), IN_NUMPY)  # sound

    run()


def test_predicates():
    assert jnp.allclose(dense(X, W), dense_in_reverse(X, W), atol=1e-5)  # sound
    assert np.allclose(dense(X, W), IN_NUMPY, atol=1e-2)  # loose
    assert float(dense(X, W)[0, 0]) == pytest.approx(IN_NUMPY[0, 0], rel=1e-1)  # loose
    assert not np.allclose(dense(X, W), dense(W, X))
    with pytest.raises(AssertionError):
        assert_allclose(dense(X, W), dense(W, X))


def test_typed_numbers():
    assert_allclose(jnp.tanh(jnp.array([0.5, 1.0])), [0.4621, 0.7616], atol=1e-4)  # sound
    assert_allclose(jnp.tanh(jnp.array([0.5, 1.0])), [0.4321, 0.7216], atol=1e-1)  # differs


def test_a_finite_difference():
    x, h, f = jnp.float32(0.3), 1e-1, jnp.sin
    assert_allclose(jax.grad(f)(x), (f(x + h) - f(x - h)) / (2 * h), rtol=1e-1)  # sound
    assert_allclose(jax.grad(f)(x), (np.sin(0.3 + h) - np.sin(0.3)) / h, rtol=1e-1)  # sound


def test_a_monte_carlo_estimate():
    draws = np.random.default_rng(0).normal(size=4000).astype("float32")
    assert_allclose(jax.jit(lambda z: jnp.exp(z).mean())(draws), np.exp(0.5), rtol=0.1)  # sound


@pytest.mark.parametrize("steps", [12, 5000])
def test_an_optimiser_that_donates(steps):
    a, b, w = X[:, :2], W[0], jnp.zeros(2)
    step = jax.jit(lambda w: w - 0.04 * a.T @ (a @ w - b), donate_argnums=0)
    for _ in range(steps):
        w = step(w)
    assert_allclose(w, np.linalg.lstsq(a, b)[0], atol=3e-2)  # sound


def test_values_that_go_through_numpy():
    hidden = np.array(dense(X, W))
    losses = [float(dense(hidden, W)[i, 0]) for i in range(3)]
    assert_allclose(losses, np.tanh(hidden @ W / 4)[:3, 0], atol=1e-2)  # loose


def test_a_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(dense(X, W)))
    thread.start()
    thread.join()
    assert_allclose(results[0], IN_NUMPY, atol=1e-2)  # loose


def test_float64():
    with jax.enable_x64():
        x = X.astype(float)
        assert_allclose(jnp.sin(x), np.sin(x), rtol=1e-6)  # loose


def test_what_cannot_be_measured():
    assert_allclose(IN_NUMPY, np.tanh(X @ W.astype(float) / 4), atol=1e-5)  # unmeasured
    assert_allclose(dense.lower(X, W).compile()(X, W), dense(X, W))  # unmeasured


class Classes(unittest.TestCase):
    check = functools.partial(assert_allclose, atol=1e-2)

    def test_almost_equal(self):
        self.assertAlmostEqual(float(dense(X, W)[0, 0]), IN_NUMPY[0, 0], places=1)  # loose
        self.assertTrue(np.allclose(dense(X, W), IN_NUMPY, atol=1e-5))  # sound
        Classes.check(dense(X, W), IN_NUMPY)  # loose

    def test_fails_by_rounding(self):
        assert_allclose(dense(X, W), dense_in_reverse(X, W))  # flaky

    def test_fails_by_overflow(self):
        assert_allclose(jnp.log1p(jnp.exp(X * 50)), jax.nn.softplus(X * 50), atol=1e-4)  # differs

    def test_fails_by_a_bug(self):
        expected = jax.jit(lambda x, w: jnp.tanh(x @ w / 2))(X, W)
        assert_allclose(expected, dense(X, W), atol=1e-5)  # differs
