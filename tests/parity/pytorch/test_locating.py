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


def test_the_ports_line_comes_first_and_then_pytorchs_module_line_and_layer(divergence):
    found = divergence(bug=1e-3)
    assert found.candidate.text.endswith("# epsilon") and (found.iteration, found.weight) == (0, None)
    first, _, second = str(found).partition("  reference  ")
    assert f"tiny.py:{found.line}" in first
    assert second.startswith("layers.0.norm at tests/parity/pytorch/tiny.py:")
    assert "in PyTorch's native_layer_norm, layer 0)\n      h = self.norm(x)" in second


@pytest.mark.parametrize(
    "changes, sentence",
    [
        (
            lambda w: {"layers.1.out.weight": w["layers.1.out.weight"].T},
            "layers.1.out.weight is used transposed",
        ),
        (lambda w: {"layers.0.v.weight": w["layers.0.v.weight"].T}, "layers.0.v.weight is used transposed"),
        (
            lambda w: {"layers.1.up.weight": w["layers.0.up.weight"]},
            "layers.1.up.weight is taken from the wrong layer: the port uses layers.0.up.weight",
        ),
        (
            lambda w: {"layers.1.out.weight": w["layers.1.out.weight"] * 1.5},
            "layers.1.out.weight is never loaded",
        ),
        (lambda w: {"layers.0.out.bias": np.zeros(16, "f4")}, "layers.0.out.bias is never used by the port"),
        (
            swapped("layers.0.out.weight", "layers.0.up.weight"),
            "layers.0.out.weight and layers.0.up.weight are swapped",
        ),
        (
            swapped("layers.1.gate.weight", "layers.1.up.weight"),
            "layers.1.gate.weight and layers.1.up.weight are swapped",
        ),
        (
            swapped("layers.0.q.weight", "layers.0.k.weight"),
            r"layers.0.[qk].weight and layers.0.[qk].weight are swapped",
        ),
    ],
)
def test_a_wrong_weight_is_named(divergence, changes, sentence):

    found = divergence(changes)
    assert re.match(f"The weight {sentence}", str(found)), found
    assert re.match(sentence.split()[0], found.weight)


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
    assert "The weight weight has two parts that are swapped" in str(found)
    assert "q @ k.T" in found.candidate.text
