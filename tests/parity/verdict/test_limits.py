"""Each limit of a measured verdict, from just inside and just outside."""

import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.noise import limits
from param_decomp.parity.noise.wide import run_wide
from param_decomp.parity.reports.findings import Kind
from param_decomp.parity.verdict.judge import judge
from param_decomp.parity.verdict.readings import SNAPS, Reading
from param_decomp.parity.verdict.standard import Standard

from .by_hand import VALUE, errors_of, leaves_of, noise_of, report_on, standard_of


def judged(errors, expected=VALUE, **noise):
    return report_on(errors, expected, **noise).leaves[0]


@pytest.mark.parametrize("standing, room", [("healthy", 1), ("vanishing", 4), ("swamped", 4)])
@pytest.mark.parametrize("at, limit", [(7, 10), (..., 4)], ids=["one element", "all together"])
def test_an_error_may_reach_its_limit_and_no_further(standing, room, at, limit):
    inside, outside = (judged(errors_of(64, -limit * room * x, at), standing=standing) for x in (1, 1.01))
    assert (inside.used, outside.used) == pytest.approx((1, 1.01))
    assert inside.verdict == ("inconclusive" if standing == "swamped" else "pass")
    assert outside.verdict == "fail"


@pytest.mark.parametrize("at", [0, 69_999])
def test_one_element_fails_in_whichever_block_it_lies(at):
    report = judged(errors_of(70_000, 11, at))
    assert report.verdict == "fail"
    assert (report.findings[0].details["count"], report.findings[1].details["index"]) == (1, (at,))


def test_the_mean_is_taken_over_the_elements_that_are_noisy_or_differ():
    assert judged(errors_of(64, 5, 0), noisy=0).used == 5 / 4
    assert judged(errors_of(64, 5, slice(16)), noisy=4).used == 5 / 4
    assert judged(errors_of(64, 5, slice(16)), noisy=64).used == 2.5 / 4


def test_elements_that_nothing_bounds_do_not_count_as_compared():
    assert judged(np.zeros(4), sigma=[0, 1, np.inf, np.inf]).size == 2
    assert judged(np.zeros(4), standing="vanishing").size == 0


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_no_noise_and_no_flip_excuses_a_value_that_is_not_finite(special):
    assert judged(errors_of(4, special, 0), sigma=np.inf).verdict == "fail"
    assert judged(errors_of(4, special, 0), reach=2.0**900).verdict == "fail"


@pytest.mark.parametrize("sigma", [0.25, None], ids=["floats", "integers"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_flip_explains_up_to_three_times_its_reach(sigma, sign):
    def verdict(*errors):
        return judged(sign * np.array(errors, float if sigma else int), sigma=sigma, reach=[16, 0]).verdict

    assert [verdict(0, 0), verdict(48, 0), verdict(49, 0)] == ["pass", "inconclusive", "fail"]
    assert verdict(48, 3) == "fail"


def test_integers_that_are_one_float_still_differ_beyond_a_flips_reach():
    assert judged(np.array([0, 1]), 2**62, sigma=None, reach=[1, 0]).verdict == "fail"


def test_the_limits_are_those_that_the_manual_gives():
    assert [limits.element_limit(n) for n in (1, 100_000)] == [9.0, 15.5]
    assert [limits.rms_limit(freedom) for freedom in (1, 2, 1e6)] == [6.0, 4.7, 4.0]
    assert limits.row_limits(np.array([1.0, 2, 4, 1024]), 4) == pytest.approx(
        [13.81, 10.69, 8.52, 8], abs=0.01
    )
    assert limits.row_limits(np.array([1024.0]), 1) == pytest.approx([4.55], abs=0.01)


def quantised(errors, reached, expected=VALUE, is_coarse=False, **fields):
    """The report on 16 elements, of which a quantiser can move the first `reached` by 256."""
    fields = {"causes": ("quantiser",), "sigma": 0.5, "is_coarse": is_coarse} | fields
    return report_on(errors, expected, reach=errors_of(16, 256, slice(reached)), **fields)


@pytest.mark.parametrize(
    "fields", [{}, {"sigma": None}, {"is_coarse": True}], ids=["float32", "integers", "half"]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_values_that_a_flip_could_explain_are_inconclusive_and_others_fail(sign, fields):
    verdicts = [
        quantised(
            errors_of(16, x * sign, 0).astype(float if "sigma" not in fields else int), reached=7, **fields
        ).verdict
        for x in (256, 769)
    ]
    assert verdicts == ["inconclusive", "fail"]


@pytest.mark.parametrize("causes", [(), ("branch",), ("branch", "quantiser"), ("solver",)])
def test_no_other_decision_is_excused_without_a_second_program(causes):
    assert quantised(errors_of(16, 256, 0), reached=7, causes=causes).verdict == "inconclusive"


def test_a_swamped_leaf_is_not_excused_as_a_flip():
    assert quantised(np.zeros(16), 7, is_coarse=True, standing="swamped").verdict == "inconclusive"


@pytest.mark.parametrize("bits", SNAPS)
def test_a_snap_makes_a_near_tie_exact_and_moves_nothing_that_is_further_off(bits):
    x = np.float32([4.5 * (1 + 2e-7), 4.5 * (1 - 2e-7), 4.5 * (1 - 1e-4)])
    side = Side(lambda x: (jnp.round(x / 3), jnp.round(x), x / 3), [x], Options())
    program = side.program({})
    snapped, exact, plain = run_wide(Reading(snap_bits=bits).apply(program, 32), 32).values()
    assert (snapped.tolist(), exact.tolist()) == ([2, 2, 1], [5, 4, 4])
    assert plain == pytest.approx(x / 3, rel=2e-7)


def test_a_leaf_without_fitting_noise_is_held_to_the_fixed_tolerances_and_named():
    def report(actual, standard):
        return judge(leaves_of(actual), standard, Options()).report

    expected, loose = np.full(4, VALUE), noise_of((2, 2))
    assert not report(expected * 1.01, standard_of(expected, loose)).ok
    assert report(expected * (1 + 1e-15), standard_of(expected, loose)).kinds == {Kind.UNMEASURED_LEAVES}
    assert not report(expected, Standard(leaves_of(expected))).kinds
    assert not report(np.arange(4), standard_of(np.arange(4), loose)).kinds
    assert report(expected[:2], standard_of(expected, noise_of((4,)))).kinds == {Kind.SHAPE}
