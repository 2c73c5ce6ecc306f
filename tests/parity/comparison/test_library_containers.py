"""A train step may change the state in any container of Flax, Equinox or Haiku, and the change is compared.

Each step takes a `rate` by which it updates its state, so another rate is a wrong update. No step's loss
depends on it, so only the state can show the fault.
"""

import collections
import dataclasses
import functools
import runpy

import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from click.testing import CliRunner
from flax import nnx
from flax.training.train_state import TrainState

from param_decomp import parity
from param_decomp.parity.cli.main import main

pytestmark = pytest.mark.usefixtures("without_diagnosis")

X = jnp.asarray(np.sin(np.arange(1, 9, dtype="float32")).reshape(4, 2))
W = jnp.asarray([0.7, -1.3])
RIGHT, WRONG = 0.25, 0.26


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_only_the_right_rate_passes(step, *args, **options):
    right, wrong = (functools.partial(step, rate=rate) for rate in (RIGHT, WRONG))
    assert parity.assert_parity(lambda *args: right(*args), right, *args, **options).ok
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(wrong, right, *args, **options)
    return [leaf.path for leaf in caught.value.report.bad_leaves]


class Scale(nnx.Module):
    """A layer with a weight, and a running sum of its outputs that each call updates."""

    def __init__(self, w=W):
        self.w, self.total = nnx.Param(w), nnx.BatchStat(jnp.zeros(2))

    def __call__(self, x, rate):
        y = x * self.w[...]
        self.total[...] += rate * y.sum(0)
        return y


def through(layers, x, rate):
    for layer in layers:
        x = layer(x, rate) if isinstance(layer, Scale) else layer(x)
    return (x * x).sum()


def in_order(layers, x, rate):
    return through(layers, x, rate)


def in_sequence(model, x, rate):
    return through(model.layers, x, rate)


def by_name(layers, x, rate):
    return through(layers.values(), x, rate)


def flax_layers():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), jnp.tanh, Scale())


def shared_module():
    layer = Scale()
    return nnx.List([layer, jnp.tanh, layer])


def tied_weights():
    first, second = Scale(), Scale()
    second.w, second.total = first.w, first.total
    return nnx.List([first, second])


def draw(rngs, x, rate):
    for _ in range(1 if rate == RIGHT else 2):
        rngs.dropout()
    return (x * x).sum()


def update_variable(variable, x, rate):
    variable[...] += rate * x.sum(0)
    return (x * x).sum()


def update_state(state, x, rate):
    return update_variable(state[0]["total"], x, rate)


def update_metrics(metrics, x, rate):
    metrics.update(loss=rate * x)
    return (x * x).sum()


def with_optimiser():
    model = nnx.Sequential(Scale(), jnp.tanh)
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


def optimise(pair, x, rate):
    model, optimiser = pair
    loss, grads = nnx.value_and_grad(in_sequence)(model, x, RIGHT)
    optimiser.update(model, jax.tree.map(lambda grad: rate * grad, grads))
    return loss


def stacked():
    return nnx.List([nnx.vmap(Scale)(jnp.stack([W, W / 2]))])


def scan_layers(layers, x, rate):
    scan = nnx.scan(lambda x, layer: layer(x, rate), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return scan(x, layers[0]).sum()


def vmap_layers(layers, x, rate):
    return nnx.vmap(lambda layer: layer(x, rate))(layers[0]).sum()


NNX = {
    "Sequential": (flax_layers, in_sequence),
    "List": (lambda: nnx.List([Scale(), jnp.tanh, Scale()]), in_order),
    "Dict": (lambda: nnx.Dict(first=Scale(), second=Scale()), by_name),
    "Rngs": (lambda: nnx.Rngs(0, dropout=1), draw),
    "Optimizer": (with_optimiser, optimise),
    "State": (lambda: nnx.state(nnx.List([Scale()])), update_state),
    "Variable": (lambda: nnx.BatchStat(W), update_variable),
    "shared": (shared_module, in_order),
    "tied": (tied_weights, in_order),
    "MultiMetric": (lambda: nnx.MultiMetric(loss=nnx.metrics.Average("loss")), update_metrics),
    "scanned": (stacked, scan_layers),
    "vmapped": (stacked, vmap_layers),
    "jitted": (with_optimiser, nnx.jit(optimise, static_argnames="rate")),
}


def nnx_cases(*quick):
    return pytest.mark.parametrize("name", [name if name in quick else slow(name) for name in NNX])


@nnx_cases("Sequential", "Dict", "Rngs", "Optimizer", "State", "Variable", "shared", "MultiMetric")
def test_nnx_state_is_compared_after_the_step(name):
    build, step = NNX[name]
    assert all(path[0] == "args" for path in assert_only_the_right_rate_passes(step, build(), X))


@pytest.mark.sweep_after(4)
@nnx_cases("List")
def test_nnx_state_is_compared_beside_the_gradients(name):
    build, step = NNX[name]
    assert all(path[0] == "args" for path in assert_only_the_right_rate_passes(step, build(), X, grad=True))


@pytest.mark.sweep_after(4)
@nnx_cases("List")
def test_nnx_state_is_compared_in_every_variant(name):
    build, step = NNX[name]
    parity.assert_variants(functools.partial(step, rate=RIGHT), build(), X)

    def wrong_when_eager(state, x):
        return step(state, x, rate=WRONG if jax.config.jax_disable_jit else RIGHT)

    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_variants(wrong_when_eager, build(), X)
    assert "eager" in caught.value.report.name


def write_pin(folder, monkeypatch, step, *args):
    """Returns the generator of a new pin, and the pin frozen."""
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(f"{__name__}.CASE", parity.Case(step, *args), raising=False)
    (folder / "pyproject.toml").write_text('[tool.parity]\ngenerators = ["."]\ntrail_kilobytes = 0')
    module = folder / f"{folder.name}_pins.py"
    module.write_text(
        f"import {__name__} as tests\nfrom param_decomp import parity\n"
        "@parity.pin\ndef step():\n    return tests.CASE\n"
    )
    result = CliRunner().invoke(main, ["regen"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return runpy.run_path(str(module))["step"], parity.frozen(f"pins/{module.stem}/step.npz")


def on_nested_dicts(build, step, rate):
    """The step as a frozen pin calls it: on dicts and lists, in which it must leave the new state."""

    def places(tree, nested):
        for path, leaf in jax.tree.leaves_with_path(tree):
            *above, last = (
                next(getattr(k, a) for a in ("name", "idx", "key") if hasattr(k, a)) for k in path
            )
            yield functools.reduce(lambda node, key: node[key], above, nested), last, leaf

    def candidate(nested, x):
        state = build()
        stored = jax.jit(lambda tree: tree)(nested)  # JAX must be able to sort the keys.
        values = [parent[key] for parent, key, _ in places(state, stored)]
        loaded = jax.tree.unflatten(jax.tree.structure(state), values)
        if isinstance(state, nnx.Module):  # Unflattening would untie its variables.
            nnx.update(state, nnx.state(loaded))
            loaded = state
        loss = step(loaded, x, rate=rate)
        for parent, key, value in places(loaded, nested):
            parent[key] = value
        return loss

    return candidate


@nnx_cases("Sequential")
def test_nnx_state_is_compared_with_a_pin_and_a_frozen_pin(name, tmp_path, monkeypatch):
    build, step = NNX[name]
    generator, frozen = write_pin(tmp_path, monkeypatch, functools.partial(step, rate=RIGHT), build(), X)
    assert generator.check(functools.partial(step, rate=RIGHT)).ok
    with pytest.raises(parity.Mismatch):
        generator.check(functools.partial(step, rate=WRONG))
    assert frozen.check(on_nested_dicts(build, step, RIGHT)).ok
    with pytest.raises(parity.Mismatch):
        frozen.check(on_nested_dicts(build, step, WRONG))


def test_a_frozen_pin_gives_only_the_keys_of_the_arrays(tmp_path, monkeypatch):
    layers, named = nnx.List([Scale(), Scale()]), nnx.List([Scale()])
    named.gain = nnx.Param(W)
    reference = lambda layers, named: layers[1].w[...] * named.gain[...]
    _, frozen = write_pin(tmp_path, monkeypatch, reference, layers, named)

    @jax.jit
    def candidate(layers, named):
        assert (set(layers), set(layers[0]), set(named)) == ({0, 1}, {"w", "total"}, {0, "gain"})
        return layers[1]["w"]["value"] * named["gain"]["value"]

    assert frozen.check(candidate).ok


@flax.struct.dataclass
class Average:
    total: jax.Array
    name: str = flax.struct.field(pytree_node=False, default="loss")


def update_average(average, x, rate):
    return average.replace(total=average.total + rate * x.sum(0))


def linen_variables():
    return flax.core.freeze(nn.BatchNorm(False).init(jax.random.key(0), X))


def linen_batch_norm(variables, x, rate):
    y, updates = nn.BatchNorm(False, momentum=rate).apply(variables, x, mutable="batch_stats")
    return y, variables.copy(updates)


def train_state():
    return TrainState.create(apply_fn=lambda params, x: x * params["w"], params={"w": W}, tx=optax.adam(0.1))


def train_state_step(state, x, rate):
    grads = jax.grad(lambda params: rate * state.apply_fn(params, x).sum())(state.params)
    return state.apply_gradients(grads=grads)


def equinox_linear():
    return eqx.nn.Linear(2, 2, key=jax.random.key(0))


def equinox_shared():
    pair = equinox_linear(), equinox_linear()
    return eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)


def equinox_step(model, x, rate):
    def loss(model):
        layers = model() if isinstance(model, eqx.nn.Shared) else [model]
        return functools.reduce(lambda x, layer: jax.vmap(layer)(x), layers, x).sum()

    return eqx.apply_updates(model, jax.tree.map(lambda grad: -rate * grad, eqx.filter_grad(loss)(model)))


def equinox_with_state():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")


def equinox_batch_norm(pair, x, rate):
    model, state = pair
    call = jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
    return call(rate * x, state)[1]


def haiku_model(rate):
    hk = pytest.importorskip("haiku")  # It is in the bench extra alone.
    return hk.transform_with_state(lambda x: hk.BatchNorm(True, True, rate)(x, is_training=True))


def haiku_step(pair, x, rate):
    return haiku_model(rate).apply(*pair, None, x)


def haiku_mappings():
    pair = haiku_model(RIGHT).init(jax.random.key(0), X)
    return tuple(map(pytest.importorskip("haiku").data_structures.to_immutable_dict, pair))


RETURNING = {
    "struct.dataclass": (lambda: Average(W), update_average),
    "FrozenDict": (linen_variables, linen_batch_norm),
    "TrainState": (train_state, train_state_step),
    "eqx.Module": (equinox_linear, equinox_step),
    "eqx.nn.Sequential": (
        lambda: eqx.nn.Sequential([equinox_linear(), eqx.nn.Lambda(jnp.tanh)]),
        equinox_step,
    ),
    "eqx.nn.State": (equinox_with_state, equinox_batch_norm),
    "eqx.nn.Shared": (equinox_shared, equinox_step),
    "eqx.filter_jit": (equinox_with_state, eqx.filter_jit(equinox_batch_norm)),
    "Haiku dicts": (lambda: haiku_model(RIGHT).init(jax.random.key(0), X), haiku_step),
    "Haiku mappings": (haiku_mappings, haiku_step),
}
QUICK = ("struct.dataclass", "FrozenDict", "TrainState", "eqx.nn.State", "eqx.nn.Shared", "Haiku mappings")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in RETURNING])
def test_state_that_a_step_returns_is_compared(name):
    build, step = RETURNING[name]
    assert_only_the_right_rate_passes(step, build(), X)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Unnamed:
    """Its children have numbers, and lie one level below the attribute that holds them."""

    parts: dict

    def tree_flatten(self):
        return list(self.parts.values()), tuple(self.parts)

    @classmethod
    def tree_unflatten(cls, keys, values):
        return cls(collections.OrderedDict(zip(keys, values, strict=True)))


def test_state_is_compared_where_its_keys_are_not_its_attributes():
    def step(state, x, rate):
        state.parts["total"] += rate * x.sum(0)

    assert assert_only_the_right_rate_passes(step, Unnamed({"total": W}), X) == [("args", 0, 0)]


def test_state_beside_the_children_of_a_container_is_still_refused():
    layers = nnx.List([Scale()])
    object.__setattr__(layers, "history", [W])  # Flax takes it for static, so every copy shares it.

    def step(layers, x):
        layers.history[0] = x

    with pytest.raises(TypeError, match=r"changed args\[0\]\.history\[0\], inside a List"):
        parity.assert_parity(step, step, layers, X)
