"""Two trees that share no path are matched by value."""

import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.comparison.weight_hashes import Catalogue
from param_decomp.parity.files.diff import DiffOptions, diff_files
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, details_of, has_finding

RNG = np.random.default_rng(0)
SHAPES = {"q": (24, 24), "k": (24, 24), "v": (8, 24), "bias": (24,), "fused": (72,), "conv": (20, 18, 3, 3)}
W = {name: RNG.normal(size=shape).astype(jnp.bfloat16) for name, shape in SHAPES.items()}


@pytest.mark.parametrize(
    "array, names",
    [
        (W["q"].T, ["q"]),
        (W["q"].astype(np.float32), ["q"]),
        (np.stack([W["q"].T, W["k"].T]), ["k", "q"]),
        (np.concatenate([W["q"], W["k"], W["v"]]).T, ["k", "q", "v"]),
        (W["q"][8:16], ["q"]),
        (W["q"].T.reshape(24, 3, 8), ["q"]),
        (W["q"].reshape(3, 2, 4, 24).swapaxes(1, 2).reshape(24, 24), ["q"]),
        (np.pad(W["v"], ((0, 8), (0, 0))), ["v"]),
        (W["bias"].reshape(3, 8), ["bias"]),
        (W["fused"][24:48], ["fused"]),
        (W["conv"].transpose(2, 3, 1, 0), ["conv"]),
        (W["q"] * 2, []),
        (np.zeros((24, 24), np.float32), []),
    ],
)
def test_a_weight_is_found_in_any_layout(array, names):
    assert sorted(find.name for find in Catalogue.of(W).find(array)) == names


def test_the_axes_of_a_kernel_are_told_apart():
    (find,) = Catalogue.of(W).find(W["conv"].transpose(3, 2, 1, 0))
    assert find.axes == {0: 3, 1: 2, 2: 1, 3: 0}


PORT = {
    "stack": np.stack([W["q"].T, W["q"].T]),
    "again": W["q"].copy(),
    "value": W["v"].reshape(24, 8),
    "shift": W["bias"].reshape(3, 8),
    "new": RNG.normal(size=72).astype(jnp.bfloat16),
    "kernel": W["conv"].transpose(2, 3, 1, 0),
}


def test_assert_close_says_which_array_lies_where():
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_close(PORT, W)
    report = caught.value.report
    assert has_finding(report, Kind.NO_SHARED_PATH, matched=4, total=6)
    assert has_finding(
        report, Kind.ARRAY_MISPLACED, name="['q']", places=["['stack'], as a part, transposed", "['again']"]
    )
    assert has_finding(report, Kind.ARRAY_NOT_FOUND, name="['k']", signature="bfloat16[24, 24]")
    assert has_finding(
        report,
        Kind.ARRAY_MISPLACED,
        name="['v']",
        places=containing("['value'], with its rows and columns broken up"),
    )
    assert has_finding(report, Kind.ARRAY_UNEXPECTED, name="['new']", signature="bfloat16[72]")
    assert dict(details_of(report, Kind.MATCHES_BY_VALUE)["matches"])["['bias']"][0] == "['shift'], as [3, 8]"


def test_a_perfect_match_is_still_no_pass():
    assert parity.compare({name.upper(): x for name, x in W.items()}, W).verdict == "fail"


def test_trees_with_no_values_in_common_are_listed_leaf_by_leaf():
    assert Kind.MISSING in parity.compare({name.upper(): 2 * x for name, x in W.items()}, W).kinds


def test_two_files_are_matched_across_dtypes(tmp_path):
    exact = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}
    np.savez(tmp_path / "checkpoint.npz", **exact)
    np.savez(tmp_path / "port.npz", **{f"my_{name}": x.T.astype(np.float16) for name, x in exact.items()})
    text = str(diff_files(tmp_path / "port.npz", tmp_path / "checkpoint.npz", DiffOptions()))
    assert "6 of 6 expected arrays" in text and "q is in my_q, transposed" in text and "to float16" in text
