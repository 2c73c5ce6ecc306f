"""Is it the same formula, and is it as precise?"""

import functools
import linecache

import jax
import jax.numpy as jnp
import jax.scipy.optimize
import jax.scipy.signal
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

BF16 = jnp.bfloat16
undiagnosed = pytest.mark.usefixtures("without_diagnosis")


def normal(*shape, dtype=BF16, scale=1.0, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) * scale, dtype)


def report_of(candidate, reference, *args, **options):
    try:
        return parity.assert_parity(jax.jit(candidate), jax.jit(reference), *args, **options)
    except (parity.Mismatch, parity.Inconclusive) as error:
        return error.report


def details(report, kind):
    findings = (*report.caveats, *(finding for leaf in report.leaves for finding in leaf.findings))
    return [finding.details for finding in findings if finding.kind is kind]


def line_of(report):
    return linecache.getline(report.divergence.file, report.divergence.line)


def block(x, w, eps=1e-5, approximate=True, last=lambda h: h / 10):
    power = jnp.square(x.astype("float32")).mean(-1, keepdims=True) + eps
    hidden = jax.nn.gelu(x * lax.rsqrt(power).astype(x.dtype) @ w, approximate)
    return last(hidden @ w)


X, W = normal(16, 64), normal(64, 64, scale=1 / 8)


@pytest.mark.parametrize(
    ("bug", "text"),
    [
        ({"eps": 1e-6}, "power ="),
        ({"approximate": False}, "hidden ="),
        ({"eps": 1e-6, "last": lambda h: h * 0.1}, "power ="),
    ],
    ids=["epsilon", "gelu", "epsilon beside a rounded constant"],
)
def test_a_bug_far_under_half_precisions_noise_fails_at_its_line(bug, text):
    candidate = functools.partial(block, **bug)
    assert parity.measure(jax.jit(block), X, W).compare(jax.jit(candidate)(X, W)).ok
    report = report_of(candidate, block, X, W)
    assert report.verdict == "fail" and Kind.ANOTHER_FORMULA in report.kinds
    assert text in line_of(report)


@undiagnosed
def test_each_variant_of_a_function_is_asked_too():
    def two_faced(x):
        is_traced = isinstance(x, jax.core.Tracer) and "Batch" in type(x).__name__
        return (jnp.sin(x).astype("float32") * (1.0005 if is_traced else 1)).astype(BF16)

    parity.assert_variants(jnp.sin, X)
    with raises_finding(Kind.ANOTHER_FORMULA) as caught:
        parity.assert_variants(two_faced, X)
    assert "vmapped variant" in caught.value.report.name


def test_a_constant_that_one_side_rounds_passes_with_a_note_of_both_values():
    exact = lambda x: (x.astype("float32") * 1152**0.5).astype(BF16)
    rounded = lambda x: x * jnp.asarray(1152**0.5, BF16)
    for role, report in (
        ("candidate", report_of(rounded, exact, X)),
        ("reference", report_of(exact, rounded, X)),
    ):
        assert report.ok and not report.weakened
        (note,) = details(report, Kind.ROUNDED_CONSTANT)
        assert (note["side"], note["held"], round(note["meant"], 3)) == (role, 34, 33.941)


@undiagnosed
@pytest.mark.parametrize(
    ("last", "verdict"),
    [
        (lambda h: h * 0.1, "pass"),
        (lambda h: h * 0.7 / 7, "pass"),
        (lambda h: h * 0.102, "fail"),
        (lambda h: h / 10.0625, "fail"),
    ],
    ids=["reciprocal", "fitted", "beyond its rounding", "the next bfloat16"],
)
def test_a_constant_may_move_by_its_rounding_and_no_further(last, verdict):
    assert report_of(functools.partial(block, last=last), block, X, W).verdict == verdict


def test_a_fit_to_a_lone_number_is_called_weak():
    def check(a, b):
        return report_of(lambda x: jnp.sin(x * a * b).sum(), lambda x: jnp.sin(x * (a * b)).sum(), jnp.abs(X))

    assert Kind.FIT_TO_FEW_OUTPUTS in check(0.7123, 1.8765).kinds
    as_typed = check(0.7, 1.9)
    assert as_typed.ok and not as_typed.weakened


def rotated(x, w):
    return x * jnp.cos(jnp.arange(16.0)[:, None] * 0.9 ** jnp.arange(64.0)).astype(BF16) @ w


TABLE = jnp.asarray(np.cos(np.arange(32)[:, None] * 0.9 ** np.arange(64)), BF16)


@undiagnosed
def test_a_table_that_one_side_stores_neither_fails_nor_blinds_the_check():
    table = TABLE[:16]
    report = report_of(lambda x, w: x * table @ w, rotated, X, W)
    assert report.ok and not report.weakened and Kind.ROUNDED_TABLE in report.kinds
    wrong = lambda x, w: ((x * table @ w).astype("float32") * 1.0001).astype(BF16)
    assert report_of(wrong, rotated, X, W).verdict == "fail"


@undiagnosed
def test_a_table_with_no_counterpart_could_hide_a_bug_and_is_named():
    report = report_of(lambda x, w: x * TABLE[:16] @ w, rotated, X, W)
    assert report.verdict == "inconclusive" and details(report, Kind.TABLE_AS_NOISE)[0]["side"] == "candidate"
    assert report_of(lambda x, w: x * TABLE[1:17] @ w, rotated, X, W).verdict == "fail"


@undiagnosed
def test_weights_that_both_sides_hold_in_other_layouts_lend_no_noise():
    first, second = W, normal(64, 64, scale=1 / 8, seed=1)
    stacked = jnp.stack([first.T, second.T])
    wrong = lambda x: (jnp.tanh(x @ stacked[0].T).astype("float32") * 1.0001).astype(BF16) @ stacked[1].T
    assert report_of(wrong, lambda x: jnp.tanh(x @ first) @ second, X).verdict == "fail"


def plain_attention(q, k, v, window=8):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype("float32"), k.astype("float32")) / 4
    seen = np.tri(32, dtype=bool) & ~np.tri(32, k=-window - 1, dtype=bool)
    weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v.astype("float32")).astype(q.dtype)


@undiagnosed
def test_a_kernel_that_rounds_its_probabilities_passes_and_a_window_one_too_wide_does_not():
    qkv = [normal(2, 32, 2, 16, seed=seed) for seed in range(3)]
    kernel = lambda left: functools.partial(
        jax.nn.dot_product_attention, is_causal=True, local_window_size=(left, 0)
    )
    assert parity.measure(jax.jit(plain_attention), *qkv).compare(kernel(8)(*qkv)).verdict == "fail"
    assert report_of(kernel(8), plain_attention, *qkv).ok
    assert report_of(kernel(9), plain_attention, *qkv).verdict == "fail"


@undiagnosed
@pytest.mark.parametrize("taps", [3, 31])
def test_a_convolution_by_fft_passes_and_a_faint_bug_in_it_does_not(taps):
    args = normal(500, dtype="float32"), normal(taps, dtype="float32")
    assert report_of(jax.scipy.signal.fftconvolve, jnp.convolve, *args).ok
    assert (
        report_of(lambda *xs: jax.scipy.signal.fftconvolve(*xs) * 1.000003, jnp.convolve, *args).verdict
        == "fail"
    )


def running_sum(x):
    terms = x * 2
    return lax.scan(lambda total, term: (total + term, None), jnp.zeros_like(x[0]), terms)[0]


def one_pass_variance(x):
    mean = x.mean(-1)
    squares = jnp.square(x).mean(-1)
    return squares - mean * mean


def loss(logits, dtype=BF16):
    log_probabilities = jax.nn.log_softmax(logits.astype(dtype))
    return -log_probabilities[:, 0].astype("float32").mean()


@pytest.mark.parametrize(
    ("candidate", "reference", "x", "text"),
    [
        (running_sum, lambda x: (x * 2).sum(0), normal(512, 32), "total + term"),
        (one_pass_variance, lambda x: x.var(-1), normal(16, 64, dtype="float32") + 100, "squares - mean"),
        (loss, functools.partial(loss, dtype="float32"), normal(32, 100, scale=2), "log_softmax"),
    ],
    ids=["sum", "variance", "softmax"],
)
def test_the_same_formula_many_times_less_precise_fails_at_the_line_that_loses_it(
    candidate, reference, x, text
):
    report = report_of(candidate, reference, x)
    assert report.verdict == "fail" and Kind.LESS_PRECISE in report.kinds
    assert text in line_of(report)


@undiagnosed
def test_one_imprecise_row_is_not_hidden_by_larger_ones():
    x = normal(64, 64, dtype="float32").at[5].set(normal(64, dtype="float32") * 1e-5)
    report = report_of(lambda x: jnp.exp(x) - 1, jnp.expm1, x)
    assert report.verdict == "fail" and report.leaves[0].findings[0].details["row"] == (5,)


@undiagnosed
def test_an_imprecise_reference_loosens_the_second_question_but_not_the_first():
    x = normal(512, 32)
    assert report_of(lambda x: (x * 2).sum(0), running_sum, x).ok
    wrong = lambda x: ((x * 2).astype("float32") * 1.001).sum(0).astype(BF16)
    assert report_of(wrong, running_sum, x).verdict == "fail"


@undiagnosed
def test_a_candidate_that_overflows_or_differs_from_its_own_trace_fails():
    x = normal(8, 64, dtype="float16", scale=200)
    norm = lambda dtype: lambda x: jnp.sqrt(jnp.square(x.astype(dtype)).mean(-1)).astype(x.dtype)
    assert Kind.OVERFLOWS in report_of(norm("float16"), norm("float32"), x).kinds
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(
            lambda x: jnp.sin(x) * (1 if isinstance(x, jax.core.Tracer) else 1.1), jnp.sin, X
        )


def quantised(x, w, grid=lambda y: y.astype(jnp.float8_e4m3fn), scale=1.0, divide=jnp.divide):
    hidden = x @ w
    step = jnp.abs(hidden).max() / 64 * scale
    return grid(divide(hidden, step)).astype(x.dtype) * step


def bits(count):
    return lambda y: lax.reduce_precision(y, 8, count)


@undiagnosed
@pytest.mark.parametrize("dtype", ["float32", BF16])
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ({}, {"grid": lambda y: y}),
        ({}, {"grid": lambda y: y.astype(jnp.float8_e5m2)}),
        ({}, {"scale": 1.05}),
        ({"grid": bits(5)}, {"grid": bits(4)}),
        ({"grid": lambda y: jnp.round(y).astype("int8")}, {"grid": lambda y: y.astype("int8")}),
    ],
    ids=["left out", "e5m2", "scale", "bits", "truncated"],
)
def test_a_quantiser_is_part_of_the_formula(right, wrong, dtype):
    sides = (functools.partial(quantised, **options) for options in (wrong, right))
    assert report_of(*sides, X.astype(dtype), W.astype(dtype)).verdict == "fail"


@undiagnosed
@pytest.mark.parametrize("grid", [lambda y: y.astype(jnp.float8_e4m3fn), jnp.round], ids=["float8", "round"])
def test_a_value_on_the_other_side_of_a_boundary_passes_with_a_note(grid):
    # The first column lies within a rounding of 8.5 steps, which is a boundary of both grids.
    step = 1 + jnp.abs(normal(64, 1, dtype="float32"))
    x = normal(64, 16, dtype="float32").at[:, :1].set(8.5 * step)
    reference = lambda x, step: grid(x / step).astype(x.dtype)
    candidate = lambda x, step: grid(lax.optimization_barrier(x * 3) / (step * 3)).astype(x.dtype)
    assert (jax.jit(reference)(x, step) != jax.jit(candidate)(x, step)).any()
    report = report_of(candidate, reference, x, step)
    assert report.ok and Kind.FLIPS_EXCUSED in report.kinds


@pytest.mark.slow
@undiagnosed
def test_a_router_that_picks_otherwise_in_half_precision_passes_and_its_bug_does_not():
    def routed(x, w, split=0, factor=1.0):
        chosen = lax.top_k(x[:, :split] @ w[:split, :8] + x[:, split:] @ w[split:, :8], 2)[1]
        return (w[chosen].sum(1).astype("float32") * factor).astype(BF16) * x

    x, halved = normal(2048, 64), functools.partial(routed, split=32)
    assert jnp.abs(jax.jit(routed)(x, W) - halved(x, W)).max() > 0.1
    assert Kind.FLIPS_EXCUSED in parity.assert_parity(halved, jax.jit(routed), x, W).kinds
    assert report_of(functools.partial(routed, factor=1.001), routed, x, W).verdict == "fail"


@undiagnosed
@pytest.mark.slow
def test_a_solver_excuses_no_more_than_its_own_tolerance():
    def fitted(a, b):
        objective = lambda x: jnp.log(jnp.cosh(a @ x - b)).sum()
        return jax.scipy.optimize.minimize(objective, jnp.zeros(5), method="BFGS").x

    a, b, solve = normal(20, 5, dtype="float32"), normal(20, dtype="float32"), jax.jit(fitted)
    assert parity.measure(solve, a, b).compare(solve(a, b) * 1.001).verdict == "fail"
    assert parity.assert_parity(lambda a, b: solve(a[::-1], b[::-1]), solve, a, b).ok


TANH = jnp.tanh(X)


def on_the_host(x):
    return jax.pure_callback(lambda x: np.tanh(np.asarray(x, np.float32)).astype(BF16), x, x)


@pytest.mark.parametrize(
    ("candidate", "reference", "reason"),
    [
        (
            on_the_host,
            jnp.tanh,
            Kind.NO_WIDE_RUN,
        ),
        (jnp.tanh, on_the_host, Kind.NO_WIDE_RUN),
        (lambda x: np.tanh(np.asarray(x)), jnp.tanh, Kind.NO_WIDE_RUN),
        (lambda x: TANH, jnp.tanh, Kind.NOT_COMPUTED_BY_JAX),
    ],
    ids=["callback", "callback in the reference", "numpy", "precomputed"],
)
def test_where_no_wide_run_is_possible_half_precisions_noise_judges_and_the_report_says_so(
    candidate, reference, reason
):
    assert reason in parity.assert_parity(candidate, reference, X).kinds
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda x: candidate(x) * jnp.bfloat16(1.25), reference, X)


def test_values_in_half_precision_are_judged_by_their_elements_and_say_so():
    assert Kind.VALUES_ONLY in parity.measure(jnp.tanh, X).compare(jnp.tanh(X)).kinds
    assert not parity.measure(jnp.tanh, X.astype("float32")).compare(jnp.tanh(X.astype("float32"))).weakened


@undiagnosed
@pytest.mark.parametrize("ids", [np.int32([1, 5, 2]), jnp.int32([1, 5, 2])], ids=["numpy", "jax"])
def test_a_reference_outside_jax_is_no_looser_when_it_reads_only_token_ids(ids):
    table = np.asarray(W, np.float32)
    reference, port = (
        lambda ids: np.tanh(table[np.asarray(ids)]),
        lambda ids: jnp.tanh(jnp.asarray(table)[ids]),
    )
    assert Kind.REFERENCE_UNTRACEABLE in parity.assert_parity(port, reference, ids).kinds
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda ids: port(ids) * 1.00005, reference, ids)


@undiagnosed
def test_a_reference_that_rounds_nothing_is_asked_too():
    looked_up = lambda x: x[jnp.array([3, 1, 4])]
    assert report_of(lambda x: jax.nn.one_hot(jnp.array([3, 1, 4]), 16, dtype=BF16) @ x, looked_up, X).ok
    assert report_of(lambda x: looked_up(x) * 1.008, looked_up, X).verdict == "fail"


@undiagnosed
@pytest.mark.parametrize("dtype", ["float32", BF16])
def test_an_output_in_float8_gets_no_tolerance_from_its_steps(dtype):
    def stored(x, w, factor=1.0, split=0):
        return ((x[:, :split] @ w[:split] + x[:, split:] @ w[split:]) * factor).astype(jnp.float8_e4m3fn)

    args = normal(256, 64, dtype=dtype), W.astype(dtype)
    assert report_of(functools.partial(stored, split=32), stored, *args).ok
    assert report_of(functools.partial(stored, factor=1.03), stored, *args).verdict == "fail"


def test_a_constant_that_both_sides_hold_may_also_stand_for_a_number_that_one_computes():
    def corrected(x, bias, decay=0.5):
        average = 0.1 * x
        step = jnp.tanh(average / bias)
        return step - decay * x

    reference = lambda x: corrected(x, (1 - jnp.float32(0.9) ** jnp.int32(1)).astype(BF16))
    report = report_of(lambda x: corrected(x, 0.1), reference, X)
    assert report.ok and details(report, Kind.ROUNDED_CONSTANT)[0]["meant"] == pytest.approx(0.1)
    assert "decay * x" in line_of(report_of(lambda x: corrected(x, 0.1, 0.51), reference, X))


@undiagnosed
@pytest.mark.parametrize("dtype", [BF16, "float16"])
@pytest.mark.parametrize(
    "candidate, reference",
    [
        (lambda x: (x * 10).sum(0) * 0.1, lambda x: (x / 0.1).sum(0) / 10),
        (lambda x: 1.3 * jnp.tanh(x * (1 / 1.3)), lambda x: 1.3 * jnp.tanh(x / 1.3)),
        (lambda x: jnp.tanh(x * 3**-0.5 * 3**-0.5) * 3**-0.5, lambda x: jnp.tanh(x / 3) * 3**-0.5),
    ],
    ids=["ten and a tenth", "and its reciprocal", "and its square"],
)
def test_a_constant_that_both_sides_hold_is_one_number_and_hides_no_faint_bug(candidate, reference, dtype):
    x = normal(10, 64, dtype=dtype)
    report = report_of(candidate, reference, x)
    assert report.ok and not report.weakened
    bent = lambda x: widely(lambda y: y + 1e-4 * y * y)(candidate(x))
    assert report_of(bent, reference, x).verdict == "fail"


@undiagnosed
def test_a_decay_that_float32_rounds_is_allowed_for_over_a_long_loop():
    def average(step):
        return lambda mean, xs: lax.scan(lambda mean, x: (step(mean, x), None), mean, xs)[0]

    args = normal(64, dtype="float32") + 1, normal(1000, 64, dtype="float32") + 1
    reference = average(lambda mean, x: mean + 0.001 * (x - mean))
    report = report_of(average(lambda mean, x: 0.999 * mean + 0.001 * x), reference, *args)
    assert report.ok and Kind.MAGNIFIED_CONSTANT in report.kinds
    assert (
        report_of(average(lambda mean, x: 0.9990002 * mean + 0.001 * x), reference, *args).verdict == "fail"
    )


def widely(fn):
    return lambda x: fn(x.astype("float32")).astype(x.dtype)


@undiagnosed
def test_a_constant_moves_only_within_the_numbers_that_round_to_it():
    assert report_of(lambda x: x * 0.99, widely(lambda x: x * 0.992), X).verdict == "fail"
    # A subnormal's rounding is 1.3% here, and not float16's usual 0.05%.
    x = normal(8, 48, dtype="float16", scale=0.01)
    folded = widely(lambda x: x * 48**0.5 * lax.rsqrt((x * x).sum(-1, keepdims=True) + 48e-6))
    assert report_of(folded, lambda x: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6), x).ok


@undiagnosed
def test_one_of_two_uses_of_a_function_may_be_widened():
    twice = lambda x: jax.nn.gelu(jax.nn.gelu(x))
    assert report_of(lambda x: widely(jax.nn.gelu)(jax.nn.gelu(x)), twice, X).ok
    above = lambda x: jnp.where(x > 0.3, x, 0)
    assert report_of(widely(above), above, X.at[0].set(0.3)).ok


@undiagnosed
def test_a_decay_that_rounds_to_one_is_inconclusive_and_is_named():
    report = report_of(lambda m, g: m + 0.001 * (g - m), lambda m, g: 0.999 * m + 0.001 * g, X, X[::-1])
    assert report.verdict == "inconclusive" and details(report, Kind.FACTOR_OF_ONE)[0]["side"] == "reference"


@undiagnosed
def test_biases_that_one_side_joins_lend_no_noise():
    first, second, joined = W[0], W[1], W[:2].ravel()
    fused = lambda x: jax.nn.gelu(jnp.tile(x, 2) + joined)
    apart = lambda x: jax.nn.gelu(jnp.hstack([x + first, x + second]), approximate=False)
    assert report_of(fused, apart, X).verdict == "fail"


def four_bits(x, w, activation=jnp.tanh, steps=lambda w, top: w / (top / 7)):
    top = jnp.abs(w).max(0)
    return activation(x @ (jnp.round(steps(w, top)) * (top / 7)))


@undiagnosed
def test_ties_that_reach_every_output_neither_fail_nor_excuse_a_bug():
    rewrite = functools.partial(four_bits, steps=lambda w, top: w * (7 / top))
    assert report_of(rewrite, four_bits, X, W).ok
    one_row = functools.partial(four_bits, activation=lambda h: jnp.tanh(h).at[-1].multiply(1.008))
    assert report_of(one_row, four_bits, X, W).verdict == "fail"


@undiagnosed
def test_half_precision_is_not_forgotten_behind_an_integer():
    steps = lambda scaled: lambda x: jnp.round(scaled(x)).astype("int8").astype("float32")
    assert (
        report_of(steps(lambda x: x.astype("float32") * 30.1), steps(lambda x: x * 30), X).verdict == "fail"
    )


def test_values_alone_cannot_show_that_a_difference_is_a_flip():
    step = 1 + jnp.abs(normal(64, 1, dtype="float32"))
    x = normal(64, 16, dtype="float32").at[:, :1].set(8.5 * step)
    flipped = jnp.round(x / step).at[:, 0].set(9.0)
    report = parity.measure(lambda x, step: jnp.round(x / step), x, step).compare(flipped)
    assert report.verdict == "inconclusive"
    faint = jnp.round(x / step).at[:, 0].multiply(1.001)
    assert (
        parity.measure(lambda x, step: jnp.round(x / step), x, step).compare(faint).verdict == "inconclusive"
    )
    summed = parity.measure(lambda x, step: jnp.round(x / step).sum(1), x, step)
    assert summed.compare(flipped.sum(1)).verdict == "inconclusive"


@undiagnosed
def test_flips_that_could_hide_any_loss_of_precision_are_inconclusive():
    gated = lambda x, w: jnp.where(x @ w > 0, x, 0)
    report = report_of(
        lambda *xs: running_sum(gated(*xs)), lambda *xs: (gated(*xs) * 2).sum(0), normal(512, 64), W
    )
    assert report.verdict == "inconclusive" and {Kind.MOSTLY_FLIPS, Kind.TOO_COARSE} <= report.kinds


@undiagnosed
def test_one_wrong_element_is_not_diluted_by_a_long_row():
    cut = lambda dtype: lambda x: jnp.where(jnp.arange(x.size).astype(dtype) < 300, 0, jnp.tanh(x))
    assert report_of(cut(BF16), cut("float32"), normal(16384).at[299].set(1)).verdict == "fail"


@undiagnosed
def test_a_reference_that_overflows_is_not_matched_by_a_finite_candidate():
    x = normal(8, 32, dtype="float16", scale=200)
    assert report_of(lambda x: x * (x / 1024), lambda x: x * x / 1024, x).verdict == "fail"


@undiagnosed
def test_a_faint_update_of_an_argument_that_the_candidate_forgets_fails():
    def step(state):
        state["w"] = state["w"] * 1.008
        return state["w"].size

    with raises_finding(Kind.ANOTHER_FORMULA):
        parity.assert_parity(lambda state: state["w"].size, step, {"w": X})


@undiagnosed
def test_the_function_of_a_custom_vjp_is_asked_and_not_only_its_forward_rule():
    wrong = jax.custom_vjp(lambda x: x * jax.nn.sigmoid(1.01 * x))
    wrong.defvjp(lambda x: (jax.nn.silu(x), x), lambda x, c: jax.vjp(jax.nn.silu, x)[1](c))
    assert [leaf.name for leaf in report_of(wrong, jax.nn.silu, X, grad=True).bad_leaves] == ["output"]


def test_a_kernel_that_only_its_registered_function_stands_for_weakens_the_check():
    kernel = Primitive("own_tanh")
    kernel.def_impl(jnp.tanh)
    kernel.def_abstract_eval(lambda x: x)
    parity.register_rule(kernel, jnp.tanh)
    assert Kind.KERNEL_REPLACED in parity.assert_parity(kernel.bind, jnp.tanh, X).kinds
    assert not parity.assert_parity(kernel.bind, jnp.tanh, X.astype("float32")).weakened


def test_doubles_that_span_hundreds_of_decades_keep_their_noise():
    with jax.enable_x64(True):
        x = jnp.linspace(-690.0, 100.0, 64)
        assert parity.measure(jnp.exp2, x * 1.44).compare(np.exp2(np.asarray(x * 1.44))).ok
