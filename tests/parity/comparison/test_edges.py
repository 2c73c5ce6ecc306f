"""Each rule of a comparison by fixed tolerances, at the edge where it starts to fail."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.comparison import where
from param_decomp.parity.comparison.close import shares_of
from param_decomp.parity.comparison.pairs import are_same
from param_decomp.parity.comparison.tolerances import Options, tolerance_for
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import has_finding

pytestmark = pytest.mark.filterwarnings("ignore:.*wholly under atol")

ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    "dtype, rtol, atol",
    [
        *((dtype, 1e-9, 1e-10) for dtype in (np.float64, np.complex128, np.longdouble)),
        *((dtype, 1e-4, 1e-5) for dtype in (np.float32, np.complex64)),
        (np.float16, 4e-3, 4e-4),
        (jnp.bfloat16, 3e-2, 3e-3),
        (jnp.float8_e4m3fn, 0, 0),
    ],
)
def test_the_default_tolerances_are_those_of_the_manual(dtype, rtol, atol):
    assert tolerance_for(np.dtype(dtype)) == (rtol, atol)


@pytest.mark.parametrize("size", [4, 3000, 70_000], ids=["small", "one block", "two blocks"])
@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.longdouble])
@pytest.mark.parametrize("value", [2, -2])
def test_one_element_may_reach_its_limit_and_no_further(size, dtype, value):
    expected = np.full(size, value, dtype)
    for share in (0.5, 1, 1 + 1e-9, 1 + 5e-6, 1.5):
        actual = expected.copy()
        actual[-1] += share * (1j if dtype is np.complex128 else 1)
        report = parity.compare(actual, expected, rtol=0.25, atol=0.5)
        assert report.ok is (share <= 1) and report.used == pytest.approx(share)


@pytest.mark.parametrize("size", [4, 3000])
@pytest.mark.parametrize(
    "actual, expected, rtol, atol",
    [
        (np.float64(1 + 1e-12), np.float64(1), 1e-13, 0),
        (np.float32(1e38), np.float32(0), 1e-20, 1e20),
        (np.float32(1e-45), np.float32(0), 1e-4, 1e-49),
        (np.float32(1e-45), np.float32(0), 1.5, 1.2e-45),
        (np.float32(1), np.float32(0), 1e39, 0),
        (np.float32(1), np.float32(0), 0, 0.5),
        (np.complex64(1 + 1j), np.complex64(1), 1e-4, 0),
        (np.longdouble(1) + np.finfo(np.longdouble).eps, np.longdouble(1), 1e-25, 0),
    ],
)
def test_no_error_is_lost_to_the_range_of_the_comparisons_own_arithmetic(size, actual, expected, rtol, atol):
    assert not parity.compare(np.full(size, actual), np.full(size, expected), rtol=rtol, atol=atol).ok


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_one_special_value_among_ordinary_ones_fails_under_any_limit(special):
    odd, plain = np.array([special, 1.0]), np.ones(2)
    for limit in (np.ones(2), np.full(2, np.inf)):
        assert shares_of(odd, plain, limit, True).tolist() == [np.inf, 0]
        assert shares_of(plain, odd, limit, True).tolist() == [np.inf, 0]
    assert not parity.compare(np.tile(odd, 2000), np.tile(plain, 2000), allow_nan=True).ok


@pytest.mark.parametrize("wrong", [0, 32, 69])
def test_a_small_leaf_fails_in_whichever_batch_it_lies(wrong):
    expected = [np.ones(2048, np.float32)] * 70
    report = parity.compare([x * (1 + (index == wrong)) for index, x in enumerate(expected)], expected)
    assert [leaf.path for leaf in report.bad_leaves] == [(wrong,)] and len(report.leaves) == 70


@pytest.mark.parametrize("size", [4, 3000])
def test_only_a_leaf_that_is_wholly_under_atol_and_not_zero_is_called_faint(size):
    def is_faint(last, rest=0.0):
        values = np.append(np.full(size, rest), last)
        return bool(parity.compare(values, values, atol=0.5).kinds & {Kind.UNDER_ATOL, Kind.EQUAL_UNDER_ATOL})

    assert is_faint(-0.5) and is_faint(0.25, rest=0.25)
    assert not is_faint(-0.6, rest=0.25) and not is_faint(0.0)


def test_only_a_leaf_of_nothing_but_nan_is_noted_as_unchecked():
    notes = [parity.compare(x, x, allow_nan=True).notes for x in np.array([[np.nan, np.nan], [np.nan, 1]])]
    assert [len(found) for found in notes] == [1, 0]


@pytest.mark.parametrize(
    "actual, expected",
    [
        (True, np.int32(1)),
        (True, np.float32(1)),
        (1, np.bool_(True)),
        (1.5, np.int32(1)),
        (1.0, np.complex64(1)),
        (np.array("text"), "text"),
        ("text", np.array("text")),
        (np.zeros(1, [("a", "f4")]), np.zeros(1, [("b", "f4")])),
        (np.array([ONES[:1], None], object), np.array([ONES[:1].reshape(1, 1), None], object)),
        ({"a": ONES, "b": None}, {"a": ONES}),
        ({"a": {"b": [], "c": ONES}}, {"a": {"c": ONES}}),
        ({"a": {"c": ONES}}, {"a": {"b": [], "c": ONES}}),
    ],
)
def test_what_is_equal_only_to_python_or_has_no_leaf_still_differs(actual, expected):
    assert parity.compare([actual, ONES], [expected, ONES]).verdict == "fail"


def test_byte_order_the_width_of_strings_and_an_integers_gradient_are_no_difference():
    nothing = np.zeros(2, jax.dtypes.float0)
    report = parity.compare(
        [ONES.astype(">f4"), np.array(["a"], "U9"), nothing], [ONES, np.array(["a"]), nothing]
    )
    assert (report.verdict, report.used) == ("pass", 0)


@dataclasses.dataclass(frozen=True)
class Settings:
    heads: object


class Static(eqx.Module):
    weight: object
    setting: object = eqx.field(static=True)


@jax.tree_util.register_pytree_node_class
class Auxiliary:
    __slots__ = ("setting", "weight")

    def __init__(self, weight, setting):
        self.weight, self.setting = weight, setting

    def tree_flatten(self):
        return [self.weight], self.setting

    @classmethod
    def tree_unflatten(cls, setting, children):
        return cls(*children, setting)


@pytest.mark.parametrize("kind", [Static, Auxiliary])
@pytest.mark.parametrize(
    "one, other",
    [
        (Settings(1), Settings(2)),
        (dataclasses.make_dataclass("Causal", [])(), dataclasses.make_dataclass("Full", [])()),
        (None, 1),
        (np.float32, np.float16),
        ((1, 2), (1, 2, 3)),
        ({"a": 1, "b": 2}, {"a": 1, "b": 3}),
        ({"a": 1}, {"a": 1, "b": 2}),
    ],
)
def test_every_plain_static_value_is_compared(kind, one, other):
    assert not parity.compare(kind(ONES, one), kind(ONES, other)).ok
    assert not parity.compare(kind(ONES, other), kind(ONES, one)).ok


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)
class Slotted:
    weight: object
    heads: int = dataclasses.field(metadata={"static": True})
    activation: object = dataclasses.field(metadata={"static": True}, default=abs)


def test_a_function_among_the_static_fields_does_not_hide_the_others():
    assert has_finding(
        parity.compare(Slotted(ONES, 1), Slotted(ONES, 2)), Kind.STATIC_FIELD, key="heads", found="1"
    )


def test_a_static_value_that_is_plain_on_one_side_only_is_named():
    sides = Static(ONES, 1), Static(ONES, slice(1))
    assert all(
        has_finding(parity.compare(*pair), Kind.IGNORED_ATTRIBUTES, names=[".setting"])
        for pair in (sides, sides[::-1])
    )


def test_objects_are_the_same_only_if_all_that_they_hold_is():
    class Touchy:
        def __eq__(self, other):
            raise RuntimeError

    holding = lambda value: functools.partial(max, default=value)
    assert not are_same(Touchy(), Touchy())
    assert not are_same(lambda x: x + x, lambda x: x * x)
    assert not are_same(holding(ONES[:1]), holding(np.ones(1, int)))
    assert are_same(holding(ONES), holding(ONES.copy()))


@pytest.mark.parametrize("name", ["rtol", "atol"])
def test_either_tolerance_alone_is_validated_and_replaces_the_measured_one(name):
    assert Options(**{name: 0}).is_fixed
    with pytest.raises(ValueError, match=name):
        Options(**{name: np.inf})


def test_a_plain_true_keeps_a_leaf_and_a_plain_false_cannot_hide_them_all():
    assert not parity.compare([2 * ONES, ONES], [ONES, ONES], where=[True, None]).ok
    assert Kind.EMPTY_MASK in parity.compare(ONES, ONES, where=False).kinds


@pytest.mark.parametrize(
    "tree, shape", [(ONES, (4, 1)), ([ONES, ONES[:3]], (4,)), ([ONES[0], ONES[0]], (4,))], ids=str
)
def test_a_mask_that_does_not_fit_is_refused(tree, shape):
    with pytest.raises(ValueError, match="does not fit"):
        parity.compare(tree, tree, where=np.ones(shape, bool))


def test_masks_are_the_same_only_in_every_place_and_element():
    masks = {("a",): ONES > 0, ("b",): ONES > 0}
    assert where.are_the_same(masks, dict(masks))
    assert not where.are_the_same(masks, masks | {("b",): ONES < 0})
    assert not where.are_the_same(masks, masks | {("c",): ONES < 0})
