"""`.weights` and `.apply`: names, ties, hooks, and that the given weights are the ones used."""

import contextlib
import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from param_decomp import parity
from param_decomp.parity.files.entries import input_entries
from param_decomp.parity.pins.arguments import are_plain

from .test_from_torch import X, dense, linear

ZEROS = {"weight": jnp.zeros((6, 6)), "bias": jnp.zeros(6)}


class TestTied:
    @pytest.fixture
    def reference(self):
        model = nn.Sequential(linear(bias=False), linear(bias=False))
        model[1].weight = model[0].weight
        return parity.from_torch(model)

    def test_every_name_is_answered_wherever_the_weights_go(self, reference):
        weights = reference.weights
        moved = jax.tree.map(jnp.negative, weights), parity.fresh(weights), weights | {}, weights.copy()
        for each in (weights, *moved, copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))):
            assert list(each) == ["0.weight"] and "1.weight" in each and "2.weight" not in each
            assert each["1.weight"] is each.get("1.weight") is each["0.weight"]

    def test_a_port_may_read_either_name_and_gets_the_whole_gradient(self, reference):
        port = lambda w, x: x @ w["0.weight"].T @ w["1.weight"].T
        report = parity.assert_parity(port, reference.apply, reference.weights, X, grad=True)
        assert len(report.leaves) == 3 and not report.weakened

    def test_apply_takes_it_under_any_name(self, reference):
        zeros = ZEROS["weight"]
        both = {"0.weight": zeros, "1.weight": zeros + 0}
        for weights in ({"1.weight": zeros}, reference.weights | {"1.weight": zeros}, both):
            assert not reference.apply(weights, X).any()

    def test_two_values_for_it_are_refused(self, reference):
        with pytest.raises(ValueError, match="0.weight and 1.weight are one tied weight"):
            reference.apply(dict(reference.weights) | {"1.weight": ZEROS["weight"]}, X)

    def test_a_pin_of_them_still_needs_no_generator(self, reference):
        args = (reference.weights,)
        assert are_plain(args, input_entries(args))


def decorated(layer):
    layer.forward = torch.autocast("cpu", enabled=False)(layer.forward)


def through_a_lambda(layer):
    layer.forward = lambda x: F.linear(x, layer.weight, layer.bias)


def through_a_hook(layer):
    weight = layer.weight
    layer.register_forward_hook(lambda module, args, y: y + weight[0])


def through_a_view(layer):
    layer.views = [layer.weight.T, layer.weight.data[1]]
    layer.register_forward_hook(lambda module, args, y: y + args[0] @ module.views[0] + module.views[1])


@pytest.mark.parametrize("change", [decorated, through_a_lambda, through_a_hook, through_a_view])
def test_a_module_that_keeps_a_way_to_its_own_weights_gets_the_given_ones(change):
    change(layer := linear())
    program = parity.from_torch(layer)
    assert not program.apply(ZEROS, X).any()
    np.testing.assert_array_equal(program(X), layer(torch.tensor(X)).detach())


def test_any_other_way_to_the_original_weights_is_refused():
    layer, viewed = linear(), linear()
    viewed.bits = viewed.bias.detach().view(torch.int32)

    def hide_the_error(model, x):
        with contextlib.suppress(TypeError):
            return layer(x)
        return x

    for program in (
        parity.from_torch(layer, lambda model, x: model(x) + layer.bias),
        parity.from_torch(layer, lambda model, x: layer.forward(x)),
        parity.from_torch(layer, hide_the_error),
        parity.from_torch(viewed, lambda model, x: model(x) + model.bits),
    ):
        with pytest.raises(TypeError, match="reaches the original model's (weight|bias)"):
            program.apply(ZEROS, X)
    with pytest.raises(TypeError, match="A function has no weights"):
        parity.from_torch(lambda x: layer(x)).apply(ZEROS, X)


def test_the_original_may_be_asked_for_its_shapes():
    layer = linear()
    call = lambda model, x: model(x.to(layer.bias.dtype)) + torch.zeros_like(layer.bias)
    assert not parity.from_torch(layer, call).apply(ZEROS, X).any()


def with_hook(change):
    layer = linear()

    def hook(module, state, *_):
        entries = [change(*entry) for entry in state.items()]
        state.clear()
        state.update(entries)

    layer.register_state_dict_post_hook(hook)
    return parity.from_torch(layer)


@pytest.mark.parametrize("prefix", ["", "old."])
@pytest.mark.parametrize("method", ["detach", "clone"])
def test_a_state_dict_hook_may_copy_and_rename(prefix, method):
    reference = with_hook(lambda name, x: (prefix + name, getattr(x, method)()))
    found = jax.grad(lambda w: reference.apply(w, X).sum())({prefix + name: x for name, x in ZEROS.items()})
    expected = jax.grad(lambda w: dense(w, X).sum())(ZEROS)
    parity.assert_close(found, {prefix + name: x for name, x in expected.items()})


def test_a_state_dict_hook_that_computes_is_named_and_stops_only_apply():
    reference = with_hook(lambda name, x: (name, 2 * x))
    np.testing.assert_array_equal(reference(X), linear()(torch.tensor(X)).detach())
    with pytest.raises(TypeError, match="cannot replace weight: the model's state_dict computes it"):
        reference.apply(reference.weights, X)
