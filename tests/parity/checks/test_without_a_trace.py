"""Against a reference without a trace, the candidate gets only the noise that the problem justifies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind

pytestmark = pytest.mark.usefixtures("without_diagnosis")

BF16 = jnp.bfloat16


def draw(*shape, mean=0.0, dtype="float32"):
    return jnp.asarray(np.random.default_rng([7, *shape]).normal(mean, size=shape), dtype)


def exact(x):
    return np.asarray(x).astype(float)


def report_of(candidate, reference, *args, **options):
    try:
        return parity.assert_parity(candidate, reference, *args, **options)
    except (parity.Mismatch, parity.Inconclusive) as error:
        return error.report


def in_one_pass(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def stack(x, weights, activation=jnp.tanh):
    for w in weights:
        x = x + activation(x @ w) / 4
    return x


def in_numpy(x, weights):
    return stack(exact(x), exact(weights), np.tanh).astype(BF16)


def gram(x):
    q = jnp.linalg.qr(x)[0]
    return q.T @ q


HALF = draw(8, 16, dtype=BF16), draw(4, 16, 16, dtype=BF16) / 4
STEPS = jnp.arange(1, 9) / 10

# Each is a reference, its arguments, a sound candidate, and one that must fail.
CASES = {
    "a tail": (
        lambda x: scipy.special.ndtr(-exact(x)),
        [jnp.linspace(0, 5, 32)],
        lambda x: jax.scipy.special.ndtr(-x),
        lambda x: 1 - jax.scipy.special.ndtr(x),
    ),
    "a variance": (lambda x: exact(x).var(-1), [draw(4, 32, mean=200)], lambda x: x.var(-1), in_one_pass),
    "a variance of half precision": (
        lambda x: exact(x).var(-1),
        [draw(4, 32, mean=5, dtype=BF16)],
        lambda x: x.astype("float32").var(-1),
        lambda x: in_one_pass(x).astype("float32"),
    ),
    "a rounded variance": (
        lambda x: np.round(10 * exact(x).var(-1)).astype("int32"),
        [draw(16, 16, mean=2000)],
        lambda x: jnp.round(10 * x.var(-1)).astype("int32"),
        lambda x: jnp.round(10 * in_one_pass(x)).astype("int32"),
    ),
    "pixels": (
        lambda x: np.rint(255 * exact(x)).astype("uint8"),
        [np.float32(np.arange(256) / 255)],
        lambda x: jnp.round(255 * (jnp.asarray(x) - 0.5 + 0.5)).astype("uint8"),
        lambda x: (255 * (jnp.asarray(x) - 0.5 + 0.5)).astype("uint8"),
    ),
    "a threshold": (
        lambda x: np.where(np.asarray(x) > STEPS[2].item(), x, 0),
        [STEPS],
        lambda x: x * (x > STEPS[2]),
        lambda x: x * (x >= STEPS[2]),
    ),
    "zeros": (
        lambda x: jnp.zeros(4),
        [draw(4, 32, mean=2000)],
        lambda x: (x - x.mean(-1, keepdims=True)).mean(-1),
        lambda x: in_one_pass(x) + 2,
    ),
    "the identity": (lambda x: jnp.eye(4), [draw(12, 4)], gram, lambda x: gram(x) * 1.0001),
    "half precision": (in_numpy, HALF, stack, lambda x, w: stack(x, w, lambda h: jnp.tanh(h * 1.0625))),
    "a Python float": (
        lambda x: float(exact(x).var()),
        [draw(64)],
        lambda x: float(x.var()),
        lambda x: float(x.var() * 1.0001),
    ),
    "a Python float of half precision": (
        lambda x: float(exact(x).var()),
        [draw(64, dtype=BF16)],
        jnp.var,
        lambda x: x.var(ddof=1),
    ),
    "a Python argument": (
        lambda t: np.float32(np.expm1(t)),
        [1e-6],
        jnp.expm1,
        lambda t: jnp.exp(t) - 1,
    ),
    "a tail that is scaled back up": (
        lambda x: scipy.special.erfcx(exact(x)),
        [jnp.linspace(0, 5, 32)],
        lambda x: jax.lax.erfc(x) * jnp.exp(x * x),
        lambda x: (1 - jax.lax.erf(x)) * jnp.exp(x * x),
    ),
    "an inverse": (
        lambda x: np.eye(len(np.asarray(x))),
        [draw(16, 16)],
        lambda x: x @ jnp.linalg.inv(x),
        lambda x: x @ jnp.linalg.inv(x + 1e-3),
    ),
    "a round number": (
        lambda x: exact(x).mean(),
        [np.arange(80) + 0.25],
        lambda x: exact(x).sum() / 80,
        lambda x: exact(x).sum() / 79,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_sound_candidate_passes_and_a_faulty_one_fails(name):
    reference, args, sound, faulty = CASES[name]
    report = report_of(sound, reference, *args)
    assert report.ok and bool(report.weakened) is (name in ("half precision", "zeros"))
    assert not report_of(faulty, reference, *args).ok


def test_the_reference_may_be_the_imprecise_side():
    x = draw(8, 32, mean=20)
    imprecise = lambda x: in_one_pass(np.asarray(x))
    assert report_of(lambda x: x.var(-1), imprecise, x).ok
    assert not report_of(lambda x: x.var(-1, ddof=1), imprecise, x).ok


def test_a_reference_that_only_runs_in_half_precision_gives_its_resolution():
    def reference(x, weights):
        return np.asarray(stack(*(jnp.asarray(np.asarray(y), BF16) for y in (x, weights))))

    (finding,) = [x for x in report_of(stack, reference, *HALF).caveats if x.kind is Kind.HALF_PRECISION_ONLY]
    factor = BF16(1 + 1.5 * finding.details["smallest"])
    assert factor < 1.1 and not report_of(lambda *xs: stack(*xs) * factor, reference, *HALF).ok


def test_a_quantiser_that_differs_on_wider_arguments_is_inconclusive():
    def quantised(x, levels=100):
        return (jnp.round(x.astype("float32") * levels) / levels).astype(x.dtype) @ HALF[1][0].astype(x.dtype)

    hidden = lambda x, levels=100: np.asarray(quantised(jnp.asarray(np.asarray(x)), levels))
    assert report_of(quantised, hidden, HALF[0]).ok
    assert not report_of(lambda x: x @ HALF[1][0].astype(x.dtype), lambda x: hidden(x, 10), HALF[0]).ok
    assert Kind.QUANTISER_WITHOUT_TRACE in report_of(lambda x: quantised(x, 104), hidden, HALF[0]).kinds


def test_an_argument_that_is_handed_back_is_no_evidence():
    vanishing = lambda exp: lambda x: (exp(-500 - x * x), x)
    x, reference = draw(16), vanishing(lambda x: np.exp(np.asarray(x)))
    assert Kind.ALL_BLANK in report_of(vanishing(jnp.exp), reference, x).kinds
    assert parity.measure(vanishing(jnp.exp), x).compare(reference(x)).verdict == "inconclusive"


def test_a_buffer_that_both_sides_write_to_hides_nothing():
    out = np.zeros(8, "float32")
    writing = lambda function: lambda x: function(np.asarray(x), out=out)
    assert report_of(writing(np.cos), writing(np.sin), draw(8)).verdict == "fail"


def test_half_precision_arguments_do_not_blunt_two_sides_in_numpy():
    variance = lambda ddof: lambda x: exact(x).var(ddof=ddof)
    x = draw(64, dtype=BF16)
    assert report_of(lambda x: np.square(exact(x) - exact(x).mean()).mean(), variance(0), x).ok
    assert report_of(variance(1), variance(0), x).verdict == "fail"


def test_a_leaf_that_is_only_noise_may_be_other_noise_in_the_reference():
    both = lambda x: (x.sum(-1), (x - x.mean(-1, keepdims=True)).sum(-1))
    stored = jax.device_get(both(draw(4, 32)[:, ::-1]))
    assert report_of(both, lambda x: (np.asarray(x), stored)[1], draw(4, 32)).ok


def test_a_sum_over_many_ties_lends_no_noise():
    quarters = np.float32(np.arange(-100, 100) / 4)
    spread = lambda ddof: lambda x: np.round(np.asarray(x)).std(ddof=ddof)
    assert report_of(spread(1), spread(0), quarters).verdict == "fail"


def test_a_candidate_cannot_make_its_own_leaf_unchecked():
    lossy = lambda x: (jnp.log(1 + jnp.expm1(x)), 2 * x)
    assert report_of(lossy, lambda x: (x, 2 * x), draw(32) * 1e-7).verdict == "fail"


def test_a_counter_is_no_evidence():
    step = lambda rate: lambda x, count: (jnp.exp(-rate * (1 + x * x)), count + 1)
    assert Kind.ALL_BLANK in report_of(step(500), step(900), draw(8), np.float32(2)).kinds


def test_a_result_in_float32_may_not_pass_through_half_precision():
    x, w = HALF[0], HALF[1][0]
    reference = lambda x, w: np.float32(exact(x) @ exact(w))
    assert report_of(lambda x, w: jnp.matmul(x, w, preferred_element_type="float32"), reference, x, w).ok
    assert report_of(lambda x, w: (x @ w).astype("float32"), reference, x, w).verdict == "fail"


def test_what_a_badly_conditioned_problem_could_hide_is_stated():
    normalised = lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    reference = lambda x: normalised(exact(x)).astype(x.dtype)
    reports = [report_of(normalised, reference, draw(8, 16, mean=mean, dtype=BF16)) for mean in (0, 8)]
    assert [Kind.ILL_CONDITIONED in report.kinds for report in reports] == [False, True]
