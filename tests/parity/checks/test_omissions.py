"""A change to an argument fails the check or is refused, and what is not compared is named."""

import array
import collections
import dataclasses
import functools
import logging

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.files.entries import PinEntry, input_entries
from param_decomp.parity.pins.arguments import structure_changes
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, has_finding, raises_finding

pytestmark = pytest.mark.usefixtures("without_diagnosis")

X = np.float32([1, 2, 3])
EXACTLY = {"rtol": 0, "atol": 0}


def after(change):
    """A function that changes its argument, and returns what `untouched` does."""

    def function(argument):
        change(argument)
        return X

    return function


def untouched(argument):
    return X


CHANGES = {
    "a deque grows": (lambda: collections.deque([X]), lambda d: d.append(1.0)),
    "a deque shrinks": (lambda: collections.deque([X, X]), lambda d: d.pop()),
    "a full deque moves on": (lambda: collections.deque([1, 2], maxlen=2), lambda d: d.append(3)),
    "an array in a deque": (lambda: collections.deque([X.copy()]), lambda d: d[0].fill(7)),
    "a set grows": (set, lambda s: s.add(1)),
    "a set shrinks": (lambda: {1, 2}, lambda s: s.discard(1)),
    "a bytearray": (lambda: bytearray(b"ab"), lambda b: b.reverse()),
    "an array.array": (lambda: array.array("f", [1, 2]), lambda a: a.reverse()),
    "a UserList": (lambda: collections.UserList([1]), lambda u: u.append(2)),
    "a UserDict of numbers": (lambda: collections.UserDict(step=1), lambda u: u.update(step=2)),
    "a ChainMap": (lambda: collections.ChainMap({}, {"step": 1}), lambda c: c.update(step=2)),
    "a Counter": (lambda: collections.Counter("a"), lambda c: c.update("a")),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_any_container_is_compared_and_spares_the_callers(name):
    make, change = CHANGES[name]
    argument = make()
    for sides in ((after(change), untouched), (untouched, after(change))):
        with fails_at("args[0]"):
            parity.assert_parity(*sides, argument, **EXACTLY)
    assert len(parity.assert_parity(after(change), after(change), argument, **EXACTLY).leaves) > 1
    assert repr(argument) == repr(make())


def test_a_deque_is_measured_and_survives_every_variant():
    def push(history, x):
        history.append(jnp.tanh(history[0] * x))
        return history

    history = collections.deque([jnp.asarray(X)], maxlen=3)
    parity.assert_variants(push, history, X)
    with raises_finding(Kind.TIMES_THE_NOISE):
        parity.assert_parity(lambda history, x: push(history, x * 1.00003), push, history, X / 4)


def test_a_pin_from_before_deques_were_opened_still_fits_its_generator():
    args = (collections.deque([X]),)
    stored = input_entries(args)[0], PinEntry(("args", 0), "args[0]", "opaque", "deque")
    assert structure_changes(args, stored) == []
    assert structure_changes(args, input_entries((collections.deque(),)))[0].path == ("args", 0, 0)


class Store(collections.abc.MutableMapping):
    def __init__(self):
        self.held = {"step": 1}

    __getitem__ = property(lambda self: self.held.__getitem__)
    __setitem__ = property(lambda self: self.held.__setitem__)
    __delitem__ = property(lambda self: self.held.__delitem__)
    __iter__ = property(lambda self: self.held.__iter__)
    __len__ = property(lambda self: self.held.__len__)


def test_a_change_to_a_mapping_that_cannot_be_copied_is_refused():
    parity.assert_parity(untouched, untouched, Store(), **EXACTLY)
    with pytest.raises(TypeError, match=r"args\[0\]\['step'\], inside a Store"):
        parity.assert_parity(after(lambda store: store.update(step=2)), untouched, Store(), **EXACTLY)


class Slotted:
    __slots__ = ("mean", "unset")

    def __init__(self):
        self.mean = X.copy()


class Model:
    def __init__(self):
        self.weight, self.layers, self.itself = X.copy(), [{"norm": Slotted()}], self
        self.calls, self.log = 0, logging.getLogger(__name__)

    @functools.cached_property
    def table(self):
        return 2 * self.weight


@dataclasses.dataclass
class Layer:
    weight: np.ndarray

    def __post_init__(self):
        self.mean = X.copy()


@pytest.mark.parametrize(
    "make, change, place",
    [
        (Model, lambda m: m.weight.fill(0), r"\.weight, inside a Model"),
        (Model, lambda m: setattr(m, "weight", X), r"\.weight, inside a Model"),
        (Model, lambda m: m.layers.clear(), r"\.layers\[0\]"),
        (Model, lambda m: m.layers[0]["norm"].mean.fill(0), r"\.layers\[0\]\['norm'\]\.mean"),
        (Slotted, lambda s: setattr(s, "mean", X), r"\.mean, inside a Slotted"),
        (lambda: Layer(X), lambda layer: layer.mean.fill(0), r"\.mean, inside a Layer"),
    ],
)
def test_a_change_to_an_array_that_cannot_be_copied_is_refused(make, change, place):
    with pytest.raises(TypeError, match=rf"The function changed args\[0\]{place}"):
        parity.assert_parity(after(change), untouched, make(), **EXACTLY)


def test_an_object_may_count_its_calls_and_fill_a_cache_but_is_named_as_not_compared():
    def use(model, *_):
        model.calls += 1
        return model.table

    report = parity.assert_parity(use, use, Model(), jnp.tanh, jnp, "text", {1}, **EXACTLY)
    assert len(report.notes) == 1 and has_finding(report, Kind.UNCOPIED_ARGUMENTS, names=["args[0]"])


def test_an_attribute_that_is_no_part_of_the_tree_is_named_if_it_differs():
    other = Layer(X)
    assert parity.assert_close(other, Layer(X)).notes == ()
    other.mean = -X
    assert has_finding(parity.assert_close([other], [Layer(X)]), Kind.IGNORED_ATTRIBUTES, names=["[0].mean"])


def test_a_static_object_that_differs_is_named():
    class Holder(eqx.Module):
        weight: np.ndarray
        axes: object = eqx.field(static=True)

    assert parity.assert_close(Holder(X, slice(1)), Holder(X, slice(1))).notes == ()
    assert has_finding(
        parity.assert_close(Holder(X, slice(1)), Holder(X, slice(2))),
        Kind.IGNORED_ATTRIBUTES,
        names=[".axes"],
    )


def exponential(rate):
    return lambda x: jnp.exp(rate * x)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-6}], ids=["measured", "fixed"])
@pytest.mark.parametrize("x", [X, -X, X * np.float32([1, -1, 1])], ids=["infinite", "zero", "both"])
def test_outputs_that_all_overflow_or_underflow_are_inconclusive(x, options):
    with pytest.raises(parity.Inconclusive) as caught:
        parity.assert_parity(exponential(2000), exponential(1000), x, **options)
    assert has_finding(caught.value.report, Kind.ALL_BLANK, names=["output"])


def test_a_baseline_and_a_comparison_of_values_say_so_too():
    assert Kind.ALL_BLANK in parity.measure(exponential(1000), X).compare(exponential(2000)(X)).kinds
    report = parity.assert_close(exponential(2000)(X), exponential(1000)(X))
    assert has_finding(report, Kind.BLANK_LEAVES, names=["the value"]) and not report.weakened


def test_a_gradient_of_zeros_beside_real_results_is_only_noted():
    ignoring = lambda x, unused: jax.nn.relu(x - 2)
    report = parity.assert_parity(ignoring, ignoring, X, X + 1, grad=True, **EXACTLY)
    assert has_finding(report, Kind.BLANK_LEAVES, names=["gradient of args[1]"]) and not report.weakened


@pytest.mark.parametrize(
    "value, is_blank",
    [
        (np.zeros(2, int), True),
        (np.float16([np.nan, np.inf]), True),
        (0.0, True),
        (np.pad(X, (70_000, 0)), False),
        (np.complex64([1j, 0]), False),
        (np.array([0, 1]), False),
        (np.int32(0), False),
        (np.array(["", ""]), False),
    ],
)
def test_one_ordinary_number_is_enough_to_learn_from(value, is_blank):
    assert (Kind.BLANK_LEAVES in parity.assert_close(value, value, allow_nan=True).kinds) is is_blank


@pytest.mark.filterwarnings("ignore:.*wholly under atol")
def test_a_residual_near_zero_is_a_result():
    assert parity.assert_close(np.float32([3e-5, 0]), np.float32([0, 0]), atol=1e-4).notes == ()
