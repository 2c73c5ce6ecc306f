"""Properties of parity's verdicts on random programs, and the generator of those programs."""

import dataclasses
import functools

import pytest
from click.testing import CliRunner

from benchmarks.random_programs.__main__ import main
from benchmarks.random_programs.drawing import (
    draw_mutation,
    draw_program,
    draw_rewrite,
    is_well_conditioned,
    mutations,
)
from benchmarks.random_programs.program import DTYPES, Chain, Program, Stage, arguments, stages_of
from benchmarks.random_programs.scoring import Trial, run_trial, totals, without_locating
from benchmarks.random_programs.stages import KINDS

QUICK = 4
SEEDS = [pytest.param(seed, marks=[pytest.mark.sweep] * (seed >= QUICK)) for seed in range(100)]

CONSTANTS = (Stage("multiply", 0.1), Stage("tanh"), Stage("divide", 10))
EXTRA_LEAVES = {
    **{dtype: Chain("extra", dtype, (Stage("tanh"),)) for dtype in DTYPES},
    "integer": Chain("extra", "int32", (Stage("multiply", 3),)),
    "bfloat16 constants": Chain("extra", "bfloat16", CONSTANTS),
    "float32 constants": Chain("extra", "float32", CONSTANTS),
}
# Each extra leaf meets one seed in a quick run, and every seed in a sweep.
EXTRA_CASES = [
    pytest.param(seed, extra, marks=[pytest.mark.sweep] * (seed != index % QUICK))
    for index, extra in enumerate(EXTRA_LEAVES)
    for seed in range(12)
]


@functools.cache
def trial(seed, draw, extra=None):
    program = draw_program(seed)
    edit = draw(program)
    if extra:
        extend = lambda side: dataclasses.replace(side, chains=(*side.chains, EXTRA_LEAVES[extra]))
        program, edit = extend(program), dataclasses.replace(edit, program=extend(edit.program))
    with without_locating():
        return run_trial(program, edit)


@pytest.mark.sweep_after(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rewrite_passes(seed):
    result = trial(seed, draw_rewrite)
    assert result.verdict == "pass", str(result)


@pytest.mark.sweep_after(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_mutation_fails_in_exactly_the_leaves_that_it_changes(seed):
    result = trial(seed, draw_mutation)
    assert result.verdict == "fail", str(result)
    assert result.edit.changed_leaves <= result.bad_leaves.keys(), str(result)
    assert not result.edit.equal_leaves & result.bad_leaves.keys(), str(result)


@pytest.mark.parametrize("draw", [draw_rewrite, draw_mutation])
@pytest.mark.parametrize("seed, extra", EXTRA_CASES)
def test_an_identical_extra_leaf_changes_no_verdict(seed, extra, draw):
    alone, extended = trial(seed, draw), trial(seed, draw, extra)
    assert extended.bad_leaves == alone.bad_leaves, f"{extended}\n\nWithout the extra leaf:\n{alone.message}"


def test_a_seed_always_draws_the_same():
    def draw(seed):
        program = draw_program(seed)
        values = {name: array.tobytes() for name, array in arguments(program).items()}
        return program, draw_rewrite(program), draw_mutation(program), values

    assert draw(7) == draw(7)
    assert draw(7) != draw(8)


@pytest.mark.slow
def test_the_generator_covers_every_stage_rewrite_and_mutation():
    programs = [draw_program(seed) for seed in range(700)]
    stages = [stage for program in programs for _, _, stage in stages_of(program)]
    chains = [chain for program in programs for chain in program.chains]
    assert {stage.kind for stage in stages} == set(KINDS)
    assert {len(list(stages_of(program))) for program in programs} == set(range(3, 9))
    assert {len(program.chains) for program in programs} == {1, 2, 3}
    assert {(c.dtype, c.output_dtype) for c in chains} == {(d, out) for d in DTYPES for out in (d, "float32")}
    assert any(stage.upcast for stage in stages) and any(chain.source for chain in chains)

    rewrites = {f"{key}: {name}" for key, kind in KINDS.items() for name in kind.rewrites}
    assert {c for p in programs for c in draw_rewrite(p).changes} == rewrites | {"in float32", "jit"}
    bugs = {
        f"{key}: {name}" for key, kind in KINDS.items() for name in kind.mutations | kind.constant_mutations
    }
    assert {c for p in programs for c in draw_mutation(p).changes} == bugs


def one_chain(dtype, *stages):
    return Program(0, (4, 8), (Chain("a", dtype, stages),))


def test_a_constant_is_not_mutated_within_its_rounding():
    names = lambda dtype: dict(mutations(one_chain(dtype, Stage("multiply", 0.3)))).keys()
    assert names("float32") - names("bfloat16") == {"multiply: constant off by 0.3%"}


def test_a_leaf_that_cancels_is_ill_conditioned():
    assert is_well_conditioned(one_chain("float32", Stage("sum")))
    assert not is_well_conditioned(one_chain("float32", Stage("centre"), Stage("sum")))


def test_a_rewrite_that_is_not_equal_is_refused(monkeypatch):
    monkeypatch.setitem(KINDS["tanh"].rewrites, "odd", "x = jnp.tanh(-x)")
    with pytest.raises(AssertionError, match="not equal"):
        draw_rewrite(one_chain("float32", Stage("tanh")))


def test_wrong_verdicts_are_shown_and_counted(monkeypatch):
    program = one_chain("bfloat16", Stage("tanh"))
    trials = [
        Trial(program, draw_rewrite(program), "inconclusive", {"a": "inconclusive"}, False, ""),
        Trial(program, draw_mutation(program), "pass", {}, True, ""),
    ]
    assert "| bfloat16 leaves | 1 of 1 | 0 of 1 | 1 | 1 |" in totals(trials)
    monkeypatch.setattr("benchmarks.random_programs.__main__.gather", lambda *_: trials)
    result = CliRunner().invoke(main)
    assert result.exit_code == 1
    assert all(text in result.output for text in ("Seed 0: false alarm", "Seed 0: miss", "x = jnp.tanh(x)"))
