"""`parity diff`."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from param_decomp import parity
from param_decomp.parity.cli.main import main
from tests.parity.pins.project import Bench

X = np.linspace(0.5, 2, 6, dtype="float32").reshape(2, 3)


def run(*args):
    result = CliRunner().invoke(main, ["diff", *map(str, args)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def diff(tmp_path):
    def diff(actual, expected, *options):
        np.savez(tmp_path / "a é.npz", **actual)
        np.savez_compressed(tmp_path / "b.npz", **expected)
        return run(tmp_path / "a é.npz", tmp_path / "b.npz", *options)

    return diff


def test_layout_byte_order_and_file_type_do_not_matter(diff, tmp_path):
    others = {"s": ["é"], "r": np.array([(1, 2.0)], "i2,f4"), "g": X.astype(np.longdouble)}
    assert diff({"x": np.asfortranarray(X).astype(">f4"), **others}, {"x": X, **others})[0] == 0
    np.save(tmp_path / "one.npy", X)
    safetensors.numpy.save_file({"arr_0": X}, tmp_path / "two.npy")
    assert run(tmp_path / "one.npy", tmp_path / "two.npy")[0] == 0


def test_missing_extra_and_differing_keys_are_all_listed(diff):
    status, text = diff({"x": X + 1, "new\x1b": X, "s": ["a"]}, {"x": X, "old": X, "s": ["b"]})
    assert status == 1
    for line in (
        "x: 6 of 6 elements differ",
        "old: structure: missing",
        r"new\x1b: structure: extra",
        "s: 1 of 1",
    ):
        assert line in text


def test_keys_can_be_selected_and_a_pattern_must_match(diff):
    sides = {"w[0]": X, "w[1]": X, "b": X + 1}, {"w[0]": X, "w[1]": X, "b": X}
    assert diff(*sides, "--key", "w*")[0] == diff(*sides, "--key", "w[0]")[0] == 0
    assert diff(*sides, "--key", "w*", "--key", "b")[0] == 1
    status, text = diff(*sides, "--key", "bb")
    assert status == 2 and "Did you mean 'b'" in text


def test_tolerances_and_nan_are_options(diff):
    assert diff({"x": X * 1.00001}, {"x": X})[0] == 0
    assert diff({"x": X * 1.00001}, {"x": X}, "--rtol", 0, "--atol", 0)[0] == 1
    assert diff({"x": X}, {"x": X}, "--rtol", "nan")[0] == 2
    holed = {"x": [1, np.nan]}
    assert (diff(holed, holed)[0], diff(holed, holed, "--allow-nan")[0]) == (1, 0)
    assert diff({}, {})[0] == 1


@pytest.mark.parametrize(
    "actual, expected, status",
    [
        (X.astype("float64") + 1e-6, X, 0),
        (X.astype("float64") + 1e-3, X, 1),
        (X.astype("float16"), X, 0),
        (X + 1j, X, 1),
        (np.int32([1, 2]), np.uint64([1, 2]), 0),
        (np.int64([2**62]), np.uint64([2**62 + 1]), 1),
        (np.int64([-1]), np.uint64([2**64 - 1]), 1),
        (np.array(["1"]), np.array([1]), 1),
    ],
)
def test_different_dtypes_fail_unless_allowed_and_then_get_the_coarser_tolerance(
    diff, actual, expected, status
):
    refused = diff({"x": actual}, {"x": expected})
    assert refused[0] == 1 and "dtype" in refused[1]
    assert diff({"x": actual}, {"x": expected}, "--any-dtype")[0] == status


def test_a_dtype_that_differs_names_the_option(diff):
    assert "--any-dtype" in diff({"x": X.astype("float64")}, {"x": X})[1]
    assert "--any-dtype" not in diff({"x": X + 1}, {"x": X})[1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_default_atol_follows_each_array(diff, dtype):
    small = (X * 1e-7).astype("float32")
    assert diff({"x": small.astype(dtype)}, {"x": small}, "--any-dtype")[0] == 0
    assert diff({"x": small.astype(dtype) * 1.1}, {"x": small}, "--any-dtype")[0] == 1


def test_void_bfloat16_names_the_cause_and_the_option(diff):
    sides = {"x": X.astype(ml_dtypes.bfloat16), "y": X}, {"x": X, "y": X}
    status, text = diff(*sides)
    assert status == 2 and "raw bytes" in text and "--void-dtype bfloat16" in text
    assert diff(*sides, "--void-dtype", "bfloat16", "--any-dtype")[0] == 0
    assert diff(*sides, "--key", "y")[0] == 0


def test_an_unreadable_file_exits_with_2(tmp_path):
    status, text = run(tmp_path / "a", tmp_path / "b")
    assert status == 2 and "no such file" in text


class TestPins:
    @pytest.fixture
    def pinned(self, tmp_path_factory):
        def pinned(factor, x=X, **options):
            bench = Bench(tmp_path_factory.mktemp("pin"))
            bench.write(lambda: parity.Case(lambda x: {"y": x[0] * factor}, jnp.asarray(x), **options))
            return bench.file

        return pinned

    def test_outputs_are_judged_by_the_measured_tolerance(self, pinned):
        old, new = pinned(1.1), pinned(1.10003)
        assert run(old, old)[0] == 0
        status, text = run(new, old)
        assert status == 1 and "output['y']" in text
        assert run(new, old, "--rtol", 1e-4)[0] == 0

    def test_or_by_the_fixed_tolerance_that_the_pin_records(self, pinned):
        assert run(pinned(1.10003, rtol=0), pinned(1.1, rtol=0, atol=0))[0] == 1
        assert run(pinned(1.101, rtol=0), pinned(1.1, rtol=0.01))[0] == 0

    def test_summarised_inputs_are_compared_too(self, pinned):
        summarised, other = pinned(2, store_inputs=False), pinned(2, X * [[1], [3]], store_inputs=False)
        assert run(summarised, pinned(2))[0] == run(pinned(2), summarised)[0] == 0
        status, text = run(other, summarised)
        assert status == 1 and "args[0]: moved by" in text

    def test_a_golden_file_is_compared_with_a_pins_outputs(self, pinned, tmp_path):
        pin = pinned(2)
        for factor, status in ((2, 0), (3, 1)):
            np.savez(tmp_path / "golden.npz", y=X[0] * factor)
            assert run(tmp_path / "golden.npz", pin)[0] == run(pin, tmp_path / "golden.npz")[0] == status
