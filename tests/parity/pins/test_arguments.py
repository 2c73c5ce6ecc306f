"""Stored inputs come back as the generator gave them."""

import collections
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import fails_at, raises_finding

X = np.linspace(0.5, 2, 6, dtype="float32")
exact = {"rtol": 0, "atol": 0}


def received(checkable):
    seen = []
    checkable.check(lambda *args: seen.append(args) or X)
    return seen[0]


def through_a_pin(bench, *args):
    return received(bench.write(lambda: parity.Case(lambda *_: X, *args, **exact)))


def test_narrow_dtypes_keys_scalars_and_transposes_keep_their_bits(bench):
    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"]
    values = {name: (X * 3).astype(getattr(ml_dtypes, name)) for name in names}
    values |= {f"jax {name}": jnp.asarray(value) for name, value in values.items()}
    values |= {
        "0-d": np.array(1.5, "float32"),
        "transposed": X.reshape(2, 3).T,
        "big-endian": X.astype(">f8"),
    }
    values |= {"keys": jax.random.split(jax.random.key(1), 3), "rbg": jax.random.key(2, impl="rbg")}
    seen = []
    identity = lambda tree: seen.append(tree) or tree
    for checkable in bench.write(lambda: parity.Case(identity, values, **exact)), parity.frozen(bench.file):
        assert checkable.check(identity).ok
        for name, value in values.items():
            back = seen[-1][name]
            assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape), name
            raw = jax.random.key_data if name in ("keys", "rbg") else np.asarray
            assert np.asarray(raw(back)).tobytes() == np.asarray(raw(value)).tobytes(), name


def test_numpy_stays_numpy_with_its_layout_and_jax_stays_jax(bench):
    fortran, scalar, device = through_a_pin(bench, X.reshape(2, 3).T, np.float32(2), jnp.asarray(X))
    assert type(fortran) is np.ndarray and fortran.flags.f_contiguous and fortran.flags.writeable
    assert type(scalar) is np.float32
    assert isinstance(device, jax.Array) and not device.committed


def test_weak_types_stay_weak(bench):
    given = jnp.asarray(2.0), jnp.full(3, 2), jnp.float32(2)
    for args in through_a_pin(bench, *given), received(parity.frozen(bench.file)):
        assert [array.weak_type for array in args] == [True, True, False]
        assert [array.tolist() for array in args] == [2, [2, 2, 2], 2]


def test_containers_keep_their_types(bench):
    Pair = collections.namedtuple("Pair", "left right")
    (tree,) = through_a_pin(bench, collections.OrderedDict(z=Pair(X, None), a=(X + 1, [])))
    assert type(tree) is collections.OrderedDict and list(tree) == ["z", "a"]
    assert type(tree["z"]) is Pair and tree["a"][1] == []


def test_one_array_at_two_leaves_stays_one_and_equal_arrays_stay_two(bench):
    tied = X.copy()
    for a, b, c in through_a_pin(bench, tied, tied, X.copy()), received(parity.frozen(bench.file)):
        assert a is b and a is not c


@pytest.mark.parity_devices(2)
def test_shardings_are_the_generators(bench):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    given = jax.device_put((X, jax.random.split(jax.random.key(0))), rows)
    values, keys, second = through_a_pin(bench, *given, jax.device_put(X, jax.devices()[1]))
    assert values.sharding == keys.sharding == rows
    assert second.devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(values, X)


def test_an_equinox_module_is_an_argument_and_an_output(bench):
    build = lambda seed, activation: eqx.nn.MLP(6, 2, 3, 1, activation, key=jax.random.key(seed))
    run = lambda model, x: (model(x), model)
    bench.write(lambda: parity.Case(run, build(0, jax.nn.relu), X, **exact))
    bench.edit_record(libraries={"equinox": "0.1"})
    pin = bench.define(lambda: parity.Case(run, build(1, jax.nn.relu), X, **exact))
    assert pin.check(run).ok
    with raises_finding(Kind.OBJECTS_DIFFER, leaf="activation", expected=re.compile("^relu")):
        pin.check(lambda model, x: (model(x), eqx.tree_at(lambda m: m.activation, model, jnp.tanh)))


def test_an_nnx_module_keeps_tied_weights_and_its_mutations_are_pinned(bench):
    class Tied(nnx.Module):
        def __init__(self, start):
            self.embed = nnx.Param(jnp.asarray(X) + start)
            self.head = self.embed
            self.calls = nnx.BatchStat(jnp.zeros(()))

    def run(model, step=1):
        assert type(model) is Tied and model.head is model.embed
        model.calls[...] += step
        return model.embed[...] * model.head[...]

    bench.write(lambda: parity.Case(run, Tied(0), **exact))
    bench.edit_record(libraries={"flax": "0.1"})
    pin = bench.define(lambda: parity.Case(run, Tied(5), **exact))
    assert pin.check(run).ok and pin.check(run).ok
    with fails_at("calls"):
        pin.check(lambda model: run(model, step=2))
