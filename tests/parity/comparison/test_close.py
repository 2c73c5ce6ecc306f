import collections
import dataclasses
import enum
import functools
import gc
import math
import pickle
import re
import tracemalloc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import assert_warns, has_finding, raises_finding

ONES = np.ones(4, np.float32)


def failure(actual, expected, **options):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_close(actual, expected, **options)
    assert caught.value.report.verdict == "fail"
    return str(caught.value)


@dataclasses.dataclass
class Plain:
    weight: object
    name: str = "layer"


@pytest.mark.parametrize(
    "build",
    [
        lambda s: {"a": (ONES * s, [1, True, "text", None])},
        lambda s: Plain(ONES * s),
        lambda s: collections.defaultdict(list, {0: ONES * s, "a": ONES}),
        lambda s: eqx.nn.MLP(2, 2, 3, 1, activation=lambda x: x, key=jax.random.key(s)),
        lambda s: nnx.Linear(2, 2, kernel_init=nnx.initializers.normal(0.5), rngs=nnx.Rngs(s)),
        lambda s: optax.adam(0.1).update(ONES * s, optax.adam(0.1).init(ONES))[1],
        lambda s: jax.random.key(s),
        lambda s: 0.5 * s,
        lambda s: np.array(["a" * s]),
    ],
)
def test_any_tree_agrees_with_its_twin_and_with_no_other(build):
    assert parity.assert_close(build(1), build(1)).used == 0
    failure(build(2), build(1))


@pytest.mark.parametrize(
    ("actual", "expected", "kind", "details"),
    [
        (np.float32(1), np.zeros(0, np.float32), Kind.SHAPE, {"found": (), "expected": (0,)}),
        (np.ones((3, 1)), np.ones((1, 3)), Kind.SHAPE, {"found": (3, 1), "expected": (1, 3)}),
        (ONES, ONES.astype(jnp.bfloat16), Kind.DTYPE, {"found": "float32", "expected": "bfloat16"}),
        ({"a": ONES}, {"a": ONES, "b": ONES}, Kind.MISSING, {"leaf": "['b']"}),
        ({"a": ONES, "b": ONES}, {"a": ONES}, Kind.EXTRA, {"leaf": "['b']"}),
        (
            {"a": ONES},
            {"a": ONES, "b": None},
            Kind.CONTAINER,
            {"leaf": "['b']", "found": "nothing", "expected": "None"},
        ),
        ([ONES], (ONES,), Kind.CONTAINER, {"found": "a list", "expected": "a tuple"}),
        ({0: ONES}, [ONES], Kind.CONTAINER, {"found": "a dict", "expected": "a list"}),
        (jax.random.key(0), jax.random.PRNGKey(0), Kind.OBJECTS_DIFFER, {"found": re.compile("^key<")}),
        (jax.random.key(0, impl="rbg"), jax.random.key(0), Kind.DTYPE, {"found": "key<rbg>"}),
        (1, 1.0, Kind.DTYPE, {"found": "int64", "expected": "float64"}),
        (1e40, np.float32("inf"), Kind.DTYPE, {"found": "float64"}),
        (256, np.uint8(0), Kind.DTYPE, {"found": "int64"}),
        ([ONES, object()], [ONES, object()], Kind.OBJECTS_DIFFER, {"may_hold_arrays": True}),
        (np.ma.masked_equal(ONES, 1), ONES, Kind.UNREADABLE, {"problem": re.compile("masked array")}),
        (np.array([ONES, ONES[:1]], object), np.array([ONES, ONES[:2]], object), Kind.OBJECT_ARRAY, {}),
    ],
)
def test_structure_shape_and_dtype_come_before_values(actual, expected, kind, details):
    with raises_finding(kind, **details):
        parity.assert_close(actual, expected)


def test_a_static_field_that_differs_is_named():
    with raises_finding(Kind.STATIC_FIELD, key="eps", found="1e-06", expected="1e-05"):
        parity.assert_close(eqx.nn.LayerNorm(3, eps=1e-6), eqx.nn.LayerNorm(3, eps=1e-5))


class Static(eqx.Module):
    weight: object
    setting: object = eqx.field(static=True)


@pytest.mark.parametrize(
    "one, other", [tuple(enum.Enum("Mode", "A B")), (jnp.float32, jnp.bfloat16), ({"heads": 1}, {"heads": 2})]
)
def test_a_static_enum_dtype_or_dict_is_compared_too(one, other):
    assert parity.assert_close(Static(ONES, one), Static(ONES, one)).ok
    with raises_finding(Kind.STATIC_FIELD, key="setting"):
        parity.assert_close(Static(ONES, one), Static(ONES, other))


@jax.tree_util.register_pytree_with_keys_class
class Scaled:
    """Gives both its children one key."""

    def __init__(self, scale, weight):
        self.scale, self.weight = scale, weight

    def tree_flatten_with_keys(self):
        return [("child", self.scale), ("child", self.weight)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_each_child_of_a_custom_pytree_is_a_leaf_and_none_is_static():
    assert parity.assert_close(Scaled(0.1 + 0.2, ONES), Scaled(0.3, ONES)).ok
    failure(Scaled(2 * ONES, ONES), Scaled(ONES, ONES))


@pytest.mark.parametrize(
    "build", [lambda k: functools.partial(jax.nn.elu, alpha=k), lambda k: lambda x, *, k=k: x * k, optax.adam]
)
def test_functions_that_were_built_alike_agree(build):
    assert parity.assert_close([ONES, build(0.5)], [ONES, build(0.5)]).ok
    failure([ONES, build(0.25)], [ONES, build(0.5)])


def test_two_open_npz_files_agree_whatever_their_order(tmp_path):
    np.savez(tmp_path / "one.npz", a=ONES, b=ONES)
    np.savez(tmp_path / "other.npz", b=ONES, a=ONES)
    with np.load(tmp_path / "one.npz") as one, np.load(tmp_path / "other.npz") as other:
        assert parity.assert_close(one, other).ok


def test_a_comparison_keeps_no_array_alive(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    array = ONES.copy()
    alive = weakref.ref(array)
    parity.assert_close([array], [ONES])
    del array
    assert alive() is None


def test_a_list_against_an_array_is_one_fault():
    for sides in (ONES, [1.0] * 4), ([1.0] * 4, ONES):
        (leaf,) = parity.compare(*sides).leaves
        assert [finding.kind for finding in leaf.findings] == [Kind.CONTAINER]


def test_a_python_scalar_takes_the_other_sides_dtype():
    assert parity.assert_close(0.1, jnp.float32(0.1), rtol=0, atol=0).ok
    assert parity.assert_close(jnp.float32(0), 0).ok


@pytest.mark.parametrize("empty", [{}, None, [np.zeros((0, 3))], {"activation": jnp.tanh}])
def test_a_check_that_compared_nothing_never_passes(empty):
    assert "nothing was compared" in failure(empty, empty)


def test_nan_needs_allow_nan_and_the_same_place():
    with raises_finding(Kind.WORST_ELEMENT, error=pytest.approx(math.nan, nan_ok=True)):
        parity.assert_close(ONES * np.nan, ONES * np.nan)
    holes = np.array([np.nan, 1.0])
    assert parity.assert_close(holes, holes, allow_nan=True).ok
    assert Kind.ALL_NAN in parity.compare(holes[:1], holes[:1], allow_nan=True).kinds
    failure(holes, holes[::-1], allow_nan=True)


def test_infinities_must_match_in_place_and_sign():
    masked = np.array([-np.inf, 1.0])
    assert parity.assert_close(masked, masked).ok
    for other in ([np.inf, 1.0], [1.0, -np.inf], [-1e300, 1.0]):
        with raises_finding(Kind.WORST_ELEMENT, error=math.inf):
            parity.assert_close(np.array(other), masked, rtol=10)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32([6, 4]), np.float32([5, 5])),
        (np.uint8([0]), np.uint8([255])),
        (np.int64([2**62]), np.int64([2**62 + 1])),
        (2**70, 2**70 + 1),
    ],
)
def test_errors_neither_cancel_nor_wrap_nor_round_away(actual, expected):
    failure(actual, expected)


def test_integers_stay_exact_under_any_tolerance():
    with raises_finding(Kind.WORST_ELEMENT, error=None):
        parity.assert_close(np.int32([100]), np.int32([101]), rtol=0.5, atol=5)


def test_every_bad_leaf_is_listed_worst_first_with_its_details():
    slight = ONES.copy()
    slight[2] += 2e-4
    actual = {"slight": slight, "fine": ONES, "fivefold": 5 * ONES, "nan": ONES * np.nan}
    message = failure(actual, dict.fromkeys(actual, ONES))
    assert message.index("['nan']") < message.index("['fivefold']") < message.index("['slight']")
    assert "fine" not in message
    assert "1 of 4 elements" in message
    assert "worst at (2,): actual 1.0002, expected 1.0, off by 0.0002, limit 0.00011" in message


@pytest.mark.parametrize("size", [4, 70_000])
def test_a_leaf_wholly_under_atol_draws_a_warning(size):
    tiny = np.full(size, 3e-9, np.float32)
    sides = {"grad": -tiny}, {"grad": tiny}
    report = assert_warns(Kind.UNDER_ATOL, lambda: parity.assert_close(*sides, atol=1e-5))
    assert has_finding(report, Kind.UNDER_ATOL, names=["['grad']"])
    assert_warns(Kind.UNDER_ATOL, lambda: parity.assert_close(tiny, 0 * tiny))
    failure(-tiny, tiny)


def test_a_deleted_array_is_named_by_its_path():
    gone = jnp.ones(4)
    gone.delete()
    with raises_finding(Kind.UNREADABLE, leaf="['w'][0]", side="actual", problem=re.compile("^was deleted")):
        parity.assert_close({"w": [gone]}, {"w": [ONES]})


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf, "1e-3", True])
def test_a_tolerance_that_would_pass_anything_is_refused(bad):
    with pytest.raises(ValueError, match="rtol must be a finite number"):
        parity.compare(ONES, ONES, rtol=bad)


def test_a_tree_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        parity.compare(loop, loop)


def test_a_failing_report_is_false_and_survives_json_and_pickle():
    report = parity.compare(ONES * np.inf, ONES)
    assert not report
    assert report.used == math.inf
    assert str(pickle.loads(pickle.dumps(parity.Mismatch(report)))) == str(report)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.T])
def test_a_large_array_is_judged_in_blocks_down_to_its_last_element(layout):
    expected = np.ones((2048, 2049), np.float32)
    actual = expected.copy()
    actual[-1, -1] = actual[5, 7] = 2
    actual[-1, -1] = 3
    tracemalloc.start()
    message = failure(layout(actual), layout(expected))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert f"worst at {tuple(n - 1 for n in layout(actual).shape)}" in message
    assert "2 of 4,196,352" in message
    assert peak < actual.nbytes / 2
