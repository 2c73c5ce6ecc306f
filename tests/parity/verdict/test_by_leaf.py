"""A leaf's verdict is its own: nothing that both sides return beside it changes it."""

import jax
import jax.numpy as jnp
import jax.scipy.signal
import numpy as np
import pytest

from param_decomp import parity

pytestmark = pytest.mark.usefixtures("without_diagnosis")


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng([1, *shape]).normal(size=shape), dtype)


def on_the_host(h):
    return jax.pure_callback(lambda h: -np.asarray(h), jax.typeof(h), h)


def centred(x):
    return (x - x.mean()).sum()


# Each is a candidate, a reference, their arguments and the verdict on their leaf.
PAIRS = {
    "a constant that cancels": (
        jax.jit(lambda x, n: x / (1 - jnp.float32(0.999) ** n)),
        lambda x, n: x / (1 - 0.999**3),
        (normal(64), jnp.int32(3)),
        "pass",
    ),
    "another method": (jax.scipy.signal.fftconvolve, jnp.convolve, (normal(500), normal(3)), "pass"),
    "a rounded constant": (lambda x: x * 0.1, lambda x: x / 10, (normal(64, dtype="bfloat16"),), "pass"),
    "only noise": (centred, centred, (normal(64),), "pass"),
    "a faint bug": (lambda x: jnp.exp(x) * 1.000002, jnp.exp, (normal(64),), "fail"),
    "another gelu": (lambda x: jax.nn.gelu(x, False), jax.nn.gelu, (normal(64, dtype="bfloat16"),), "fail"),
}
EXTRAS = {
    "bfloat16": (jnp.tanh, normal(8, dtype="bfloat16")),
    "float16 with constants": (lambda h: jnp.tanh(h * 0.1) / 10 * 0.999, normal(8, dtype="float16")),
    "bfloat16 with constants": (lambda h: jnp.tanh(h * 0.1) / 10 * 0.999, normal(8, dtype="bfloat16")),
    "a callback in bfloat16": (on_the_host, normal(8, dtype="bfloat16")),
    "many float32 elements": (jnp.tanh, normal(300, 300)),
    "float8": (lambda h: h.astype(jnp.float8_e4m3fn), normal(8)),
    "integers from bfloat16": (lambda h: jnp.argmax(h * h), normal(8, dtype="bfloat16")),
}
QUICK = ("bfloat16 with constants", "a callback in bfloat16")


def verdict_on_first_leaf(candidate, reference, *args):
    try:
        report = parity.assert_parity(candidate, reference, *args)
    except (parity.Mismatch, parity.Inconclusive) as error:
        report = error.report
    return next(leaf.verdict for leaf in report.leaves if leaf.path == ("output", 0))


@pytest.mark.parametrize("name", PAIRS)
def test_the_verdict_on_a_leaf_alone(name):
    *sides, args, verdict = PAIRS[name]
    assert verdict_on_first_leaf(*(lambda *xs, f=f: (f(*xs),) for f in sides), *args) == verdict


@pytest.mark.parametrize(
    "extra", [pytest.param(x, marks=() if x in QUICK else pytest.mark.sweep) for x in EXTRAS]
)
@pytest.mark.parametrize("name", PAIRS)
def test_is_its_verdict_beside_an_identical_extra_leaf(name, extra):
    (*sides, args, verdict), (other, h) = PAIRS[name], EXTRAS[extra]
    assert (
        verdict_on_first_leaf(*(lambda h, *xs, f=f: (f(*xs), other(h)) for f in sides), h, *args) == verdict
    )


def test_a_check_whose_every_leaf_is_only_noise_is_inconclusive():
    with pytest.raises(parity.Inconclusive):
        parity.assert_parity(centred, centred, normal(64))


def test_a_leafs_limits_do_not_depend_on_the_size_or_number_of_the_others():
    def limits(fn):
        noise = parity.measure(fn, normal(4), normal(300, 300)).standard.noise.leaves["output", 0]
        return noise.element_limit, noise.rms_limit

    assert limits(lambda x, y: [jnp.exp(x[0])]) == limits(
        lambda x, y: [jnp.exp(x[0]), jnp.exp(y), *y[0, :20]]
    )
