"""A scalar's cotangent is not 1, and its gradients are still those of `jax.grad`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.programs.calls import Call, observe
from tests.parity.findings import fails_at

X = np.random.default_rng(0).normal(size=8).astype("float32")


def loss(x):
    return (x * x).sum()


def with_rule(backward):
    function = jax.custom_vjp(loss)
    function.defvjp(lambda x: (loss(x), x), lambda x, cotangent: (backward(x, cotangent),))
    return function


RULES = {
    "ignores it": lambda x, cotangent: 2 * x,
    "loses its sign": lambda x, cotangent: 2 * x * abs(cotangent),
    "divides by it": lambda x, cotangent: 2 * x / cotangent,
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rule", RULES)
def test_a_backward_rule_that_is_right_only_for_one_fails(rule, dtype):
    x, wrong = jnp.asarray(X, dtype), with_rule(RULES[rule])
    with fails_at("gradient") as caught:
        parity.assert_parity(wrong, loss, x, grad=True)
    assert rule in caught.value.report.divergence.candidate.text, caught.value
    parity.assert_parity(with_rule(lambda x, cotangent: 2 * x * cotangent), loss, x, grad=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_the_gradients_are_those_of_jax_grad_to_the_bit(dtype):
    function, x = lambda x: jnp.tanh(x * 0.3).sum() ** 2, jnp.asarray(X, dtype)
    gradient = observe(Call(function, (x,), grad=True))["grad", 0].value
    parity.assert_close(gradient, jax.grad(function)(x), rtol=0, atol=0)


def test_a_scalar_in_a_tree_whose_weight_happens_to_be_one_is_covered_too():
    weight = lambda key: observe(Call(lambda x: {key: x}, (np.float32(1),), grad=True))["grad", 0].value
    key = next(key for key in itertools.count() if weight(key) == 1)
    with fails_at("gradient"):
        wrong = with_rule(RULES["ignores it"])
        parity.assert_parity(lambda x: {key: wrong(x)}, lambda x: {key: loss(x)}, X, grad=True)


def test_it_holds_for_pytorch_on_either_side():
    torch = pytest.importorskip("torch")

    class Ignoring(torch.autograd.Function):
        forward = staticmethod(lambda context, x: (context.save_for_backward(x), loss(x))[1])
        backward = staticmethod(lambda context, cotangent: 2 * context.saved_tensors[0])

    parity.assert_parity(loss, parity.from_torch(loss), X, grad=True)
    for sides in (
        (with_rule(RULES["ignores it"]), parity.from_torch(loss)),
        (parity.from_torch(Ignoring.apply), loss),
    ):
        with fails_at("gradient"):
            parity.assert_parity(*sides, X, grad=True)
