"""How the answers to the two questions make a verdict. The first answer is given, so nothing is compiled."""

import dataclasses

import numpy as np
import pytest

from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.comparison.trees import Leaf
from param_decomp.parity.reports.findings import Kind
from param_decomp.parity.verdict.decide import Reason, decide
from param_decomp.parity.verdict.evidence import Evidence, Score
from param_decomp.parity.verdict.judge import judge, no_program

from .by_hand import PATH, VALUE, answering, errors_of, leaves_of, noise_of, pair_of, report_on, standard_of

SHAPE = 16, 64
NONE, GROSS = np.zeros(SHAPE), errors_of(SHAPE, 100)
# One element over its own limit, in a row that as a whole is precise.
STRAY = errors_of(SHAPE, 11, (0, 0))
FLIP = errors_of(SHAPE, 256, (0, 0))
WITHIN, OVER, FLIPPED = Score(0.4, 0.4), Score(2, 2), Score(2, 0.4)
ROWS = {
    Reason.ANOTHER_FORMULA: ("fail", Evidence(WITHIN, OVER), {}),
    Reason.LESS_PRECISE: ("fail", Evidence(WITHIN, WITHIN, OVER), {}),
    Reason.DIFFERS: ("fail", Evidence(OVER), {}),
    Reason.FORMULA_FLIPPED: ("inconclusive", Evidence(WITHIN, FLIPPED, WITHIN), {}),
    Reason.SWAMPED: ("inconclusive", Evidence(WITHIN), {"standing": "swamped"}),
    Reason.AGREES: ("pass", Evidence(OVER, WITHIN, WITHIN), {}),
    Reason.ONLY_FLIPS: ("pass", Evidence(FLIPPED, WITHIN, FLIPPED), {"causes": ("quantiser",)}),
    Reason.FORMULA_DOUBTFUL: ("inconclusive", Evidence(WITHIN, WITHIN, WITHIN, is_formula_doubtful=True), {}),
    Reason.FLIPPED: ("inconclusive", Evidence(FLIPPED), {"causes": ("quantiser",)}),
}


@pytest.mark.parametrize("reason", Reason)
def test_each_row_of_the_table_can_decide(reason):
    verdict, evidence, noise = ROWS[reason]
    leaf = standard_of(NONE, noise_of(SHAPE, is_coarse=True, **noise), wide=NONE).leaf(PATH)
    assert decide(evidence, leaf)[:2] == (verdict, reason)


@pytest.mark.parametrize(
    "errors, ask, verdict",
    [
        (STRAY, answering(0.5), "pass"),
        (STRAY, answering(0.51), "fail"),
        (STRAY, answering(2, without_flips=0.1), "fail"),
        (STRAY, answering(2), "fail"),
        (STRAY, no_program, "fail"),
        (GROSS, answering(0), "fail"),
        (NONE, answering(2), "pass"),
    ],
)
def test_a_float32_failure_is_overturned_only_by_a_clear_yes_to_both(errors, ask, verdict):
    assert report_on(errors, ask=ask).verdict == verdict


@pytest.mark.parametrize(
    "errors, used, without_flips, verdict",
    [
        (NONE, 0.9, 0.9, "pass"),
        (STRAY, 0.9, 0.9, "pass"),
        (NONE, 1.01, 1.01, "fail"),
        (NONE, 2, 0, "inconclusive"),
        (GROSS, 2, 0, "fail"),
        (errors_of(SHAPE, 3), 0, 0, "fail"),
    ],
)
def test_half_precision_must_pass_both_even_where_its_elements_agree(errors, used, without_flips, verdict):
    report = report_on(errors, ask=answering(used, without_flips), is_half=True)
    assert report.verdict == verdict and report.used >= used and not report.weakened


def test_another_formula_turns_a_doubt_into_a_failure():
    assert report_on(FLIP, ask=answering(2), reach=FLIP, causes=("quantiser",)).verdict == "fail"


def test_no_answer_excuses_a_fault_of_structure():
    pair = pair_of(STRAY)
    outputs = leaves_of(pair.actual) | {("args", 0): Leaf("args[0]", NONE)}
    report = judge(outputs, standard_of(pair.expected, noise_of(SHAPE)), Options(), answering()).report
    assert [(leaf.path, leaf.findings[0].kind) for leaf in report.bad_leaves] == [(("args", 0), Kind.EXTRA)]


@pytest.mark.parametrize("sigma", [1.0, None], ids=["floats", "integers"])
@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("causes", [(), ("quantiser",), ("solver",), ("branch",), ("branch", "quantiser")])
def test_only_some_decisions_may_fall_either_way(causes, is_half, sigma):
    may_flip = causes in [("quantiser",), ("solver",)] or (causes and is_half and sigma)
    flip = FLIP if sigma else FLIP.astype(int)
    options = {"ask": answering(), "is_half": is_half, "sigma": sigma, "reach": FLIP, "causes": causes}
    report = report_on(flip, **options)
    assert report.verdict == ("pass" if may_flip else "inconclusive")
    assert (Kind.FLIPS_EXCUSED in report.kinds) is bool(may_flip)
    assert report_on(4 * flip, **options).verdict == "fail"


def test_a_wide_result_does_not_excuse_a_number_for_the_references_infinity():
    expected = VALUE + errors_of(SHAPE, np.inf, (0, slice(2)))
    standard = standard_of(expected, noise_of(SHAPE, is_coarse=True), wide=np.full(SHAPE, VALUE))
    verdicts = [
        judge(leaves_of(actual), standard, Options(), answering()).report.verdict
        for actual in (expected, np.where(STRAY > 0, VALUE, expected))
    ]
    assert verdicts == ["pass", "fail"]


def test_half_precision_without_an_answer_is_held_to_its_elements_and_says_so():
    assert Kind.VALUES_ONLY in report_on(NONE, is_half=True).kinds
    assert report_on(STRAY, is_half=True).verdict == "fail"


def test_only_half_precision_and_what_does_not_pass_is_asked_about():
    noises = {"fine": noise_of(SHAPE), "off": noise_of(SHAPE), "half": noise_of(SHAPE, is_coarse=True)}
    standard = standard_of(NONE, None)
    standard = dataclasses.replace(
        standard,
        expected={(name,): Leaf(name, NONE) for name in noises},
        noise=dataclasses.replace(standard.noise, leaves={(name,): x for name, x in noises.items()}),
    )
    outputs = standard.expected | {("off",): Leaf("off", STRAY)}
    assert list(judge(outputs, standard, Options(), answering()).answers) == [("off",), ("half",)]
