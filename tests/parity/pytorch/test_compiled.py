"""Compiled models and higher-order operators, and what a check leaves of them in the user's process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from param_decomp import parity
from tests.parity.findings import fails_at

from .test_from_torch import X, dense, linear

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "error:.*global hooks")

HEADS = np.random.default_rng(0).normal(size=(1, 2, 6, 4)).astype(np.float32)


class Compiler:
    """A backend that counts its graphs and their runs, and multiplies their results by `factor`."""

    def __init__(self, factor=1):
        self.factor, self.graphs, self.runs = factor, [], []

    def backend(self):
        def compile_graph(graph, inputs):
            self.graphs.append(graph)
            return lambda *args: (self.runs.append(graph), [self.factor * y for y in graph(*args)])[1]

        return compile_graph


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    yield
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = linear().parameters()

    def forward(self, x):
        return x @ self.weight.T + self.bias


def compile_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


WAYS = {
    "module": torch.compile,
    "in place": lambda model, **options: (model.compile(**options), model)[1],
    "forward": compile_forward,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_is_followed_and_compiled_once(way):
    compiler = Compiler()
    reference = parity.from_torch(model := WAYS[way](Model(), backend=compiler.backend(), fullgraph=True))
    weights = jax.tree.map(lambda w: w + 1, reference.weights)
    assert not parity.assert_parity(dense, reference.apply, weights, X).weakened
    assert len(compiler.graphs) == 1
    compiler.runs.clear()
    model(torch.tensor(X))
    assert compiler.runs


@pytest.mark.parametrize("way", WAYS)
def test_what_the_compiler_gives_is_what_is_compared(way, without_diagnosis):
    broken = parity.from_torch(WAYS[way](Model(), backend=Compiler(1.01).backend()))
    with fails_at("output"):
        parity.assert_parity(broken, Model(), X)


def test_a_function_that_is_first_compiled_inside_a_check_stays_compiled():
    compiler, norm = Compiler(), nn.BatchNorm1d(6)
    backend, inner = compiler.backend(), lambda x: norm(x).sin()
    function = lambda x: torch.compile(inner, backend=backend, fullgraph=True)(x)
    port = lambda x: jnp.sin((x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5))
    assert not parity.assert_parity(port, parity.from_torch(function), X).weakened
    assert not norm.running_mean.any()
    compiler.runs.clear()
    function(torch.tensor(X))
    assert compiler.runs


@pytest.mark.slow
def test_a_compiled_backward_pass_can_be_asked_for_twice():
    model = torch.compile(nn.Sequential(linear(), nn.LayerNorm(6)), backend="aot_eager")
    model(torch.tensor(X, requires_grad=True)).sum().backward()
    pullback = jax.vjp(parity.from_torch(model), jnp.asarray(X))[1]
    np.testing.assert_array_equal(2 * pullback(jnp.asarray(X))[0], pullback(2 * jnp.asarray(X))[0])


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.sin(), (x,))


def loop(x):
    return while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x))[1]


def attend(q):
    return flex_attention(q, q, q, lambda score, b, h, i, j: score + 0.1 * (i - j))


def attention(q, is_causal=False):
    scores = q @ q.mT / 2 + 0.1 * (np.arange(6)[:, None] - np.arange(6))
    return jax.nn.softmax(jnp.where(np.tri(6) + (not is_causal), scores, -jnp.inf)) @ q


@pytest.mark.parametrize(
    "function, port",
    [
        (branch, lambda x: jnp.where(x.sum() > 0, jnp.exp(x), jnp.sin(x))),
        pytest.param(attend, attention, marks=pytest.mark.slow),
        pytest.param(loop, lambda x: jnp.sin(jnp.sin(x)), marks=pytest.mark.sweep),
    ],
)
def test_a_higher_order_operator_is_followed_and_works_afterwards(function, port):
    reference = parity.from_torch(function)
    assert not parity.assert_parity(port, reference, HEADS, grad=True).weakened
    np.testing.assert_array_equal(function(torch.tensor(HEADS)), reference(HEADS))


def test_compiled_flex_attention_may_have_trainable_inputs_on_a_cpu():
    torch.manual_seed(0)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 6, 6, "cpu")
    compiled = torch.compile(flex_attention, backend="eager")
    call = lambda m, x: compiled(q := m(x), q, q, lambda score, b, h, i, j: score + 0.1 * (i - j), mask)
    reference = parity.from_torch(nn.Linear(4, 4), call)
    port = lambda weights, x: attention(dense(weights, x), is_causal=True)
    assert not parity.assert_parity(port, reference.apply, reference.weights, HEADS).weakened
