"""A check does only as much measuring as its verdict needs, and gives the verdict of the full measurement."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.checks.check import judge_candidate
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.engine.rules.table import definition_of
from param_decomp.parity.noise.samples import Sampler
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.trace import trace
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

W, X = jnp.asarray(np.random.default_rng(0).normal(size=(2, 32, 32)) / 4, jnp.float32)


def layer(w, x, gain=1.0):
    return jnp.tanh(x @ w) * gain


def rewritten(w, x):
    return jnp.tanh(x[:, :16] @ w[:16] + x[:, 16:] @ w[16:])


def judged(candidate, reference, *args):
    """Give a check's report, and the samples of the standard that settled it, with None for the full one."""
    judgement = judge_candidate(Side(candidate, args, Options()), Side(reference, args, Options()))
    return judgement.report, judgement.standard.rough_samples


def test_a_plain_pass_takes_a_few_samples_and_compiles_nothing():
    with jax.default_matmul_precision("highest"):
        layer(W, X), rewritten(W, X)
    with parity.max_compiles(0):
        report, samples = judged(rewritten, layer, W, X)
    assert report.ok and samples == 8


def test_an_empty_leaf_is_no_obstacle():
    function = lambda x: (jnp.tanh(x), x[:0] * 3)
    assert parity.assert_parity(function, function, X)


def test_equal_bits_take_two():
    report, samples = judged(layer, layer, W, jnp.tile(X, (32, 1)))
    assert (report.used, samples) == (0, 2)


def test_a_gross_failure_takes_all_samples_but_no_full_measurement():
    report, samples = judged(lambda w, x: layer(w, x, 1.01), layer, W, X)
    assert (report.verdict, samples) == ("fail", 32)


def test_near_the_limit_the_verdict_is_that_of_the_full_measurement():
    baseline, verdicts = parity.measure(layer, W, X), set()
    for step in range(0, 48, 3):
        candidate = lambda w, x, gain=1 + step * 2.0**-23: layer(w, x, gain)
        full, (report, samples) = baseline.compare(candidate(W, X)), judged(candidate, layer, W, X)
        assert report.verdict == full.verdict
        assert samples is None or full.used < 0.9
        verdicts.add((report.verdict, samples is None))
    assert verdicts >= {("pass", False), ("fail", True)}


def test_a_large_error_behind_a_decision_gets_the_full_measurement():
    report, samples = judged(lambda x: jnp.where(x * 3 > 1, x, 1), lambda x: jnp.where(x * 3 > 1, x, 0), X)
    assert (report.verdict, samples) == ("fail", None)


def test_a_chaotic_reference_is_refused_even_against_itself():
    def logistic_map(x):
        for _ in range(50):
            x = 3.9 * x * (1 - x)
        return x

    with raises_finding(Kind.SWAMPED, parity.Inconclusive):
        parity.assert_parity(logistic_map, logistic_map, jax.nn.sigmoid(X[0]))


@pytest.mark.parametrize(
    "error", [lambda x: 1 + 1.5e-6, lambda x: jnp.where(x < 0, 2.0, 1.0)], ids=["faint", "small elements"]
)
def test_a_miscompiled_reference_is_refused_even_against_itself(error):
    def miscompiled(x):
        return jnp.exp(x) * (1.0 if isinstance(x, jax.core.Tracer) else error(x))

    with raises_finding(Kind.DISAGREES_WITH_OPERATIONS, parity.Inconclusive):
        parity.assert_parity(miscompiled, miscompiled, (X + 10).at[0, :4].add(-15))


def test_a_loop_that_runs_far_longer_than_was_guessed_is_compiled_after_all():
    count = lambda x: jax.lax.while_loop(lambda s: s[0] < 9000, lambda s: (s[0] + 1, s[1] + x), (0, x))[1]
    report, samples = judged(count, count, X[0])
    assert report.ok and samples is None


def test_a_block_that_a_python_loop_repeats_is_compiled_once():
    def network(depth):
        def forward(w, x):
            for _ in range(depth):
                x = x + layer(w, x) / depth
            return x

        return Sampler(trace(Call(forward, (W, X)), definition_of))

    assert isinstance(network(1)._run, CompiledRun)
    network(30).spreads()
    with parity.max_compiles(0):
        deep = network(60).spreads()
    assert np.isfinite(deep[0].sigma).all() and deep[0].sigma.all()


def test_lanes_go_in_batches_that_fit_the_budget(tmp_path, monkeypatch):
    program = trace(Call(layer, (W, jnp.tile(X, (64, 1)))), definition_of)
    assert Sampler(program).width == 32
    (tmp_path / "pyproject.toml").write_text("[tool.parity]\nmeasure_megabytes = 4")
    monkeypatch.chdir(tmp_path)
    assert Sampler(program).width == 4
