"""`where=` leaves padded positions out of every kind of check."""

import linecache

import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding, raises_finding

X = np.random.default_rng(0).normal(size=(3, 5, 8)).astype(np.float32)
REAL = np.arange(5) < np.array([[5], [2], [4]])
SPOILT = np.where(REAL[..., None], X, np.nan)


def test_values_are_compared_only_where_the_mask_is_true():
    assert parity.assert_close(SPOILT, X, where=REAL).ok
    assert parity.compare(SPOILT, X).verdict == "fail"
    assert has_finding(
        parity.compare(SPOILT, X, where=REAL | (np.arange(5) == 2)), Kind.WORST_ELEMENT, index=(1, 2, 0)
    )


def test_a_mask_broadcasts_from_the_leading_axes():
    square = X[0, :, :5]
    wrong_row, keep = square + (np.arange(5) == 4)[:, None], np.arange(5) < 4
    assert parity.compare(wrong_row.astype("f4"), square, where=keep[:, None]).ok
    assert parity.compare(wrong_row[:, :3].astype("f4"), square[:, :3], where=keep).ok
    assert not parity.compare(wrong_row.T.astype("f4"), square.T, where=keep[:, None]).ok
    assert parity.compare(wrong_row.T.astype("f4"), square.T, where=keep[None]).ok


def test_one_mask_serves_every_array_and_a_scalar_is_compared_whole():
    expected = {"logits": X, "ids": np.ones((3, 5), int), "loss": 1.0}
    actual = {"logits": SPOILT, "ids": REAL.astype(int), "loss": 1.0}
    assert parity.compare(actual, expected, where=jnp.asarray(REAL)).ok
    assert not parity.compare(actual | {"loss": 2.0}, expected, where=REAL).ok


def test_a_tree_gives_each_part_its_own_mask():
    expected, masks = {"a": [X, X], "b": X[:, 0], "c": X}, {"a": REAL, "b": None, "c": False}
    assert parity.compare({"a": [SPOILT, SPOILT], "b": X[:, 0], "c": -X}, expected, where=masks).ok
    assert not parity.compare({"a": [X, X], "b": -X[:, 0], "c": X}, expected, where=masks).ok


@pytest.mark.parametrize("nothing", [REAL & False, False, {"a": REAL & False}, {"a": False, "b": False}])
def test_a_mask_that_leaves_nothing_fails(nothing):
    assert parity.compare({"a": X, "b": 1.0}, {"a": X, "b": 1.0}, where=nothing).verdict == "fail"
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(*[lambda x: {"a": jnp.sin(x), "b": x.sum()}] * 2, X, where=nothing)
    report = caught.value.report
    assert Kind.EMPTY_MASK in report.kinds or not any(leaf.size or leaf.findings for leaf in report.leaves)


@pytest.mark.parametrize(
    ("mask", "error", "words"),
    [
        (REAL.astype(int), TypeError, "must be boolean, not int64. For ones and zeros"),
        (REAL.T, ValueError, r"shape \(5, 3\) does not fit the leading axes of .*\(3, 5, 8\)"),
        ({"logits": REAL}, ValueError, "there is no such output"),
        ([True, False, True], ValueError, "give one mask as an array"),
    ],
)
def test_a_mask_that_cannot_be_meant_is_an_error(mask, error, words):
    with pytest.raises(error, match=words):
        parity.compare(X, X, where=mask)
    with pytest.raises(error, match=words):
        parity.assert_parity(jnp.sin, jnp.sin, X, where=mask)


def test_a_candidate_of_the_wrong_shape_is_a_mismatch():
    with raises_finding(Kind.SHAPE):
        parity.assert_parity(lambda x: jnp.sin(x)[:2], jnp.sin, X, where=REAL)


def model(x, padding=0.0, factor=1.0):
    filled = jnp.where(REAL[..., None], x, x * padding)
    hidden = jnp.tanh(filled) * 1.5
    scaled = hidden * factor
    return jnp.exp(scaled)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_masked_outputs_get_no_cotangent(dtype, without_diagnosis):
    x, garbage = jnp.asarray(X, dtype), lambda x: model(x, padding=3.0)
    assert parity.assert_parity(garbage, model, x, grad=True, where=REAL).ok
    with fails_at("gradient of"):
        parity.assert_parity(garbage, model, x, grad=True)


def test_a_reference_in_numpy_is_masked_too():
    assert parity.assert_parity(jnp.sin, lambda x: np.sin(np.asarray(x) + SPOILT * 0), X, where=REAL).ok


def test_garbage_under_the_mask_is_not_taken_for_the_fault():
    assert parity.locate(lambda x: model(x, 3.0), model, X, where=REAL) is None
    divergence = parity.locate(lambda x: model(x, 3.0, 1.001), model, X, where=REAL)
    assert "scaled =" in linecache.getline(divergence.file, divergence.line)


CHECKS = {
    "values": lambda x, where: parity.assert_close({"y": x}, {"y": x}, where=where),
    "functions": lambda x, where: parity.assert_parity(jnp.sin, jnp.sin, x, where=where),
    "fixed": lambda x, where: parity.assert_parity(jnp.sin, jnp.sin, x, where=where, rtol=1e-3),
    "locate": lambda x, where: parity.locate(jnp.sin, jnp.sin, x, where=where),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize(
    "shape, mask, remedies",
    [
        ((4, 4, 8), (4,), [[4, 1], [1, 4]]),
        ((4, 3, 4), (4,), [[4, 1], [1, 1, 4]]),
        ((4, 4, 4), (4, 4), [[4, 4, 1], [1, 4, 4]]),
    ],
)
def test_a_mask_that_fits_later_axes_too_is_refused_with_shapes_that_pass(check, shape, mask, remedies):
    x, mask = np.ones(shape, "float32"), np.ones(mask, bool)
    with pytest.raises(ValueError) as caught:
        CHECKS[check](x, mask)
    for remedy in remedies:
        assert str(remedy) in str(caught.value)
        CHECKS[check](x, mask.reshape(remedy))
    CHECKS[check](x, np.ones(shape, bool))
