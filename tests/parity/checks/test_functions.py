import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, raises_finding

pytestmark = pytest.mark.usefixtures("without_diagnosis")
RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape).astype(np.float32) for shape in ((8, 32), (32, 8)))


def layer(x, w):
    return jnp.tanh(x @ w / 6)


def in_numpy(x, w):
    return np.tanh(np.asarray(x) @ np.asarray(w) / 6)


def test_an_explicit_tolerance_overrides_the_measured_one():
    slightly_off = lambda x, w: layer(x, w) * (1 + 3e-5)
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(slightly_off, layer, X, W)
    assert parity.assert_parity(slightly_off, layer, X, W, rtol=1e-4).ok


def test_gradients_catch_what_the_outputs_cannot():
    stopped = lambda x, w: layer(x, jax.lax.stop_gradient(w))
    assert parity.assert_parity(stopped, layer, X, W).ok
    with fails_at("gradient of args[1]") as caught:
        parity.assert_parity(stopped, layer, X, W, grad=True)
    assert len(caught.value.report.failed_leaves) == 1 and len(caught.value.report.leaves) == 3


def test_gradients_of_an_output_that_sums_to_one_are_not_zero():
    wrong = lambda x: jnp.exp(x) / jax.lax.stop_gradient(jnp.exp(x).sum()) * 1.0
    report = parity.assert_parity(lambda x: jnp.exp(jax.nn.log_softmax(x)), jax.nn.softmax, X[0], grad=True)
    assert not report.kinds & {Kind.VANISHING_LEAF, Kind.UNCHECKED_ELEMENTS}
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(wrong, jax.nn.softmax, X[0], grad=True)


@pytest.mark.parametrize(
    ("fn", "arg", "error", "words"),
    [
        (jnp.sin, np.int32([1]), ValueError, "no argument is a floating-point array"),
        (jnp.argmax, X, ValueError, "no output is a floating-point array"),
        (np.tanh, X, TypeError, "compare those as outputs"),
    ],
)
def test_gradients_that_cannot_be_taken_are_an_error(fn, arg, error, words):
    with pytest.raises(error, match=words):
        parity.assert_parity(fn, fn, arg, grad=True)


@pytest.mark.parametrize("reference", [in_numpy, lambda x, w: in_numpy(x.astype(float), w)])
def test_an_untraceable_reference_is_measured_on_the_jax_side(reference):
    report = parity.assert_parity(layer, reference, X, W)
    assert Kind.REFERENCE_UNTRACEABLE in report.kinds and not report.weakened
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda x, w: layer(x, w) * (1 + 3e-5), reference, X, W)


@pytest.mark.parametrize("cast", [jnp.bfloat16, jnp.float16])
def test_a_candidates_own_cast_does_not_widen_its_tolerance(cast):
    sloppy = lambda x, w: layer(jnp.asarray(x, cast), jnp.asarray(w, cast)).astype(jnp.float32)
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(sloppy, in_numpy, X, W)


def test_two_untraceable_sides_are_measured_by_calling_the_reference():
    reordered = lambda x, w: in_numpy(x[:, ::-1].copy(), w[::-1].copy())
    assert not parity.assert_parity(reordered, in_numpy, X, W).weakened
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda x, w: in_numpy(x, w) * np.float32(1.0001), in_numpy, X, W)


def test_an_untraceable_reference_with_hidden_randomness_is_refused():
    with raises_finding(Kind.NOT_REPEATABLE, parity.Inconclusive):
        parity.assert_parity(layer, lambda x, w: in_numpy(x, w) + RNG.random(dtype=np.float32), X, W)


def test_plain_operators_on_float64_arguments_are_judged_in_float64():
    x, w = X.astype(float) / 3, W.astype(float)
    assert parity.assert_parity(lambda x, w: x[:, ::-1] @ w[::-1], lambda x, w: x @ w, x, w).ok
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda x, w: x @ w * (1 + 1e-12), lambda x, w: x @ w, x, w)
    assert not jax.config.read("jax_enable_x64")


def test_integer_arguments_may_index_a_numpy_table():
    fn = lambda tokens, w: jnp.tanh(X[tokens] @ w)
    assert not parity.assert_parity(fn, fn, np.int32([1, 5]), W).kinds & {
        Kind.REFERENCE_UNTRACEABLE,
        Kind.MADE_ELSEWHERE,
    }


def test_functions_are_called_as_given_under_the_highest_precision():
    seen = []

    def candidate(x, label):
        seen.append((type(x), label, jax.config.jax_default_matmul_precision))
        return jnp.sin(x)

    parity.assert_parity(candidate, lambda x, label: jnp.sin(x), X, "text")
    assert seen == [(np.ndarray, "text", "highest")]
    assert jax.config.jax_default_matmul_precision is None


def test_a_mutation_on_either_side_alone_fails_and_spares_the_callers_array():
    def scribbling(x):
        x[0] = 0
        return jnp.ones(2)

    mine = X.copy()
    for pair in ((scribbling, lambda x: jnp.ones(2)), (lambda x: jnp.ones(2), scribbling)):
        with fails_at("args[0]"):
            parity.assert_parity(*pair, mine)
    np.testing.assert_array_equal(mine, X)


def test_a_modules_statistics_are_compared_with_its_outputs():
    def with_momentum(momentum):
        def call(norm, x):
            norm.momentum = momentum
            return norm(x)

        return call

    norm = nnx.BatchNorm(32, rngs=nnx.Rngs(0))
    assert parity.assert_parity(nnx.jit(with_momentum(0.9)), with_momentum(0.9), norm, X).ok
    with fails_at("args[0].mean"):
        parity.assert_parity(with_momentum(0.5), with_momentum(0.9), norm, X)


def test_values_in_place_of_functions_are_sent_to_assert_close():
    with pytest.raises(TypeError, match="use assert_close"):
        parity.assert_parity(X, X)


def test_functions_that_return_nothing_never_pass():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: None, lambda x: None, X)
    assert not any(leaf.size or leaf.findings for leaf in caught.value.report.leaves)


def test_a_float64_argument_that_only_jax_rounds_is_noise():
    x = RNG.uniform(0.5, 1.5, 256)
    assert parity.assert_parity(jnp.log, np.log, x).ok
    assert parity.assert_parity(np.log, jnp.log, x).ok


def test_a_ref_is_copied_and_its_mutation_compared():
    def adding(factor):
        def add(ref, x):
            ref[...] += factor * jnp.sin(x)
            return jnp.cos(x)

        return add

    ref = jax.new_ref(jnp.ones(X.shape))
    fixed = {Kind.REFERENCE_UNTRACEABLE, Kind.UNMEASURED_LEAVES}
    assert not parity.assert_parity(jax.jit(adding(1.1)), adding(1.1), ref, X).kinds & fixed
    with fails_at("args[0][...]"):
        parity.assert_parity(adding(1.1001), adding(1.1), ref, X)
    assert (ref[...] == 1).all()


def test_a_mutation_inside_a_plain_object_is_an_error():
    class Cache:
        def __init__(self):
            self.keys = X

    def store(cache, x):
        cache.keys = jnp.sin(x)
        return x

    with pytest.raises(TypeError, match=r"changed args\[0\].keys"):
        parity.assert_parity(store, store, Cache(), X)
