import functools
import itertools
import linecache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from param_decomp.parity.reports.record import RecordedReport
from tests.parity.findings import raises_finding

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6, 16)).astype(np.float32)
WEIGHTS = (RNG.standard_normal((4, 2, 16, 16)) / 4).astype(np.float32)


def block(x, w, fault=None, rewritten=False):
    power = jnp.mean(x * x, -1, keepdims=True) + (2e-4 if fault == "epsilon" else 1e-5)
    h = x / jnp.sqrt(power) if rewritten else x * lax.rsqrt(power)
    with jax.named_scope("mixer"):
        h = h.astype(jnp.bfloat16).astype(h.dtype) if fault == "bfloat16" else h
        h = h[:, :8] @ w[0, :8] + h[:, 8:] @ w[0, 8:] if rewritten else h @ w[0]
    h = jnp.sin(h) if fault == "gross" else jnp.tanh(h)
    h = h[:, np.roll(np.arange(16), 3)] if fault == "permutation" else h
    h = h * 0.7
    h = h.at[2, 3].multiply(1.001) if fault == "one element" else h
    h = 0.9 * h + 0.1 * lax.stop_gradient(h) if fault == "gradient" else h
    return x + (h[:, ::-1] @ w[1, ::-1] if rewritten else h @ w[1])


def scanned(weights, x):
    return jnp.cos(lax.scan(lambda x, w: (block(x, w), None), x, weights)[0])


def looped(weights, x, fault=None, at=2, layers=4, rewritten=True):
    for i in range(layers):
        x = block(x, weights[i % 4], fault if i == at else None, rewritten)
    return jnp.cos(x)


def text(divergence):
    return linecache.getline(divergence.file, divergence.line)


def located(**options):
    return parity.locate(functools.partial(looped, **options), scanned, WEIGHTS, X)


def test_a_harmless_rewrite_has_no_divergence():
    assert located() is None


@pytest.mark.sweep_after(2)
@pytest.mark.parametrize("fault", ["epsilon", "bfloat16", "gross", "permutation", "one element"])
def test_a_fault_among_harmless_rewrites_is_found_at_its_line_and_layer(fault):
    divergence = located(fault=fault)
    assert f'"{fault}"' in text(divergence), divergence
    assert (divergence.file, divergence.iteration) == (__file__, 2)


@pytest.mark.parametrize(("layers", "first"), [(3, 3), (5, 4)])
def test_a_wrong_layer_count_names_the_loop_and_its_first_odd_iteration(layers, first):
    divergence = located(layers=layers)
    assert "for i in range(layers)" in text(divergence) and not divergence.confirmed
    assert divergence.iteration == first
    assert f"makes {layers} trips and the reference's 4" in str(divergence)


@pytest.mark.parametrize("trips", [2, 4])
def test_a_wrong_count_is_named_where_the_loop_gives_the_output_itself(trips):
    repeated = lambda count: lambda x: lax.fori_loop(0, count, lambda _, h: jnp.sin(h) * 1.3, x)
    assert f"length=3 for {trips} in scan" in parity.locate(repeated(trips), repeated(3), X).fix


@pytest.mark.slow
def test_a_fault_in_the_gradient_alone_is_found():
    candidate = functools.partial(looped, fault="gradient")
    assert parity.locate(candidate, scanned, WEIGHTS, X) is None
    divergence = parity.locate(candidate, scanned, WEIGHTS, X, grad=True)
    assert '"gradient"' in text(divergence) and divergence.iteration == 2


def test_a_mismatch_shows_both_sides_the_growth_and_the_truth():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(functools.partial(looped, fault="bfloat16", at=1), scanned, WEIGHTS, X)
    message = str(caught.value)
    assert "(convert_element_type, iteration 1, scope mixer)" in message
    assert "(dot_general, iteration 1, scope mixer)" in message and "else h @ w[0]" in message
    assert "at iteration 3" in caught.value.report.details and "at iteration 3" not in message
    assert "with no rounding to bfloat16" in message
    (truth,) = caught.value.report.caveats
    assert truth.details["candidate"] > 100 * truth.details["reference"] and not truth.details["is_another"]
    assert Kind.LESS_PRECISE in caught.value.report.kinds
    assert RecordedReport.of(caught.value.report).divergence.reference.operation == "dot_general"


def test_another_formula_is_told_from_lost_precision():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: jnp.sin(x) * 1.001, jnp.sin, X)
    assert caught.value.report.caveats[0].details["is_another"]


def test_a_permuted_output_is_found():
    def candidate(x):
        flipped = jnp.sin(x)[::-1]
        return flipped * 3

    assert "flipped =" in text(parity.locate(candidate, lambda x: jnp.sin(x) * 3, X))


def test_an_untraceable_candidate_is_a_divergence_without_a_line():
    divergence = parity.locate(np.cos, jnp.sin, X)
    assert (divergence.file, divergence.line, divergence.suspects) == (None, None, ())
    assert "JAX cannot trace the candidate" in str(divergence)


def test_a_fault_that_shows_only_when_run_as_given_gets_no_line_and_no_invented_reason():
    candidate = lambda x: jnp.sin(x) + (0 if isinstance(x, jax.core.Tracer) else 1)
    divergence = parity.locate(candidate, jnp.sin, X)
    assert divergence.line is None and "try it without jit" in str(divergence)
    assert "miscompiled" not in str(divergence)


@pytest.mark.parametrize("setting", ["locate_seconds", "locate_megabytes"])
def test_a_spent_budget_says_which_to_raise_and_leaves_the_mismatch(setting, tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(f"[tool.parity]\n{setting} = 1e-9\n")
    monkeypatch.chdir(tmp_path)
    with raises_finding(Kind.VALUES_DIFFER, together=False) as caught:
        parity.assert_parity(jnp.cos, jnp.sin, X)
    assert f"raise {setting}" in str(caught.value.report.divergence)


def test_a_crash_while_locating_leaves_the_mismatch():
    calls = itertools.count()
    # The check's own call and its float64 run succeed.
    failing_later = lambda x: np.cos(x) if next(calls) < 2 else 1 / 0
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: jax.pure_callback(failing_later, jax.typeof(x), x), jnp.sin, X)
    assert next(calls) > 2 and caught.value.report.divergence.line is None


def test_a_passing_check_neither_traces_its_candidate_nor_locates():
    calls = []
    assert parity.assert_parity(lambda x: calls.append(x) or jnp.sin(x), jnp.sin, X).divergence is None
    assert len(calls) == 1


@pytest.mark.slow
def test_a_fault_in_one_element_of_a_large_argument_is_found():
    def candidate(x):
        clipped = jnp.minimum(x, 0.99999)
        return jnp.arccos(clipped / 1.01)

    x = RNG.uniform(0.9, 0.99, 16_384).astype(np.float32)
    x[7] = 1
    assert "clipped =" in text(parity.locate(candidate, lambda x: jnp.arccos(jnp.divide(x, 1.01)), x))


def test_an_error_of_one_rounding_confirms_nothing():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(lambda x: jnp.exp(x) * (1 + 1.2e-7), jnp.exp, X, rtol=0, atol=0)
    assert not caught.value.report.divergence.confirmed


def attention(x, capped=True, fill=-1e30):
    raw = x @ x.T * 0.3
    scores = 5 * jnp.tanh(raw / 5) if capped else raw
    masked = jnp.where(np.tri(6, dtype=bool), scores, fill)
    return jax.nn.softmax(masked) @ x


@pytest.mark.parametrize("fill", [-1e30, -1e9, -np.inf])
def test_a_missing_step_lies_between_the_suspects_whatever_fills_the_mask(fill):
    divergence = parity.locate(lambda x: attention(x, False, fill), attention, jnp.array(X))
    assert {"raw", "masked"} <= {place.text.split()[0] for place in divergence.places}
    assert "e-3" not in str(divergence)


def test_swapped_arguments_are_found_at_the_call():
    def gap(a, b):
        log_p = jax.nn.log_softmax(a)
        return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(b))).sum(-1)

    def candidate(a, b):
        return gap(b, a)

    divergence = parity.locate(candidate, gap, X, X + np.cos(X) / 5)
    assert "gap(b, a)" in text(divergence) and "`b` and `a` exchanged" in divergence.fix


def test_a_key_that_is_used_twice_is_found_at_its_second_use():
    def draws(key, which=1):
        keys = jnp.unstack(jax.random.split(key))
        first = jax.random.uniform(keys[0], (64,))
        second = jax.random.uniform(keys[which], (8, 9))
        return first.sum() + second

    assert "second =" in text(parity.locate(lambda key: draws(key, 0), draws, jax.random.key(0)))


def test_a_last_step_that_changes_nothing_is_followed_back_to_its_factor():
    def blend(x, power=1):
        share = jnp.cos(x[0, :1]) ** power
        kept = jnp.sin(x) * share
        return kept + (1 - share) * x

    assert "share =" in text(parity.locate(lambda x: blend(x, 0), blend, X))


@pytest.mark.parametrize("stops", ["candidate", "reference"])
def test_a_gradient_that_one_side_stops_shows_that_sides_stop(stops):
    def gated(x, stop):
        hidden = jnp.sin(x)
        seen = lax.stop_gradient(hidden) if stop else hidden
        return hidden * jax.nn.softmax(seen)

    sides = (functools.partial(gated, stop=side == stops) for side in ("candidate", "reference"))
    divergence = parity.locate(*sides, X, grad=True)
    line = gated.__code__.co_firstlineno + 2
    assert f"only the {stops} stops the gradient" in divergence.hints[0] and divergence.hints[0].endswith(
        f":{line}"
    )
    assert not divergence.confirmed and divergence.line == line - (stops == "reference")


def test_a_vmapped_loop_whose_rows_stop_apart_is_followed():
    def grown(x, factor=1.5):
        def body(value):
            return value * factor

        return jax.vmap(lambda start: jnp.log(lax.while_loop(lambda v: v < 9, body, start)))(x)

    x = jnp.array([0.7, 2.3, 5.1, 8.3])
    assert "value * factor" in text(parity.locate(lambda x: grown(x, 1.5001), grown, x))


@pytest.mark.filterwarnings("error")
def test_a_suite_under_jaxs_strict_modes_is_still_measured_and_located():
    def attend(x, scale=1.0):
        scaled = x * scale
        return jax.nn.softmax(jnp.where(x > -1, scaled, -jnp.inf)) @ x.T

    x = jnp.array(np.random.default_rng(0).normal(size=(4, 40)), "float32")
    reference, wrong = jax.jit(lambda x: attend(x, 0.9)), jax.jit(lambda x: attend(x, 0.90002))
    with (
        jax.checking_leaks(),
        jax.debug_infs(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow"),
    ):
        with jax.debug_infs(False):
            assert parity.assert_parity(reference, reference, x, grad=True).ok
        with raises_finding(Kind.TIMES_THE_NOISE) as caught:
            parity.assert_parity(wrong, reference, x)
        assert "scaled = x * scale" in str(caught.value.report.divergence)


def test_a_fix_is_confirmed_in_bfloat16():
    def layer(x, w, factor=1.0):
        product = jnp.sin(x).astype(jnp.float32) @ (w.astype(jnp.float32) * 2)
        scaled = product * (0.7 * factor)
        return jnp.tanh(scaled.astype(x.dtype))

    args = jnp.array(X, jnp.bfloat16), jnp.array(WEIGHTS[0, 0], jnp.bfloat16)
    divergence = parity.locate(functools.partial(layer, factor=1.02), layer, *args)
    assert "scaled =" in text(divergence) and "with 0.7 for 0.714" in divergence.fix


def test_a_fault_in_a_rewritten_stretch_is_found_by_the_outputs():
    def tanh(x):
        growth = jnp.exp(2.002 * x)
        return (growth - 1) / (growth + 1)

    divergence = parity.locate(tanh, jnp.tanh, X)
    assert "growth =" in text(divergence) and "with 2 for 2.002" in str(divergence)


def test_a_wrong_value_that_is_computed_twice_is_blamed_where_it_first_is():
    def norm(x, axis):
        centred = x - x.mean(axis, keepdims=True)
        return centred / x.var(axis, keepdims=True) ** 0.5

    x = jnp.asarray(np.random.default_rng(0).normal(size=(8, 8)), "bfloat16")
    divergence = parity.locate(lambda x: norm(x, 0), lambda x: norm(x, 1), x)
    assert divergence.line == norm.__code__.co_firstlineno + 1


def test_a_numpy_table_that_stops_the_trace_is_named_with_its_remedy():
    table = np.float32([1, 2, 3])

    def candidate(x):
        return x * table[jnp.argmin(x)]

    told = str(parity.locate(candidate, lambda x: x * 2, jnp.arange(1.0, 4)))
    assert f"test_locate.py:{candidate.__code__.co_firstlineno + 1}; if a NumPy array is indexed" in told


def test_another_operation_on_the_same_two_arrays_is_blamed_before_a_harmless_rewrite():
    def reference(x, mean, scale):
        return (jnp.sin(x) - mean) * jax.lax.rsqrt(scale * scale + 1) * scale

    def candidate(x, mean, scale):
        factor = scale * jax.lax.rsqrt(scale * scale + 1)
        centred = jnp.sin(x) + mean
        return centred * factor

    divergence = parity.locate(candidate, reference, *np.random.default_rng(0).normal(size=(3, 64)))
    assert divergence.fix and "sub for add" in divergence.fix and "centred =" in text(divergence), divergence
