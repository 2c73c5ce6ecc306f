import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity


def layer(seed, **changes):
    rng = np.random.default_rng(seed)
    return {"w": rng.normal(size=(2, 2)), "b": jnp.full(2, seed), "act": jnp.tanh, "none": None} | changes


def assert_same(actual, expected):
    parity.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("axis, shape", [(0, (3, 2, 2)), (1, (2, 3, 2)), (-1, (2, 2, 3))])
def test_unstack_undoes_stack_on_any_axis(axis, shape):
    layers = [layer(seed, keys=jax.random.split(jax.random.key(seed))) for seed in range(3)]
    stacked = parity.stack(layers, axis)
    assert (stacked["w"].shape, stacked["w"].dtype, stacked["act"]) == (shape, np.float64, jnp.tanh)
    assert isinstance(stacked["b"], jax.Array)
    assert_same(parity.unstack(stacked, axis), layers)


def test_numpy_layers_are_arrays_of_their_own():
    stacked = np.arange(3.0)
    first = parity.unstack(stacked)[0]
    first += 1
    assert isinstance(first, np.ndarray) and stacked[0] == 0


def test_both_can_be_traced():
    reverse = lambda x: parity.stack(parity.unstack({"x": x}, 1)[::-1], 1)["x"]
    assert jax.jit(reverse)(np.eye(2)).tolist() == [[0, 1], [1, 0]]


class Block(nnx.Module):
    def __init__(self, seed, momentum=0.9):
        self.linear = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
        self.norm = nnx.BatchNorm(2, momentum=momentum, rngs=nnx.Rngs(seed))
        self.tied = self.linear.kernel


@pytest.mark.parametrize("build", [Block, lambda seed: eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed))])
def test_modules_work_as_they_are(build):
    layers = [build(seed) for seed in range(3)]
    back = parity.unstack(parity.stack(layers))
    assert_same(back, layers)
    assert type(back[2]) is type(layers[2])


def test_tied_weights_stay_tied():
    stacked = parity.stack([Block(0), Block(1)])
    assert all(block.tied is block.linear.kernel for block in [stacked, *parity.unstack(stacked)])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"w": np.ones((2, 3))}, "['w'] is float64[2, 3] in layer 2, but float64[2, 2] in layer 0"),
        ({"w": np.ones((2, 2), "f4")}, "['w'] is float32[2, 2] in layer 2"),
        ({"w": 1.0}, "['w'] is 1.0 in layer 2"),
        ({"b": None}, "['b'] is in layer 0, but not in layer 2"),
        ({"gain": np.ones(2)}, "['gain'] is in layer 2, but not in layer 0"),
        ({"act": "relu"}, "['act'] is 'relu' in layer 2"),
        ({"none": ()}, "['none'] is a tuple in layer 2"),
    ],
)
def test_a_misfit_is_named_by_leaf_and_layer(changes, message):
    with pytest.raises(ValueError) as caught:
        parity.stack([layer(0), layer(1), layer(2, **changes)])
    assert message in str(caught.value)


def test_a_static_field_that_differs_is_named():
    with pytest.raises(ValueError, match=r"\.eps is 0.1 in layer 1, but 1e-05 in layer 0"):
        parity.stack([eqx.nn.LayerNorm(2), eqx.nn.LayerNorm(2, eps=0.1)])
    with pytest.raises(ValueError, match=r"\.norm\.momentum is 0.5 in layer 1"):
        parity.stack([Block(0), Block(1, momentum=0.5)])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: parity.stack([]), "at least one layer"),
        (lambda: parity.stack(layer(0)), "list of layers, not a dict"),
        (lambda: parity.stack([layer(0)], axis=2), r"axis 2: \['b'\] is only int32\[2\]"),
        (lambda: parity.unstack(layer(0), axis=1), r"\['b'\] is int32\[2\], and has no axis 1"),
        (lambda: parity.unstack({"odd": np.ones(5)} | layer(0)), r"has 2 layers, but \['odd'\] has 5"),
        (lambda: parity.unstack({"act": jnp.tanh}), "holds no array"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_14_layers_in_two_groups_of_6_and_2_left_over():
    layers = [layer(seed) for seed in range(14)]

    def round_trip(left_over):
        groups = [parity.stack(layers[start : start + 6], axis=1) for start in (0, 6)]
        saved = {"groups": parity.stack(groups, axis=1), "rest": parity.stack(left_over, axis=1)}
        assert saved["groups"]["w"].shape == (2, 2, 6, 2)
        stacks = [*parity.unstack(saved["groups"], axis=1), saved["rest"]]
        return [one for stacked in stacks for one in parity.unstack(stacked, axis=1)]

    assert_same(round_trip(layers[12:]), layers)
    with pytest.raises(parity.Mismatch) as caught:
        assert_same(round_trip([layers[13], layers[13]]), layers)
    assert "[12]['w']" in str(caught.value) and "[13]" not in str(caught.value)


def test_a_second_layer_in_place_of_the_axis_is_refused():
    with pytest.raises(TypeError, match=r"Write stack\(\[first, second\]"):
        parity.stack(layer(0), layer(1))
    with pytest.raises(TypeError, match="axis, an integer, and not NoneType"):
        parity.unstack(layer(0), None)


def test_layers_stack_that_each_built_their_own_functions():
    class Layer(eqx.Module):
        weight: object
        activation: object
        gate: object = eqx.field(static=True)

    def layer(slope):
        return Layer(np.ones(2), functools.partial(jax.nn.elu, alpha=1), lambda x: x * slope)

    assert parity.stack([layer(1), layer(1)]).weight.shape == (2, 2)
    with pytest.raises(ValueError, match=r"\.gate is"):
        parity.stack([layer(1), layer(2)])


def test_dict_keys_need_no_order():
    assert parity.stack([{0: np.ones(2), "b": np.ones(2)}] * 3)[0].shape == (3, 2)
