"""`@pin`, `Case` and `.check`."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files.pin_format import decode, encode
from param_decomp.parity.pins.generator import file_stem
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, fails_at, raises_finding

X = np.linspace(0.5, 2, 200, dtype="float32")
double = lambda x: x * 2


def test_an_equal_candidate_passes_and_a_wrong_one_fails_under_the_pins_name(bench):
    pin = bench.write(lambda: parity.Case(double, X))
    assert pin.check(lambda x: x + x).name == "module/case"
    with pytest.raises(parity.Mismatch) as caught:
        pin.check(lambda x: x * 2.01)
    assert caught.value.report.name.endswith("module/case") and caught.value.report.verdict == "fail"


def test_a_missing_pin_is_an_error_with_the_command_and_is_not_written(bench):
    with pytest.raises(parity.PinError, match="missing.*`parity regen module/case`"):
        bench.define(lambda: parity.Case(double, X)).check(double)
    assert not bench.file.parent.exists()


def test_a_passing_check_never_calls_the_reference(bench):
    bench.write(lambda: parity.Case(double, X))
    assert bench.define(lambda: parity.Case(lambda x: 1 / 0, X)).check(double).ok


def test_a_pin_outlives_a_change_of_the_threefry_flag_and_regen_says_that_inputs_changed(bench):
    make = lambda: parity.Case(double, jax.random.uniform(jax.random.key(0), (6,)))
    with jax.threefry_partitionable(False):
        pin = bench.write(make)
    with jax.threefry_partitionable(True):
        assert pin.check(double).ok
        outcome = bench.regen(check=True)
    assert (outcome.status, outcome.headline) == ("moved", "inputs changed")
    assert "jax_threefry_partitionable: False -> True" in outcome.details[-1]


@pytest.mark.parametrize(
    "params, message",
    [
        ({"w": X[:3], "b": X}, r"args\[0\]\['w'\]: now float32\[3\]; the pin has float32\[200\]"),
        ({"w": X.astype("float16"), "b": X}, r"args\[0\]\['w'\]: now float16"),
        ({"w": X}, r"args\[0\]\['b'\]: gone"),
        ({"w": X, "b": 1.0}, r"args\[0\]\['b'\]: gone"),
        ({"w": X, "b": X, "c": X}, r"args\[0\]\['c'\]: new"),
    ],
)
def test_a_change_of_path_shape_or_dtype_is_an_error_that_names_the_leaf(bench, params, message):
    first = lambda p: p["w"]
    bench.write(lambda: parity.Case(first, {"w": X, "b": X}))
    with pytest.raises(parity.PinError, match=message):
        bench.define(lambda: parity.Case(first, params)).check(first)


def test_arguments_that_are_not_arrays_come_from_the_generator_and_are_judged_by_their_effect(bench):
    @dataclasses.dataclass(frozen=True)
    class Config:
        scale: float
        label: str

    scaled = lambda x, config: x * config.scale
    bench.write(lambda: parity.Case(scaled, X, Config(2.0, "old")))
    assert bench.define(lambda: parity.Case(scaled, X, Config(2.0, "new"))).check(scaled).ok
    assert bench.regen().status == "current"
    with pytest.raises(parity.PinError, match=r"args\[1\].scale: 2.0 -> 3.0"):
        bench.define(lambda: parity.Case(scaled, X, Config(3.0, "old"))).check(scaled)
    assert bench.regen().headline == "inputs and outputs changed"


def test_x64_left_on_by_another_test_is_an_error_that_names_the_setting(bench):
    pin = bench.write(lambda: parity.Case(double, jnp.ones(3)))
    assert pin.check(double).ok
    with jax.enable_x64(True), pytest.raises(parity.PinError, match="jax_enable_x64 off, and it is on"):
        pin.check(double)


def test_a_pin_recorded_under_x64_says_so_when_it_is_off(bench):
    with jax.enable_x64(True):
        pin = bench.write(lambda: parity.Case(double, X))
    with pytest.raises(parity.PinError, match="jax_enable_x64 on, and it is off"):
        pin.check(double)
    assert "jax_enable_x64: True -> False" in bench.regen().details


def test_float64_jax_inputs_turn_x64_on_for_the_call_alone(bench):
    def wide():
        with jax.enable_x64(True):
            return parity.Case(double, jnp.asarray([1 + 1e-12, 2.5]))

    assert bench.write(wide).check(double).ok
    assert parity.frozen(bench.file).check(double).ok
    assert parity.load(bench.file)["output"][0] == 2 + 2e-12
    assert not jax.config.jax_enable_x64


def test_a_failure_shows_the_version_change_and_is_not_excused_by_it(bench):
    pin = bench.write(lambda: parity.Case(double, X))
    record = decode(bench.file.read_bytes())
    far_off = record.outputs[0].value.copy()
    far_off[:2] += 1
    outputs = (dataclasses.replace(record.outputs[0], value=far_off),)
    older = dataclasses.replace(record, outputs=outputs, machine={**record.machine, "jax": "0.4.30"})
    bench.file.write_bytes(encode(older))
    with raises_finding(Kind.MACHINE, changes=containing(f"jax: 0.4.30 -> {jax.__version__}")) as caught:
        pin.check(double)
    assert caught.value.report.bad_leaves[0].findings[0].details.items() >= {"count": 2, "size": 200}.items()


def test_a_check_is_judged_by_the_measured_noise_unless_a_tolerance_is_given(bench):
    nearly = lambda x: x * 2.00004  # Inside the fixed float32 tolerance.
    pin = bench.write(lambda: parity.Case(double, jnp.asarray(X)))
    with pytest.raises(parity.Mismatch):
        pin.check(nearly)
    assert pin.check(nearly, rtol=1e-4, atol=0).ok
    loose = bench.define(lambda: parity.Case(double, jnp.asarray(X), rtol=1e-4, atol=0))
    assert bench.regen(accept=True).status == "replaced"
    assert loose.check(nearly).ok
    with pytest.raises(parity.Mismatch):
        loose.check(nearly, rtol=1e-6)
    with pytest.raises(ValueError, match="rtol must be a finite number"):
        loose.check(nearly, rtol=float("inf"))


def test_a_gradient_pin_catches_a_candidate_whose_outputs_are_right(bench):
    square = lambda x: x * x
    pin = bench.write(lambda: parity.Case(square, jnp.asarray(X[:4]), grad=True))
    assert pin.check(square).ok
    with fails_at("gradient of args"):
        pin.check(lambda x: x * jax.lax.stop_gradient(x))
    with pytest.raises(parity.PinError, match="grad: True -> False"):
        bench.define(lambda: parity.Case(square, jnp.asarray(X[:4]))).check(square)


def test_a_rollout_is_pinned_with_its_first_state_among_the_inputs(bench):
    def trajectory(rate):
        step = jax.jit(lambda w, batch: (w - rate * (w - batch), (w * batch).sum()), donate_argnums=0)
        return lambda state, batches: parity.rollout(step, state, batches)

    state = jnp.asarray(X[:4])
    pin = bench.write(lambda: parity.Case(trajectory(0.1), state, [X[4:8], X[8:12], X[12:16]]))
    for _ in range(2):
        assert pin.check(trajectory(0.1)).ok
    with pytest.raises(parity.Mismatch):
        pin.check(trajectory(0.101))
    np.testing.assert_array_equal(parity.load(bench.file)["args[0]"], state)


def test_expected_values_are_pinned_in_place_of_the_references_own(bench):
    pin = bench.define(lambda: parity.Case(double, X, expected=X * 3))
    bench.regen()
    assert pin.check(lambda x: x * 3).ok
    with pytest.raises(parity.Mismatch):
        pin.check(double)


def test_an_expected_function_is_called_by_regen_and_never_by_a_check(bench):
    calls = []
    pin = bench.write(lambda: parity.Case(double, X, expected=lambda: calls.append(1) or X + X))
    assert pin.check(double).ok
    assert calls == [1]


def test_without_stored_inputs_a_check_runs_on_the_generators_and_refuses_others(bench):
    big = np.random.default_rng(0).normal(size=50_000).astype("float32")
    head = lambda x: x[:4] * 2
    assert bench.write(lambda: parity.Case(head, big, store_inputs=False)).check(head).ok
    assert bench.file.stat().st_size < big.nbytes / 20
    changed = big.copy()
    changed[-1] += 0.1
    with pytest.raises(parity.PinError, match=r"(?s)stores no inputs.*args\[0\]: moved by"):
        bench.define(lambda: parity.Case(head, changed, store_inputs=False)).check(head)
    rounded = np.nextafter(big, np.float32(9))
    drifted = bench.define(lambda: parity.Case(head, rounded, store_inputs=False))
    assert drifted.check(head).ok
    with raises_finding(Kind.INPUTS_MOVED_BY_ROUNDING):
        drifted.check(lambda x: x[:4])


def test_drift_in_inputs_that_are_not_stored_hides_no_faint_bug(bench):
    old, drift = np.random.default_rng(0).normal(size=(2, 4000)).astype("float32")
    new = old * (1 + drift * 5e-7)
    bench.write(lambda: parity.Case(double, old, store_inputs=False))
    with pytest.raises(parity.Mismatch):
        bench.define(lambda: parity.Case(double, old, store_inputs=False)).check(lambda x: new * 2)
    drifted = bench.define(lambda: parity.Case(double, new, store_inputs=False))
    assert drifted.check(double).ok and bench.regen().status == "current"
    with pytest.raises(parity.Mismatch):
        drifted.check(lambda x: x * 2.00002)


class TestParameters:
    @pytest.fixture
    def pin(self, bench):
        return bench.write(
            lambda dtype, n: parity.Case(double, X[:n].astype(dtype), rtol=0, atol=0),
            dtype=["float32", jnp.bfloat16],
            n=[2, 3],
        )

    def test_each_combination_has_a_file(self, bench, pin):
        assert sorted(file.name for file in bench.file.parent.iterdir()) == [
            f"case-{dtype}-{n}.npz" for dtype in ("bfloat16", "float32") for n in (2, 3)
        ]

    def test_keywords_choose_the_pin_and_a_dtype_is_its_name(self, pin):
        assert pin.check(double, n=3, dtype="bfloat16").name == "module/case-bfloat16-3"
        assert pin.check(double, dtype=jnp.float32, n=2).name == "module/case-float32-2"

    @pytest.mark.parametrize(
        "given, message",
        [
            ({"n": 2}, r"a pin for each dtype.*Choose from: float32, bfloat16"),
            ({"n": 2, "dtype": "float16"}, r"no pin for dtype='float16'. Choose from: float32, bfloat16"),
            ({"n": 2, "dtpye": "float32"}, r"no parameter 'dtpye'. Did you mean 'dtype'"),
            ({"grad": True}, "give it to Case"),
        ],
    )
    def test_a_missing_or_unknown_one_is_a_clear_error(self, pin, given, message):
        with pytest.raises(parity.PinError, match=message):
            pin.check(double, **given)

    @pytest.mark.parametrize(
        "parameters, message",
        [
            ({"n": "float32"}, "takes a list of values"),
            ({"n": []}, "takes a list of values"),
            ({"n": [1, "1"]}, "have one name"),
            ({"n": ["q", "Q"]}, "would share one file"),
            ({"n": [object()]}, "no stable name"),
            ({"n": ["x" * 300]}, "too long a name"),
            ({"rtol": [0.1]}, "give it to Case"),
            ({"m": [1]}, "must take exactly the parameters"),
            ({}, "cannot take pytest fixtures"),
        ],
    )
    def test_unusable_ones_are_refused_at_the_definition(self, bench, parameters, message):
        with pytest.raises(parity.PinError, match=message):
            bench.define(lambda n: None, **parameters)

    def test_no_value_leads_out_of_the_folder(self, bench):
        kinds = enum.Enum("EntryKind", ["MLP"])
        values = ["../../up", "/etc/x", "a\\b", "C:", "é\0", (2, 3), kinds.MLP, None, 1e-5]
        bench.write(lambda value: parity.Case(double, X, rtol=0, atol=0), value=values)
        assert {file.parent for file in bench.root.rglob("*.npz")} == {bench.file.parent}
        assert len(list(bench.file.parent.iterdir())) == len(values)
        with pytest.raises(parity.PinError, match="cannot name a pin"):
            file_stem("../up", [])


def test_common_slips_are_named(bench):
    with pytest.raises(TypeError, match="reference function first"):
        parity.Case(double(X), X)
    with pytest.raises(TypeError, match="check takes a function"):
        bench.write(lambda: parity.Case(double, X, rtol=0, atol=0)).check(double(X))
    with pytest.raises(parity.PinError, match="returned a tuple. Return parity.Case"):
        bench.define(lambda: (double, X)).check(double)
    with pytest.raises(parity.PinError, match="goes on a function"):
        parity.pin("logits")
    with pytest.raises(parity.PinError, match="in a file"):
        exec("@pin\ndef typed_at_a_prompt(): ...", {"pin": parity.pin})


def test_a_generator_cannot_pass_for_a_test():
    with pytest.raises(parity.PinError, match="pytest would never run"):

        @parity.pin
        def test_forward(): ...


def test_a_generator_inside_a_test_is_told_that_regen_cannot_find_it():
    @parity.pin
    def nested():
        return parity.Case(double, X)

    with pytest.raises(parity.PinError, match="move a generator out of any test"):
        nested.check(double)


def test_a_hand_written_golden_is_sent_to_load_and_not_to_version_control(tmp_path):
    np.savez(tmp_path / "golden.npz", y=X)
    with pytest.raises(parity.PinError, match=r"not a pin\. .*parity\.load"):
        parity.frozen(tmp_path / "golden.npz").check(double)
