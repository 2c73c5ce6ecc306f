"""Changing any one element, anywhere in a tree of any supported containers and leaves, never passes.

A tree is drawn as a plan, so that it can be built twice: once as it is, and once with one element changed.
"""

import array
import collections
import dataclasses
import enum
import fractions
import itertools
import types
from typing import Any, NamedTuple

import equinox as eqx
import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding

EXACTLY = {"rtol": 0, "atol": 0}
Mode = enum.Enum("Mode", "A B C D", start=1)


@dataclasses.dataclass(frozen=True, order=True)
class Twin:
    """A key that is written like every other of its class."""

    number: int = dataclasses.field(repr=False)


@dataclasses.dataclass
class Plain:
    first: Any
    rest: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: Any
    rest: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    first: Any
    rest: Any


class Named(NamedTuple):
    first: Any
    rest: Any


class Module(eqx.Module):
    first: Any
    rest: Any


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, children):
        self.children = list(children)

    def tree_flatten(self):
        return self.children, None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children)


class Stateful(nnx.Module):
    def __init__(self, values):
        self.weight = nnx.Param(jax.device_put(np.float32(values)))


class Listed(list):
    pass


def keyed(kind, key=str):
    return lambda children: kind({key(index): child for index, child in enumerate(children)})


def split(kind):
    return lambda children: kind(children[0], children[1:])


CONTAINERS = {
    **{
        kind.__name__: kind for kind in (list, tuple, collections.deque, collections.UserList, Listed, Custom)
    },
    **{kind.__name__: split(kind) for kind in (Plain, Frozen, Registered, Named, Module)},
    **{
        kind.__name__: keyed(kind)
        for kind in (dict, collections.OrderedDict, collections.UserDict, collections.ChainMap)
    },
    "mappingproxy": keyed(types.MappingProxyType),
    "defaultdict": keyed(lambda items: collections.defaultdict(list, items)),
    "namespace": keyed(lambda items: types.SimpleNamespace(**items)),
    "keys of one repr": keyed(dict, Twin),
    "ordered keys of one repr": keyed(collections.OrderedDict, Twin),
    "NaN keys": keyed(dict, lambda _: float("nan")),
    "mixed keys": keyed(collections.UserDict, [0.5, "<0.5>", "<0.5> #2"].__getitem__),
    "partial": lambda children: jax.tree_util.Partial(max, *children),
}
NUMPY_DTYPES = [*"bBhHiIqQefdgFD", "U1", "S1", ">f4", "m8[s]", "O", [("field", "f4")]]
JAX_DTYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, *"efFiB"]
# Each takes three whole numbers from 1 to 4, and gives another value if any of them changes.
LEAVES = {
    **{f"NumPy {d}": lambda v, d=d: np.array(v).astype(d) for d in NUMPY_DTYPES},
    **{f"JAX {d}": lambda v, d=d: jax.device_put(np.array(v).astype(d)) for d in JAX_DTYPES},
    "booleans": lambda v: np.array(v) == 4,
    "strided": lambda v: np.float32([v, v]).T[:, 0],
    "large": lambda v: np.pad(np.float32(v), (70_000, 0), constant_values=1),
    "keys": lambda v: jax.random.wrap_key_data(np.uint32([v, v]).T),
    "ref": lambda v: jax.new_ref(jax.device_put(np.float32(v))),
    "NNX": Stateful,
    **{kind.__name__: lambda v, kind=kind: kind(sum(v)) for kind in (int, float, complex, str, np.float32)},
    **{kind.__name__: kind for kind in (bytes, bytearray)},
    **{kind.__name__: lambda v, kind=kind: kind(enumerate(v)) for kind in (set, frozenset)},
    "bool": lambda v: 4 in v,
    "huge int": lambda v: 2**70 + sum(v),
    "array.array": lambda v: array.array("f", v),
    "enum": lambda v: Mode(sum(v) % 4 + 1),
    "fraction": lambda v: fractions.Fraction(sum(v), 7),
    "None": lambda v: 1.0 if 4 in v else None,
}
PLANS = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda plans: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(plans, min_size=1, max_size=3)),
    max_leaves=6,
)


def built(plan, changed=None, leaves=LEAVES):
    """The plan's tree. Its elements are numbered in order, and the one numbered `changed` is another."""
    numbers = itertools.count()

    def build(plan):
        if isinstance(plan, str):
            return leaves[plan]([4 if next(numbers) == changed else value for value in (1, 2, 3)])
        return CONTAINERS[plan[0]]([build(child) for child in plan[1]])

    # The array keeps a check from failing merely because it had nothing to compare.
    return [build(plan), np.ones(1)]


def elements(plan):
    return 3 if isinstance(plan, str) else sum(map(elements, plan[1]))


def require_every_change_to_fail(plan, leaves=LEAVES):
    original = built(plan, None, leaves)
    assert parity.compare(built(plan, None, leaves), original).ok
    assert parity.compare(parity.fresh(original), original).ok
    for changed in range(elements(plan)):
        other = built(plan, changed, leaves)
        assert parity.compare(other, original).verdict == "fail"
        assert parity.compare(original, other).verdict == "fail"


@pytest.mark.parametrize("leaf", LEAVES)
def test_each_element_of_each_kind_of_leaf_counts(leaf):
    require_every_change_to_fail(leaf)


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_child_of_each_kind_of_container_counts(container):
    require_every_change_to_fail((container, ["NumPy f", "float", "set"]))


@settings(max_examples=100)
@given(PLANS)
def test_any_change_to_any_tree_fails_a_comparison(plan):
    require_every_change_to_fail(plan)


@pytest.mark.usefixtures("without_diagnosis")
@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(PLANS, st.data())
def test_any_change_to_a_result_or_an_argument_fails_a_check_between_functions(plan, data):
    changed = data.draw(st.integers(0, elements(plan) - 1))
    original = built(plan)
    assert parity.assert_parity(lambda tree: tree, lambda _: built(plan), original, **EXACTLY).ok
    with fails_at("output"):
        parity.assert_parity(lambda _: built(plan, changed), lambda tree: tree, original, **EXACTLY)

    def replace(tree):
        tree[:] = built(plan, changed)
        return 1.0

    for sides in itertools.permutations([replace, lambda _: 1.0]):
        with fails_at("args"):
            parity.assert_parity(*sides, original, **EXACTLY)
    assert parity.compare(original, built(plan)).ok


def test_keys_that_are_written_alike_are_told_apart_in_any_order():
    one, two = np.float32([1]), np.float32([2])
    expected = {Twin(0): one, Twin(1): two}
    assert len(parity.assert_close({Twin(1): two, Twin(0): one}, expected).leaves) == 2
    assert not parity.compare({Twin(1): one, Twin(0): two}, expected).ok
    assert has_finding(
        parity.compare({Twin(0): one, Twin(1): one}, expected),
        Kind.VALUES_DIFFER,
        leaf="[Twin() #2]",
        count=1,
        size=1,
    )
