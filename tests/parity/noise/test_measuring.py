import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.noise.levels import Levels
from param_decomp.parity.reports.findings import Kind
from tests.parity.engine.programs import program_of
from tests.parity.findings import has_finding, raises_finding


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def judged(candidate, reference, *args):
    return parity.measure(jax.jit(reference), *args).compare(jax.jit(candidate)(*args))


def rms_norm(x, eps):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def test_an_epsilon_of_1e_6_for_1e_5_fails_on_unit_scale_inputs():
    assert judged(lambda x: rms_norm(x, 1e-6), lambda x: rms_norm(x, 1e-5), normal(8, 256)).verdict == "fail"


def test_exact_gelu_for_the_tanh_form_fails():
    assert judged(lambda x: jax.nn.gelu(x, approximate=False), jax.nn.gelu, normal(256)).verdict == "fail"


def test_a_correct_pair_passes_over_200_seeds_and_twelve_decades():
    reference = jax.jit(lambda x, w, scale: jnp.tanh(x @ w / 8) @ w.T * scale)
    candidate = jax.jit(lambda x, w, scale: (jnp.tanh(x[:, ::-1] / 8 @ w[::-1]) * scale) @ w.T)
    for seed, scale in enumerate(np.logspace(-6, 6, 200, dtype=np.float32)):
        args = normal(4, 64, seed=seed), normal(64, 16, seed=seed + 200), scale
        assert parity.measure(reference, *args).compare(candidate(*args)).ok, seed


@pytest.mark.parametrize("scale", [1e-12, 1e10, 1e18])
def test_sigma_neither_underflows_nor_overflows(scale):
    x, w = normal(8, 64) * np.float32(scale), normal(64, 8, seed=1) * np.float32(scale)
    baseline = parity.measure(jnp.matmul, x, w)
    assert baseline.compare(x[:, ::-1] @ w[::-1]).ok
    assert baseline.compare(x @ w * np.float32(1.0001)).verdict == "fail"


def test_a_zero_that_is_exact_on_one_side_only_passes():
    a, c = normal(64), normal(64, seed=1)
    b = np.where(np.arange(64) % 4 == 0, a, normal(64, seed=2))
    fused = (a.astype(float) * c - b * c).astype(np.float32)
    assert fused[::4].any()
    assert parity.measure(lambda a, b, c: (a - b) * c, a, b, c).compare(fused).ok


def test_constant_data_rounds_one_way_and_still_passes():
    x, w = np.full((4, 512), 0.1, np.float32), np.full((512, 4), 0.7, np.float32)
    baseline = parity.measure(jnp.matmul, x, w)
    assert baseline.compare(np.full((4, 4), np.cumsum(x[0] * w[:, 0])[-1])).ok
    assert baseline.compare((x.astype(float) @ w).astype(np.float32)).ok


def test_noise_stays_inside_each_functions_domain():
    def fn(x):
        unit = x / jnp.abs(x).max()
        return jnp.log(1 - jax.nn.sigmoid(20 * x) + 1e-7), jnp.sqrt(1 - unit * unit), jnp.arccos(unit)

    baseline = parity.measure(jax.jit(fn), normal(64))
    assert all(np.isfinite(leaf.sigma.flat()).all() for leaf in baseline.standard.noise.leaves.values())


def test_a_nan_that_the_program_means_to_make_is_no_noise():
    fn = lambda x: jnp.nanmean(jnp.sqrt(x), 0)
    assert judged(lambda x: fn(x) * 1.0001, fn, normal(32, 4)).verdict == "fail"


@pytest.mark.parametrize("fill", [-1e9, float(np.finfo(np.float32).min)])
def test_a_mask_adds_no_noise_even_to_a_row_that_it_hides_wholly(fill):
    mask = np.tril(np.ones((8, 8), np.float32), -1)
    fn = lambda s, mask: jax.nn.softmax(s + (1 - mask) * fill)
    baseline, right = parity.measure(jax.jit(fn), normal(8, 8), mask), fn(normal(8, 8), mask)
    assert baseline.compare(right).ok
    for row in (0, 5):
        assert baseline.compare(right.at[row].multiply(1.01)).verdict == "fail"


def test_an_off_by_one_in_a_count_fails():
    mask = (normal(8, 300) > 0).astype(np.float32)
    assert judged(lambda m: m.sum().astype(int) - 1, lambda m: m.sum().astype(int), mask).verdict == "fail"


def test_measuring_is_deterministic_and_takes_a_byte_for_each_element():
    noises = [parity.measure(lambda x: jnp.exp(x).sum(0), normal(9, 5)).standard.noise for _ in range(2)]
    one, other = (noise.leaves["output",] for noise in noises)
    assert (one.rms_limit, one.relative, one.sigma.base) == (
        other.rms_limit,
        other.relative,
        other.sigma.base,
    )
    assert one.sigma.codes.tobytes() == other.sigma.codes.tobytes()
    assert one.sigma.codes.nbytes == 5


@pytest.mark.parametrize("sizes", [[0, 1e-9, 3.0, np.inf], [1e-300, 1e300]])
def test_levels_keep_sizes_to_within_a_tenth(sizes):
    np.testing.assert_allclose(Levels.of(np.array(sizes)).flat(), sizes, rtol=0.1)


def test_a_deeper_scan_compiles_no_larger_a_program():
    fn = lambda ws: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), ws[0], ws)[0]
    assert len({len(list(program_of(fn, normal(depth, 4, 4)).block.walk())) for depth in (3, 30)}) == 1


def test_measure_says_what_to_do_with_a_function_that_it_cannot_trace():
    with pytest.raises(TypeError, match="use assert_parity"):
        parity.measure(np.tanh, normal(3))


def test_a_reference_with_hidden_randomness_is_refused():
    rng = np.random.default_rng(0)
    with raises_finding(Kind.NOT_REPEATABLE, parity.Inconclusive):
        parity.measure(lambda x: jnp.sin(x) + rng.standard_normal(3, np.float32), normal(3))


def test_a_reference_that_runs_otherwise_than_it_traces_is_refused():
    def miscompiled(x):
        return jnp.sin(x) if isinstance(x, jax.core.Tracer) else jnp.sin(x).at[1].add(1e-3)

    with raises_finding(Kind.DISAGREES_WITH_OPERATIONS, parity.Inconclusive) as caught:
        parity.measure(miscompiled, normal(3))
    assert has_finding(caught.value.report, Kind.WORST_ELEMENT, index=(1,))


def test_the_batched_reduction_that_jaxlib_can_miscompile_is_never_trusted():
    matrix, rows = jnp.array(normal(3, 3)), jnp.array(normal(32_769, 3, seed=1))
    eager = jax.vmap(lambda p: jnp.square(matrix @ p).sum())
    truth = np.square(np.asarray(rows, float) @ np.asarray(matrix, float).T).sum(1)
    with jax.default_matmul_precision("highest"):
        outputs = jax.jit(eager)(rows)
    # Whether this jaxlib has the fault is a fact about it, so each outcome has its right verdict.
    is_right = np.allclose(outputs, truth, rtol=1e-3, atol=1e-3)
    assert parity.measure(eager, rows).compare(outputs).verdict == ("pass" if is_right else "fail")
    if is_right:
        assert parity.measure(jax.jit(eager), rows).compare(truth.astype(np.float32)).ok
    else:
        with raises_finding(Kind.DISAGREES_WITH_OPERATIONS, parity.Inconclusive):
            parity.measure(jax.jit(eager), rows)


def test_half_precision_that_rounds_one_way_at_every_step_is_not_refused():
    fn = jax.jit(lambda x: lax.scan(lambda c, _: (c + jnp.bfloat16(0.003), None), x, length=20)[0])
    x = jnp.full(8, 1.01, jnp.bfloat16)
    assert parity.measure(fn, x).compare(x + jnp.bfloat16(0.06)).ok


def test_scaled_mask_entries_lend_no_tolerance_to_zeros():
    mask = np.tri(16, k=-8, dtype=bool)
    scores = lambda activation: lambda x: jnp.where(mask, activation(x @ x.T), -1e9) / 3
    assert judged(scores(jnp.positive), scores(jax.nn.relu), normal(16, 9)).verdict == "fail"


def test_noise_at_the_floor_of_a_leaf_does_not_swamp_it():
    tone = np.cos(2 * np.pi * 5 * np.arange(64) / 64).astype(np.float32)
    assert parity.measure(jnp.fft.rfft, tone).compare(np.fft.rfft(tone.astype(float)).astype(np.complex64)).ok


def test_dequantising_may_scale_before_it_subtracts():
    codes, scale = np.arange(256, dtype=np.float32), np.float32(0.0137)
    baseline = parity.measure(lambda q, s: (jnp.asarray(q) - 131) * s, codes, scale)
    assert baseline.compare(codes * scale - 131 * scale).ok


@pytest.mark.parametrize(
    ("textbook", "library"),
    [
        (lambda x: 0.5 * x * (1 + lax.erf(x / 2**0.5)), lambda x: jax.nn.gelu(x, approximate=False)),
        (lambda x: 0.5 * x * (1 + jnp.tanh(x / 2)), jax.nn.silu),
    ],
)
def test_a_gate_may_be_written_as_in_the_textbook(textbook, library):
    assert judged(textbook, library, 2 * normal(1024)).ok


def test_a_jit_with_compiler_options_is_measured_though_jax_cannot_nest_it():
    fn = jax.jit(lambda x: jnp.exp(x).sum(0), compiler_options={"xla_backend_optimization_level": 0})
    baseline, right = parity.measure(fn, normal(9, 5)), np.exp(normal(9, 5)).sum(0)
    assert [baseline.compare(right * np.float32(k)).verdict for k in (1, 1.00001)] == ["pass", "fail"]


@pytest.mark.parametrize("decay", [0.999, 0.997])
def test_a_constant_may_be_spelt_another_way_in_a_long_loop(decay):
    average = lambda step: lambda xs: lax.scan(lambda mean, x: (step(mean, x), None), xs[0], xs)[0]
    reference, xs = average(lambda mean, x: decay * mean + (1 - decay) * x), 1 + normal(1000, 64) / 4
    assert judged(average(lambda mean, x: mean + (1 - decay) * (x - mean)), reference, xs).ok
    assert (
        judged(average(lambda mean, x: (decay + 1e-6) * mean + (1 - decay) * x), reference, xs).verdict
        == "fail"
    )


def test_a_sum_of_mostly_equal_terms_may_round_one_way_in_every_row():
    labels = np.float32(0.9) * np.eye(48, dtype=np.float32) + np.float32(0.1 / 48)
    baseline = parity.measure(lambda labels: (jnp.sum(labels, 1) - 0.75).mean(), labels)
    for totals in labels.cumsum(1)[:, -1], labels.astype(float).sum(1):
        assert baseline.compare(np.float32((totals - 0.75).mean())).used < 0.5


def test_a_zero_within_the_noise_may_be_a_rougher_cancellation_elsewhere():
    a, b = normal(64), normal(64, seed=1)
    a[0] = b[0] = 1e-4
    baseline = parity.measure(lambda a, b: jnp.sin(a) - jnp.sin(b), a, b)
    first = np.eye(64, dtype=np.float32)[0]
    verdicts = [baseline.compare(np.sin(a) - np.sin(b) + first * error).verdict for error in (1e-7, 1e-5)]
    assert verdicts == ["pass", "fail"]


def test_a_rewrite_that_spoils_only_the_smallest_elements_is_told_so():
    x = np.append(normal(63), np.float32(1e-5))
    assert Kind.ONLY_SMALL_ELEMENTS in judged(lambda x: jnp.exp(x) - 1, jnp.expm1, x).kinds
    assert Kind.ONLY_SMALL_ELEMENTS not in judged(lambda x: jnp.expm1(x) * 1.0001, jnp.expm1, x).kinds
