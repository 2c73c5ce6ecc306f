"""How the answers to the two questions make a verdict. The first answer is given, so nothing is compiled."""

import dataclasses
import types

import numpy as np
import pytest

from param_decomp.parity import Report
from param_decomp.parity.checks import questions
from param_decomp.parity.checks.formula import Formula
from param_decomp.parity.comparison.trees import Leaf
from param_decomp.parity.noise.baseline import judge_leaves
from param_decomp.parity.noise.wide import NoWideRun
from param_decomp.parity.reports.report import LeafReport

from ..noise.by_hand import PATH, VALUE, baseline_of, errors_of, leaves_of, noise_of, pair_of

SHAPE = 16, 64
NONE, GROSS = np.zeros(SHAPE), errors_of(SHAPE, 100)
# One element over its own limit, in a row that as a whole is precise.
STRAY = errors_of(SHAPE, 11, (0, 0))
FLIP = errors_of(SHAPE, 256, (0, 0))


def also_at(paths, baseline):
    """The baseline with copies of its one leaf at more paths."""
    paths = [PATH, *paths]
    return dataclasses.replace(
        baseline,
        expected={path: Leaf(path[0], baseline.expected[PATH].value) for path in paths},
        noise=dataclasses.replace(baseline.noise, leaves=dict.fromkeys(paths, baseline.noise.leaves[PATH])),
        wide=baseline.wide and also_at(paths[1:], baseline.wide),
    )


@pytest.fixture
def ask(monkeypatch):
    """Gives the report on a leaf with these errors, whose wide run gets the verdict `formula`."""
    monkeypatch.setattr(questions, "require_widenable", lambda program: None)

    def ask(errors, formula="pass", used=0.0, *, narrow, expected=VALUE, truth=None, more=None, **noise):
        def compare_formulas(program, trial, *_):
            ask.trial = trial
            if formula is None:
                raise NoWideRun("no float64 here")
            leaves = (
                LeafReport(p, "output", formula, used, 1, "float32", ("it",)) for p in trial.truth.expected
            )
            return Formula(Report(tuple(leaves), weakened=ask.weakened), {}, trial.truth, [])

        monkeypatch.setattr(questions, "compare_formulas", compare_formulas)
        pair = pair_of(errors, expected)
        baseline = baseline_of(pair.expected, noise_of(SHAPE, **noise), is_coarse=narrow)
        if narrow and ask.has_wide_result:
            wide = baseline_of(pair.expected if truth is None else truth, noise_of(SHAPE, 2.0**-16))
            baseline = dataclasses.replace(baseline, wide=wide)
        baseline = also_at(ask.other_paths, baseline)
        actual = dict.fromkeys(baseline.expected, Leaf("output", pair.actual)) | (more or {})
        baseline = dataclasses.replace(baseline, expected=baseline.expected | ask.shared)
        actual |= ask.shared
        program = types.SimpleNamespace(names={PATH: "output"}, computed_paths=ask.computed)
        candidate = types.SimpleNamespace(program=lambda expected: program, kernels=ask.kernels)
        plain = questions.Judgement(judge_leaves(actual, baseline, False), actual, baseline)
        return questions.with_questions(plain, candidate, lambda: None, False).report

    ask.computed, ask.kernels, ask.weakened = {PATH}, set(), ()
    ask.has_wide_result, ask.other_paths, ask.shared = True, [], {}
    return ask


@pytest.mark.parametrize(
    "errors, formula, used, verdict",
    [
        (STRAY, "pass", 0.5, "pass"),
        (STRAY, "pass", 0.51, "fail"),
        (STRAY, "inconclusive", 0.1, "fail"),
        (STRAY, "fail", 2, "fail"),
        (STRAY, None, 0, "fail"),
        (GROSS, "pass", 0, "fail"),
        (NONE, "fail", 2, "pass"),
    ],
)
def test_a_float32_failure_is_overturned_only_by_a_clear_yes_to_both(ask, errors, formula, used, verdict):
    assert ask(errors, formula, used, narrow=False).verdict == verdict


@pytest.mark.parametrize(
    "errors, formula, used, verdict",
    [
        (NONE, "pass", 0.9, "pass"),
        (STRAY, "pass", 0.9, "pass"),
        (NONE, "fail", 2, "fail"),
        (NONE, "inconclusive", 2, "inconclusive"),
        (GROSS, "inconclusive", 2, "fail"),
        (errors_of(SHAPE, 3), "pass", 0, "fail"),
    ],
)
def test_half_precision_must_pass_both_even_where_its_elements_agree(ask, errors, formula, used, verdict):
    report = ask(errors, formula, used, narrow=True)
    assert report.verdict == verdict and report.used >= used and not report.weakened


def test_a_leaf_that_is_no_array_does_not_keep_the_questions_from_being_asked(ask):
    ask.shared = {("args", 0): Leaf("args[0]", "text")}
    assert ask(NONE, "fail", 2, narrow=True).verdict == "fail"


def test_another_formula_turns_a_doubt_into_a_failure(ask):
    assert ask(FLIP, "fail", 2, narrow=False, reach=FLIP, causes=("quantiser",)).verdict == "fail"


@pytest.mark.parametrize("narrow", [False, True])
def test_no_answer_excuses_a_fault_of_structure(ask, narrow):
    assert ask(STRAY, narrow=narrow, more={("args", 0): Leaf("args[0]", NONE)}).verdict == "fail"


@pytest.mark.parametrize("sigma", [1.0, None], ids=["floats", "integers"])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("causes", [(), ("quantiser",), ("solver",), ("branch",), ("branch", "quantiser")])
def test_only_some_decisions_may_fall_either_way(ask, causes, narrow, sigma):
    may_flip = causes in [("quantiser",), ("solver",)] or (causes and narrow and sigma)
    flip = FLIP if sigma else FLIP.astype(int)
    report = ask(flip, narrow=narrow, sigma=sigma, reach=FLIP, causes=causes)
    assert report.verdict == ("pass" if may_flip else "inconclusive")
    assert ("rounding took across a boundary" in str(report)) is bool(may_flip)
    assert ask(4 * flip, narrow=narrow, sigma=sigma, reach=FLIP, causes=causes).verdict == "fail"


def test_a_wide_result_does_not_excuse_a_number_for_the_references_infinity(ask):
    expected, truth = VALUE + errors_of(SHAPE, np.inf, (0, slice(2))), np.full(SHAPE, VALUE)
    assert ask(NONE, narrow=True, expected=expected, truth=truth).ok
    one_finite = leaves_of(np.where(STRAY > 0, VALUE, expected))
    assert ask(NONE, narrow=True, expected=expected, truth=truth, more=one_finite).verdict == "fail"


def test_half_precision_says_whenever_it_got_no_full_answer(ask):
    assert "cannot be run wider (no float64 here)" in ask(NONE, None, narrow=True).weakened[0]
    everywhere = ask(GROSS, narrow=True, reach=256, causes=("quantiser",))
    assert everywhere.ok and "could hide a loss of precision" in everywhere.weakened[0]
    ask.kernels, ask.weakened = {"attention"}, ("a fit",)
    fit, kernel = ask(NONE, narrow=True).weakened
    assert fit == "a fit" and "the registered function for attention" in kernel
    ask.computed = set()
    assert "JAX computes none" in ask(NONE, narrow=True).weakened[0]
    assert ask(STRAY, narrow=True).verdict == "fail"


def test_the_formula_is_judged_by_float32s_noise_or_not_asked_at_all(ask):
    ask(NONE, narrow=True)
    assert ask.trial.noise.leaves[PATH].sigma.flat().max() == 2.0**-16
    ask.has_wide_result = False
    assert ask(STRAY, narrow=True).verdict == "fail"


def test_a_candidate_that_cannot_be_widened_is_not_asked(ask, monkeypatch):
    def refuse(program):
        raise NoWideRun("a kernel")

    monkeypatch.setattr(questions, "require_widenable", refuse)
    assert ask(STRAY, narrow=True).verdict == "fail"


def test_an_argument_that_only_the_reference_changes_is_asked_about_too(ask):
    ask.other_paths = [("args", 0), ("grad", 0)]
    (reason,) = ask(NONE, narrow=True, noisy=1).weakened
    assert list(ask.trial.truth.expected) == [PATH, ("args", 0)] and list(ask.trial.untouched) == [
        ("args", 0)
    ]
    assert "JAX does not compute the candidate's grad;" in reason
    assert ask(NONE, narrow=True, noisy=0).weakened == ()
