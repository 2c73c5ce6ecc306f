import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, details_of, has_finding

X = np.random.default_rng(0).standard_normal((16, 32)).astype(np.float32)


def top_two(scores, values):
    _, chosen = lax.top_k(scores, 2)
    return values[chosen].sum(), values * 1.1


def test_a_tie_broken_the_other_way_is_inconclusive_and_names_its_line():
    values = jnp.float32([10, 20, 30, 40])
    tied = parity.measure(top_two, jnp.float32([3, 1, 1, 0]), values)
    assert tied.compare((jnp.float32(30), values * 1.1)).ok
    report = tied.compare((jnp.float32(40), values * 1.1))
    assert report.verdict == "inconclusive"
    assert has_finding(
        report, Kind.FLIPPED_DECISION, decisions=containing("_, chosen = lax.top_k(scores, 2)")
    )
    assert [x.details["names"] for x in tied.standard.noise_warnings()] == [["output[0]"]]
    assert tied.compare((jnp.float32(40), values * 1.2)).verdict == "fail"
    assert tied.compare((jnp.float32(400), values * 1.1)).verdict == "fail"

    clear = parity.measure(top_two, jnp.float32([3, 2, 1, 0]), values)
    assert clear.compare((jnp.float32(40), values * 1.1)).verdict == "fail"
    assert clear.standard.noise_warnings() == []


def test_a_where_one_ulp_from_its_cutoff_is_inconclusive_when_flipped():
    def gate(x):
        kink = jnp.where(x > 0.3, x - 0.3, 0.0)
        return jnp.where(x > 0.3, 1.0, -1.0) + kink

    x = np.float32([np.nextafter(np.float32(0.3), 1), 0.1, 0.9])
    baseline, right = parity.measure(gate, x), gate(x)
    report = baseline.compare(right.at[0].set(-1.0))
    assert report.verdict == "inconclusive"
    decisions = str(details_of(report, Kind.FLIPPED_DECISION)["decisions"])
    assert "1.0, -1.0" in decisions and "kink =" not in decisions
    assert baseline.compare(right.at[1].set(1.0)).verdict == "fail"


def test_a_boundary_that_exact_values_sit_on_is_a_bug_and_no_flip():
    x = np.float32([0, 1, 2])
    assert parity.measure(lambda x: jnp.asarray(x) > 1, x).compare(x >= 1).verdict == "fail"


@pytest.mark.parametrize(
    ("decide", "flipped"),
    [
        (jnp.argmax, 2),
        (jnp.argsort, [0, 2, 1]),
        (lambda x: jnp.floor(x * 0.1).astype(int), [0, 2, 2]),
    ],
)
def test_each_kind_of_decision_can_flip(decide, flipped):
    baseline = parity.measure(decide, jnp.float32([5, 30, 30]))
    assert baseline.compare(np.int32(flipped)).verdict == "inconclusive"
    clear = parity.measure(decide, jnp.float32([5, 34, 32] if decide is jnp.argmax else [5, 32, 34]))
    assert clear.compare(np.int32(flipped)).verdict == "fail"


def test_a_loop_that_runs_until_it_converges_is_measured_on_its_own_trips():
    def root(a):
        return lax.while_loop(lambda x: jnp.abs(x * x - a).max() > 1e-6, lambda x: (x + a / x) / 2, a)

    a = jnp.float32([2, 3, 0.7])
    baseline = parity.measure(root, a)
    assert baseline.compare(jnp.sqrt(a)).ok
    assert baseline.compare(jnp.sqrt(a) * 1.0001).verdict == "fail"


def chaotic(x):
    return lax.scan(lambda x, _: (3.9 * x * (1 - x), None), x, length=200)[0]


@pytest.mark.parametrize(
    "fn", [chaotic, lambda x: (chaotic(x), jnp.sin(x)), lambda x: jnp.append(chaotic(x), 2001 * x[0])]
)
def test_a_chaotic_state_is_inconclusive_even_against_itself(fn):
    with pytest.raises(parity.Inconclusive) as caught:
        parity.assert_parity(fn, fn, jnp.linspace(0.1, 0.4, 8))
    assert caught.value.report.bad_leaves[0].findings[0].kind is Kind.SWAMPED


def test_a_real_error_beside_a_swamped_leaf_still_fails():
    x = jnp.linspace(0.1, 0.4, 8)
    baseline = parity.measure(lambda x: (chaotic(x), jnp.sin(x)), x)
    assert baseline.compare((chaotic(x), jnp.sin(x) * 1.001)).verdict == "fail"
    assert baseline.compare((chaotic(x) * np.nan, jnp.sin(x))).verdict == "fail"


def attention_loss(params, x, reorder=False):
    keys = x[:, ::-1] @ params["k"][::-1] if reorder else x @ params["k"]
    return jnp.square(jax.nn.softmax((x @ params["q"]) @ (keys + params["key_bias"]).T) @ x).mean()


PARAMS = {"q": X.T[:, :4] / 8, "k": X.T[:, 4:8] / 8, "key_bias": X[0, :4] / 64}


def test_a_gradient_that_is_zero_in_exact_arithmetic_passes_and_is_named():
    baseline = parity.measure(jax.jit(jax.grad(attention_loss)), PARAMS, X)
    gradients = jax.jit(jax.grad(lambda p: attention_loss(p, X, reorder=True)))(PARAMS)
    report = baseline.compare(gradients)
    assert report.ok and [x.details for x in report.caveats] == [{"name": "output['key_bias']"}]
    assert baseline.compare(gradients | {"key_bias": jnp.full(4, 1e-3)}).verdict == "fail"


def three_adam_steps(params, x, reorder=False):
    optimiser = optax.adam(1e-2)

    def step(carry, _):
        updates, state = optimiser.update(jax.grad(attention_loss)(carry[0], x, reorder), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    return lax.scan(step, (params, optimiser.init(params)), length=3)[0]


def test_adam_on_a_key_bias_passes_though_it_steps_by_noise_alone():
    baseline = parity.measure(jax.jit(three_adam_steps), PARAMS, X)
    report = baseline.compare(jax.jit(three_adam_steps, static_argnums=2)(PARAMS, X, True))
    assert report.ok, report


@pytest.mark.slow
def test_those_adam_steps_pass_when_rechecked_without_fma():
    script = (
        f"import jax, pickle, sys; from {__name__} import PARAMS, X, three_adam_steps; "
        "pickle.dump(jax.device_get(jax.jit(three_adam_steps)(PARAMS, X)), sys.stdout.buffer)"
    )
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX"
    child = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"XLA_FLAGS": flags},
        cwd=Path(__file__).parents[3],
        stdout=subprocess.PIPE,
        check=True,
    )
    report = parity.measure(jax.jit(three_adam_steps), PARAMS, X).compare(pickle.loads(child.stdout))
    assert report.ok, report


def test_a_failure_says_how_far_out_of_the_noise_it_is_and_where():
    baseline, right = parity.measure(jnp.exp, X), jnp.exp(X)
    local = baseline.compare(right.at[3, 4:9].multiply(1.001))
    assert Kind.TIMES_THE_NOISE in local.kinds and has_finding(local, Kind.ERRORS_IN_A_BOX, box="3, 4:9")
    assert details_of(baseline.compare(right * 1.001), Kind.ERRORS_SPREAD)["share"] >= 0.995


def test_a_drift_too_small_for_any_one_element_fails_in_the_mean():
    report = parity.measure(jnp.exp, X).compare(jnp.exp(X) * (1 + 1.1e-6))
    assert report.verdict == "fail" and report.bad_leaves[0].findings[0].details["together"]


def test_exact_elements_do_not_dilute_the_mean():
    padded = lambda x, factor=1.0: jnp.pad(jnp.exp(x) * factor, 200)
    assert parity.measure(padded, X).compare(padded(X, 1 + 1.1e-6)).verdict == "fail"


def test_a_flip_excuses_an_integer_only_as_far_as_it_reaches():
    baseline = parity.measure(lambda x: jnp.floor(x * 10).astype(int), jnp.float32([0.3]))
    assert has_finding(
        baseline.compare(np.int32([2])),
        Kind.FLIPPED_DECISION,
        decisions=containing("floor at test_flips_and_swamping.py"),
    )
    assert baseline.compare(np.int32([300])).verdict == "fail"


def test_locate_invents_no_line_where_noise_swamps_the_result():
    divergence = parity.locate(chaotic, chaotic, jnp.linspace(0.1, 0.4, 8))
    assert divergence.line is None and "swamps" in str(divergence)
