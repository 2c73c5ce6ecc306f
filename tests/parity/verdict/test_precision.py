"""The limits of the second question, on noise that is written by hand.

A reference's own error is sigma / √2, so an error of one sigma makes a candidate √2 times less precise.
"""

import numpy as np
import pytest

from param_decomp.parity.noise import limits
from param_decomp.parity.reports.findings import Kind

from .by_hand import VALUE, answering, errors_of, report_on

SHAPE = 16, 64
OWN = 0.5**0.5
# Where the errors lie, the most that each may be in units of the reference's own, and the row to be named.
PLACES = {"the whole leaf": (..., 4, (0,)), "one row": (15, 8, (15,)), "one element": ((15, 63), 40, (15,))}


def judged(errors, expected=VALUE, is_half=True, **noise):
    """Judge a leaf whose formula is the same. Any flip is a quantiser's."""
    return report_on(errors, expected, answering(), is_half, causes=("quantiser",), **noise)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "options, room",
    [({}, 1), ({"is_half": False}, 2), ({"standing": "swamped"}, 4), ({"sigma": 2.0**-20}, 2.0**-20)],
)
def test_an_error_may_come_near_its_limit_and_not_pass_it(place, options, room):
    at, limit, row = PLACES[place]
    inside, outside = (judged(errors_of(SHAPE, -x * limit * room * OWN, at), **options) for x in (0.99, 1.01))
    assert (inside.used, outside.used) == pytest.approx((0.99, 1.01))
    assert (inside.verdict, outside.verdict) == ("inconclusive" if "standing" in options else "pass", "fail")
    (finding,) = outside.leaves[0].findings
    assert (finding.kind, finding.details["row"]) == (Kind.LESS_PRECISE, row)


@pytest.mark.parametrize("shape", [(), (3,), (1100, 64), (2, 70_000)])
def test_the_last_element_of_any_shape_counts(shape):
    assert judged(errors_of(shape, 0)).used == 0
    assert judged(errors_of(shape, 50, (-1,) * len(shape))).verdict == "fail"


def test_the_error_is_taken_against_the_nearest_of_the_reference_and_the_truths():
    errors = errors_of(SHAPE, 20)
    assert judged(errors, truth=VALUE + errors + OWN).used == pytest.approx(1 / 4)
    assert judged(errors, truth=VALUE + errors + 10).verdict == "fail"
    assert report_on(errors, ask=answering(other_truths=(VALUE + errors,)), is_half=True).ok


@pytest.mark.parametrize("special", [np.nan, np.inf])
@pytest.mark.parametrize("sigma", [1.0, np.inf])
def test_a_value_that_is_not_finite_fails_whatever_its_noise(special, sigma):
    report = judged(errors_of(SHAPE, special, (0, 0)), sigma=sigma)
    assert report.verdict == "fail" and report.kinds == {Kind.OVERFLOWS}


@pytest.mark.parametrize(
    "value, sigma", [(-1e12, 64), (0, 1), (VALUE, np.inf)], ids=["fill", "zero", "unbounded"]
)
def test_elements_that_say_nothing_lend_no_room_to_the_rest(value, sigma):
    def halves(left, right):
        return np.broadcast_to(np.repeat([left, right], 32), SHAPE).astype(float)

    errors = halves(4.04 * OWN, 0)
    assert judged(errors, halves(VALUE, value), sigma=halves(1, sigma)).used == pytest.approx(1.01)


def test_elements_that_agree_on_a_real_value_or_miss_a_zero_do_count():
    assert judged(errors_of(SHAPE, 4 * OWN, (..., slice(16)))).used == pytest.approx(0.5)
    assert judged(errors_of(SHAPE, -2 * OWN), expected=2 * OWN).used == pytest.approx(0.5)


def test_a_fill_may_be_off_by_its_own_last_digits_only():
    at = (0, 0)
    expected, sigma = VALUE + errors_of(SHAPE, -1e12, at), 1 + errors_of(SHAPE, 63, at)
    verdicts = [judged(errors_of(SHAPE, x * 256 * OWN, at), expected, sigma=sigma) for x in (0.99, 1.01)]
    assert [report.verdict for report in verdicts] == ["pass", "fail"]


def test_a_row_whose_noise_lies_in_one_element_has_the_limit_of_an_element():
    sigma = np.ones(SHAPE) * 4
    sigma[0, 1:] = 2.0**-30
    (limit,) = limits.row_limits(np.ones(16), 4)[:1]
    assert judged(errors_of(SHAPE, 4 * limit * OWN * 1.01, (0, 0)), sigma=sigma).used == pytest.approx(1.01)


def test_a_small_element_is_held_to_its_rows_noise_and_not_to_its_own():
    sigma = 1 - errors_of(SHAPE, 1 - 2.0**-10, (0, 0))
    assert judged(errors_of(SHAPE, 20, (0, 0)), sigma=sigma).verdict == "pass"


@pytest.mark.parametrize("share, verdict", [(0.99 / 16, "pass"), (1.01 / 16, "fail")])
def test_but_it_may_not_be_lost(share, verdict):
    sigma, expected = 1 - errors_of(SHAPE, 1 - 2.0**-10, (3, 5)), VALUE - errors_of(SHAPE, VALUE - 1, (3, 5))
    report = judged(errors_of(SHAPE, share, (3, 5)), expected, sigma=sigma)
    assert report.verdict == verdict and (Kind.LOST_ELEMENT in report.kinds) is (verdict == "fail")


def test_a_flip_is_excused_up_to_three_times_its_reach_and_excuses_nothing_else():
    flip = {"reach": errors_of(SHAPE, 4, (0, 0)), "sigma": 0.25}
    excused = judged(errors_of(SHAPE, 12, (0, 0)), **flip)
    assert excused.ok and excused.kinds == {Kind.FLIPS_EXCUSED}
    assert judged(errors_of(SHAPE, 12.1, (0, 0)), **flip).verdict == "fail"
    beside = errors_of(SHAPE, 12, (0, 0)) + errors_of(SHAPE, 2.02 * OWN, 5)
    assert judged(beside, **flip).verdict == "fail"


@pytest.mark.parametrize("rows, is_most", [(4, False), (5, True)])
def test_flips_in_over_a_quarter_of_a_leaf_are_said_to_hide_its_precision(rows, is_most):
    errors = errors_of(SHAPE, 3.9 * OWN)
    errors[:rows], errors[0, 0] = 4.1 * OWN, 48
    assert (Kind.MOSTLY_FLIPS in judged(errors, reach=16).kinds) is is_most


def test_a_row_without_error_does_not_excuse_the_rest():
    assert judged(errors_of(SHAPE, 5 * OWN, slice(15))).verdict == "fail"


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**3])
@pytest.mark.parametrize("at, limit", [(0, 8), ((0, 0), 40)], ids=["row", "element"])
def test_a_row_is_held_to_its_own_noise_however_far_that_is_from_the_others(scale, at, limit):
    sigma = np.ones(SHAPE)
    sigma[0], sigma[1:4] = scale, max(scale, 1)
    errors = errors_of(SHAPE, 1.01 * limit * scale * OWN, at)
    assert judged(errors, sigma=sigma).used == pytest.approx(1.01)


def test_the_few_elements_that_have_a_bound_are_held_to_it():
    sigma = 1 + errors_of(SHAPE, np.inf, slice(1, None))
    assert judged(errors_of(SHAPE, 5), sigma=sigma).verdict == "fail"


def test_a_flip_that_only_its_element_shows_is_still_reported():
    assert Kind.FLIPS_EXCUSED in judged(errors_of(SHAPE, 30, (0, 0)), reach=16).kinds


def test_zeros_do_not_make_the_flips_look_few():
    errors = errors_of(SHAPE, 40, 0)
    assert Kind.MOSTLY_FLIPS in judged(errors, errors_of(SHAPE, VALUE, 0), reach=16).kinds
