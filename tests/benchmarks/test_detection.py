import functools

import jax
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks.detection.__main__ import main
from benchmarks.detection.family import narrowed
from benchmarks.detection.programs import FAMILIES


@pytest.mark.slow
def test_the_benchmark_scores_every_rule():
    result = CliRunner().invoke(main, "--family diffusion --dtype float32 --seeds 1")
    assert result.exit_code == 0, result.output
    assert "| all | parity | 0 of 15 (0.0%) | 9 of 9 (100.0%) |" in result.output
    assert all(f"| all | {rule} |" in result.output for rule in ("chex", "torch dynamo", "FlashAttention"))


def test_an_empty_selection_is_refused():
    assert CliRunner().invoke(main, "--family diffusion --dtype complex64").exit_code == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_variant_is_another_program_than_its_reference(family):
    """A misspelt variant would be the reference itself, and pass for a harmless rewrite."""
    args = family.arguments(np.random.default_rng(0), family.scales[0])
    variants = ("", *family.variants)
    traces = [jax.make_jaxpr(functools.partial(family.program, v=v))(*args) for v in variants]
    programs = {(str(trace), *(np.asarray(c).tobytes() for c in trace.consts)) for trace in traces}
    assert len(programs) == len(variants)


@pytest.mark.slow
def test_families_are_spread_over_processes_and_formula_bugs_get_their_own_rows():
    options = "--family long_sum --family token_losses --dtype bfloat16 --seeds 1 --scales middle"
    result = CliRunner().invoke(main, f"{options} --peers-only --jobs 2")
    assert result.exit_code == 0, result.output
    assert "| half precision, formula bugs | chex | none | 2 of 2 (100.0%) |" in result.output
    assert "| half precision, precision bugs | chex | none | 2 of 2 (100.0%) |" in result.output


def test_a_stray_cast_survives_compilation():
    assert jax.jit(narrowed)(np.float32(1.001)) == 1


@pytest.mark.slow
def test_a_simulated_device_gets_a_row():
    options = "--family token_losses --dtype float32 --seeds 1 --scales middle --device tpu-v5e"
    result = CliRunner().invoke(main, options)
    assert result.exit_code == 0 and "| tpu-v5e | 0 of 2 | 2 of 2 | 0 | 2 |" in result.output, result.output
