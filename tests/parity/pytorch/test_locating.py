"""A failure against PyTorch names the port's line or the checkpoint's weight, live or by a pin."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from param_decomp import parity
from param_decomp.parity.checks.check import check
from param_decomp.parity.checks.explanation import trail_to_pin
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options

from . import tiny
from .tiny import IDS


@pytest.fixture(scope="module")
def measured():
    program = parity.from_torch(tiny.model())
    reference = Side(program, (IDS,), Options())
    standard = standard_of(reference)
    return (
        program.weights,
        reference,
        dataclasses.replace(standard, trail=trail_to_pin(standard, reference)[0]),
    )


@pytest.fixture(params=["live", "pinned"])
def divergence(request, measured):
    weights, reference, standard = measured

    def find(changes=lambda weights: {}, bug=None):
        port = functools.partial(tiny.forward, tiny.load(weights | changes(weights)), bug=bug)
        theirs = reference if request.param == "live" else None
        return check(Side(port, (IDS,), Options()), theirs, standard).divergence

    return find


def swapped(one, other):
    return lambda w: {one: w[other], other: w[one]}


@pytest.mark.sweep_after(1)
def test_the_ports_line_comes_first_and_then_pytorchs_module_line_and_layer(divergence):
    found = divergence(bug=1e-3)
    assert found.candidate.text.endswith("# epsilon") and (found.iteration, found.weight) == (0, None)
    first, _, second = str(found).partition("  the reference there: ")
    assert f"tiny.py:{found.line}" in first
    assert second.startswith("layers.0.norm at tests/parity/pytorch/tiny.py:")
    assert "in PyTorch's native_layer_norm, layer 0)\n      h = self.norm(x)" in second


@pytest.mark.slow
@pytest.mark.sweep_after(2)
@pytest.mark.parametrize(
    "changes, fix",
    [
        (lambda w: {"layers.1.out.weight": w["layers.1.out.weight"].T}, "layers.1.out.weight transposed"),
        (lambda w: {"layers.0.v.weight": w["layers.0.v.weight"].T}, "layers.0.v.weight transposed"),
        (
            swapped("layers.0.out.weight", "layers.0.up.weight"),
            "layers.0.up.weight and layers.0.out.weight swapped",
        ),
        (
            swapped("layers.0.q.weight", "layers.0.k.weight"),
            "layers.0.[qk].weight and layers.0.[qk].weight swapped",
        ),
    ],
)
def test_a_misplaced_weight_is_put_right(divergence, changes, fix):
    found = divergence(changes)
    assert found.confirmed and re.match(f"with {fix} at", found.fix), found
    assert found.weight in found.fix


@pytest.mark.slow
@pytest.mark.sweep_after(1)
@pytest.mark.parametrize(
    "weight, value",
    [
        ("layers.1.up.weight", lambda w: w["layers.0.up.weight"]),
        ("layers.0.out.bias", lambda w: np.zeros(16, "f4")),
    ],
)
def test_a_weight_that_is_not_loaded_is_named(divergence, weight, value, request):
    found = divergence(lambda w: {weight: value(w)})
    assert found.weight == weight, found
    # A pin holds hashes of the weights, and so has none to try.
    if request.node.callspec.params["divergence"] == "live":
        assert found.fix.startswith(f"with the checkpoint's {weight} loaded")
    else:
        assert f"the reference reads {weight} there, and the candidate never reads its values" in str(found)


def test_parts_of_a_fused_matrix_in_another_order_are_named():
    def attend(model, x):
        q, k, v = model(x).chunk(3, -1)
        return (q @ k.T).softmax(-1) @ v

    torch.manual_seed(0)
    reference = parity.from_torch(torch.nn.Linear(16, 48, bias=False), attend)

    def port(x):
        k, q, v = jnp.split(x @ reference.weights["weight"].T, 3, -1)
        return jax.nn.softmax(q @ k.T) @ v

    found = parity.locate(port, reference, np.random.default_rng(0).normal(size=(6, 16)).astype("f4"))
    assert "results 0 and 1 of split exchanged" in found.fix and "jnp.split" in found.candidate.text
