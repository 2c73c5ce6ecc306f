"""Checks of donation, dispatch, compiling and collectives are recorded and shown like those of values."""

import contextlib
import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from param_decomp import parity
from param_decomp.parity.reports import ledger, record
from param_decomp.parity.views import matrix, page, terminal

SHAPE = jax.ShapeDtypeStruct((4,), jnp.float32)
double = jax.jit(lambda x: 2 * x, donate_argnums=0)


def sharded(body):
    mesh = AbstractMesh((4,), ("d",), (AxisType.Auto,))
    return jax.shard_map(body, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)


def compile_once(allowed):
    with parity.max_compiles(allowed):
        jax.jit(lambda: 1.0)()


def total(x):
    return x + lax.psum(x, "d")


# For each name in the record: a check that passes, one that fails, and words of its failure.
CHECKS = {
    "assert_donates": (
        lambda: parity.assert_donates(double, jnp.ones(4)),
        lambda: parity.assert_donates(jnp.negative, jnp.ones(4)),
        "does not reuse 1 of 1",
    ),
    "assert_nonblocking": (
        lambda: parity.assert_nonblocking(double, jnp.ones(4)),
        lambda: parity.assert_nonblocking(lambda x: double(x).tolist(), jnp.ones(4)),
        "waits for the device",
    ),
    "max_compiles": (lambda: compile_once(1), lambda: compile_once(0), "at most 0 are allowed"),
    "assert_collectives_agree": (
        lambda: parity.assert_collectives_agree(sharded(total), SHAPE),
        lambda: parity.assert_collectives_agree(sharded(lambda x: lax.cond(x[0] > 0, total, abs, x)), SHAPE),
        "Devices can issue different collectives",
    ),
}


def recorded(*actions):
    with ledger.open_ledger() as checks:
        for action in actions:
            with contextlib.suppress(AssertionError):
                action()
    return [dataclasses.replace(check, test="test_it.py::test_it") for check in checks.drain()]


@pytest.mark.parametrize("name", CHECKS)
def test_a_pass_and_a_failure_reach_the_table_the_json_and_the_page(name, tmp_path):
    passing, failing, words = CHECKS[name]
    good, bad = recorded(passing, failing)
    assert good.name.startswith(name) and bad.name.startswith(name)
    assert (matrix.cell(good), matrix.cell(bad)) == ("pass", "FAIL")
    assert [line.split()[0] for line in terminal.summary_lines([good, bad])] == ["fail", "pass"]
    runs = [record.ProfileRun("a", "passed", checks=[good]), record.ProfileRun("b", "failed", checks=[bad])]
    (tmp_path / "record.json").write_text(record.to_json(runs))
    assert record.read(tmp_path / "record.json") == runs
    assert ">pass</td>" in page.render(runs) and words in page.render(runs)


def test_a_pass_without_a_tolerance_is_no_margin():
    checks = recorded(lambda: compile_once(1), lambda: parity.assert_close(1.0, 1.0))
    assert matrix.conclusion([record.ProfileRun("a", "passed", checks=checks[:1])]) == ["Passed: a."]
    assert "0.0% of the tolerance" in matrix.conclusion([record.ProfileRun("a", "passed", checks=checks)])[0]
    assert [line.split()[0] for line in terminal.summary_lines(checks)] == ["0.0%", "pass"]


def test_a_check_that_never_reached_its_verdict_is_not_recorded():
    def step(x):
        raise AssertionError("the user's own")

    def interrupted():
        with parity.max_compiles(5):
            raise parity.DispatchError("from another check")

    assert recorded(lambda: parity.assert_donates(step, jnp.ones(4)), interrupted) == []


def test_what_a_check_of_collectives_had_to_leave_out_is_named():
    largest = sharded(lambda x, w: lax.pmax(x, "d") * w)
    partly, forward, uncompiled = (
        recorded(lambda args=args, grad=grad: parity.assert_collectives_agree(*args, grad=grad))[0].weakened
        for args, grad in [
            ((largest, SHAPE, SHAPE), True),
            ((largest, SHAPE, SHAPE), False),
            (([largest, largest], SHAPE, SHAPE), False),
        ]
    )
    assert "no backward pass for args[0], so" in partly[0]
    assert forward == ()
    assert "only its jaxpr was compared" in uncompiled[0]


@pytest.mark.slow
def test_parity_check_passes_a_suite_that_compares_no_values(pytester):
    pytester.makepyprojecttoml("")
    pytester.makepyfile("""
        import jax
        from param_decomp import parity

        def test_step():
            parity.assert_donates(jax.jit(lambda x: 2 * x, donate_argnums=0), jax.numpy.ones(4))
    """)
    result = pytester.run(sys.executable, "-m", "param_decomp.parity", "check", "--json", "record.json")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["*pass  test_step  assert_donates"])
    (check,) = json.loads((pytester.path / "record.json").read_text())["profiles"][0]["checks"]
    assert (check["line"], check["has_tolerance"]) == (5, False)
