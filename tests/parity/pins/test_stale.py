"""A pin checks what its generator says, and `parity regen` leads out of each stale one."""

import importlib
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files.pin_format import read_pin
from param_decomp.parity.processes.machine import describe
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, has_finding, raises_finding
from tests.parity.profiles.setup.packages import install

X = np.linspace(0.5, 2, 6, dtype="float32")
double = lambda x: x * 2
scaled = lambda x, factor=2.0, *_: x * factor


def assert_stale_until_accepted(bench, generator, candidate, change):
    pin = bench.define(generator)
    for _ in range(2):
        with pytest.raises(parity.PinError, match=f"(?s)is stale.*{change}"):
            pin.check(candidate)
    assert bench.regen().status == "moved"
    assert bench.regen(accept=True).status == "replaced"
    assert pin.check(candidate).ok


@pytest.mark.parametrize("machine", [{}, {"cpu": "another", "XLA_FLAGS": "--a_flag", "python": "3.0"}])
def test_edited_inputs_are_stale_on_any_cpu(bench, machine):
    bench.write(lambda: parity.Case(double, X))
    bench.edit_record(machine=machine)
    assert_stale_until_accepted(bench, lambda: parity.Case(double, X * 100), double, r"args\[0\]")


def test_inputs_that_differ_by_rounding_are_checked_as_stored(bench):
    bench.write(lambda: parity.Case(double, X, rtol=0, atol=0))
    pin = bench.define(lambda: parity.Case(double, np.nextafter(X, np.float32(9)), rtol=0, atol=0))
    assert not pin.check(double).caveats


@pytest.mark.parametrize(
    "field, name",
    [("machine", x) for x in ("jax", "jaxlib", "numpy", "jax_default_prng_impl")] + [("libraries", "scipy")],
)
def test_inputs_that_changed_with_a_library_are_checked_as_stored_with_a_note(bench, field, name):
    bench.write(lambda: parity.Case(double, X, expected=X * 2, rtol=0, atol=0))
    bench.edit_record(**{field: {name: "old"}})
    report = bench.define(lambda: parity.Case(double, X + 1, expected=X * 2 + 2, rtol=0, atol=0)).check(
        double
    )
    assert has_finding(report, Kind.INPUTS_CHANGED_WITH_LIBRARIES, changes=containing(f"{name}: old -> "))
    assert bench.regen(accept=True).status == "replaced"


def test_another_library_excuses_no_python_value(bench):
    bench.write(lambda: parity.Case(scaled, X, 2.0))
    bench.edit_record(machine={"jax": "old"})
    assert_stale_until_accepted(bench, lambda: parity.Case(scaled, X + 1, 3.0), scaled, "2.0 -> 3.0")


def test_a_library_that_is_not_here_excuses_nothing(bench):
    bench.write(lambda: parity.Case(double, X))
    bench.edit_record(libraries={"absent": "1.0"})
    assert_stale_until_accepted(bench, lambda: parity.Case(double, X + 1), double, r"args\[0\]")


def test_a_failure_names_each_library_of_the_trace_that_has_changed(bench, tmp_path, monkeypatch):
    site = tmp_path / "site"
    install(site, "squash", "1.0", files={"squash.py": "import jax\nsquash = jax.jit(lambda x: x / (1 + x))"})
    install(site, "bystander", "1.0")
    monkeypatch.syspath_prepend(site)
    squash, _ = (runpy.run_path(str(site / f"{name}.py")).get(name) for name in ("squash", "bystander"))
    squash(X)  # Its trace is cached by the time of the pin.
    optax = importlib.import_module("optax")
    pin = bench.write(lambda: parity.Case(lambda x: optax.l2_loss(squash(x)), X, rtol=0, atol=0))
    assert read_pin(bench.file).traced_libraries == {"squash": "1.0", "optax": optax.__version__}

    (site / "squash-1.0.dist-info/METADATA").write_text("Name: squash\nVersion: 2.0\n")
    with raises_finding(Kind.MACHINE, changes=["squash: 1.0 -> 2.0"]):
        pin.check(double)
    bench.edit_record(traced_libraries=types.MappingProxyType({"gone": "3"}), libraries={"optax": "0.2.5"})
    with raises_finding(
        Kind.MACHINE, changes=["gone: 3 -> not installed", f"optax: 0.2.5 -> {optax.__version__}"]
    ):
        pin.check(double)


def test_the_libraries_in_use_are_recorded_apart_from_what_keys_the_cache(bench):
    optax = importlib.import_module("optax")
    bench.write(lambda: parity.Case(double, X))
    assert read_pin(bench.file).libraries["optax"] == optax.__version__
    assert "optax" not in describe()


@pytest.mark.parametrize(
    "reference, old, new",
    [
        (scaled, (2.0,), (3.0,)),
        (scaled, (), (3.0,)),
        (scaled, (3.0,), ()),
        (lambda x, dtype: jnp.asarray(x, dtype), (jnp.float32,), (jnp.float16,)),
        (lambda x, activation: activation(x), (jnp.tanh,), (jax.nn.gelu,)),
    ],
)
def test_a_changed_value_is_stale_even_for_a_candidate_that_ignores_it(bench, reference, old, new):
    bench.write(lambda: parity.Case(reference, X, *old))
    generator = lambda: parity.Case(reference, X, *new)
    with pytest.raises(parity.PinError, match="is stale"):
        bench.define(generator).check(lambda x, *_: reference(x, *old))
    assert_stale_until_accepted(bench, generator, reference, r"args\[1\]")


def test_a_value_that_the_reference_refuses_is_stale(bench):
    bench.write(lambda: parity.Case(scaled, X, 2.0))
    with pytest.raises(parity.PinError, match="TypeError"):
        bench.define(lambda: parity.Case(scaled, X, None)).check(lambda x, _: x * 2)
    assert bench.regen().status == "moved"


def test_a_harmless_flag_costs_one_call_of_the_reference_and_nan_is_no_change(bench):
    calls = []
    counted = lambda x, *_: calls.append(1) or x * 2
    bench.write(lambda: parity.Case(counted, X, float("nan"), rtol=0, atol=0))
    for values, count in ((), 0), ((True,), 1):
        calls.clear()
        pin = bench.define(lambda: parity.Case(counted, X, float("nan"), *values, rtol=0, atol=0))  # noqa: B023
        assert all(pin.check(lambda x, *_: x * 2).ok for _ in range(3))
        assert len(calls) == count
        assert bench.regen().status == "current"


def test_trying_a_new_flag_leaves_the_candidate_an_untouched_object(bench):
    class Counter:
        count = 0

    def counting(x, counter, flag):
        counter.count += 1
        return x * counter.count

    bench.write(lambda: parity.Case(lambda x, *_: x, X, Counter(), False, rtol=0, atol=0))
    assert bench.define(lambda: parity.Case(counting, X, Counter(), True, rtol=0, atol=0)).check(counting).ok


def test_any_changed_value_is_stale_beside_outputs_made_elsewhere(bench):
    bench.write(lambda: parity.Case(scaled, X, 2.0, False, expected=lambda: X * 2))
    edited = lambda: parity.Case(scaled, X, 2.0, True, expected=lambda: X * 2)
    assert_stale_until_accepted(bench, edited, scaled, "False -> True")


@pytest.mark.parametrize(
    "option",
    [
        {"grad": True},
        {"rtol": 0.5},
        {"atol": 0.5},
        {"allow_nan": True},
        {"where": X > 1},
        {"allow_less_precise": True},
        {"store_inputs": False},
        {"expected": X * 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_adding_or_dropping_an_option_is_stale(bench, option):
    plain, edited = lambda: parity.Case(double, X), lambda: parity.Case(double, X, **option)
    bench.write(plain)
    for generator in edited, plain:
        assert_stale_until_accepted(bench, generator, double, next(iter(option)))


def test_expected_values_may_move_by_rounding_and_no_more(bench):
    bench.write(lambda: parity.Case(double, X, expected=X * 2))
    rounded = np.nextafter(X * 2, np.float32(9))
    assert bench.define(lambda: parity.Case(double, X, expected=rounded)).check(double).ok
    triple = lambda x: x * 3
    assert_stale_until_accepted(bench, lambda: parity.Case(triple, X, expected=X * 3), triple, "expected=")


class TestStandalone:
    @pytest.fixture(autouse=True)
    def written(self, bench):
        bench.write(lambda: parity.Case(scaled, X, 2.0, False))
        bench.edit_record(pytorch=True, standalone=True)

    def test_its_generator_runs_and_its_reference_does_not(self, bench):
        report = bench.define(lambda: parity.Case(lambda *_: 1 / 0, X, 2.0, False)).check(scaled)
        assert Kind.GENERATOR_NOT_RUN not in report.kinds

    def test_an_added_option_is_stale(self, bench):
        assert_stale_until_accepted(
            bench, lambda: parity.Case(scaled, X, 2.0, False, grad=True), scaled, "grad"
        )

    def test_any_changed_value_is_stale(self, bench):
        assert_stale_until_accepted(bench, lambda: parity.Case(scaled, X, 2.0, True), scaled, "False -> True")

    @pytest.mark.parametrize("load", [importlib.import_module, pytest.importorskip])
    def test_it_is_checked_as_stored_where_its_generator_cannot_run(self, bench, load):
        calls = []
        pin = bench.define(lambda: calls.append(1) or load("an_absent_module"))
        assert has_finding(pin.check(scaled), Kind.GENERATOR_NOT_RUN, reason=containing("an_absent_module"))
        with pytest.raises(parity.Mismatch):
            pin.check(lambda x, *_: x * 3)
        assert calls == [1]

    def test_a_broken_generator_is_not_passed_over(self, bench):
        with pytest.raises(ZeroDivisionError):
            bench.define(lambda: 1 / 0).check(scaled)
