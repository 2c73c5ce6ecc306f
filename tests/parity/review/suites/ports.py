"""A suite with PyTorch on the other side."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from model import X, norm, port
from numpy.testing import assert_allclose
from torch import nn


def mlp(approximate):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.GELU(approximate), nn.Linear(32, 16, bias=False))
    return model, [jnp.asarray(weight.detach().numpy()) for weight in model.parameters()]


def test_the_wrong_gelu():
    model, weights = mlp("none")
    assert_allclose(port(*weights, X), model(torch.from_numpy(X)).detach().numpy(), atol=0.1)  # differs


def test_the_right_gelu():
    model, weights = mlp("tanh")
    output, expected = port(*weights, X), model(torch.from_numpy(X))
    torch.testing.assert_close(torch.tensor(np.asarray(output)), expected)  # sound
    assert jnp.allclose(output, jnp.asarray(expected.detach().numpy()), atol=0.01)  # loose
    expected.square().sum().backward()
    gradient = jax.jit(jax.grad(lambda up: jnp.square(port(up, weights[1], X)).sum()))(weights[0])
    assert_allclose(gradient, model[0].weight.grad, atol=1e-4)  # sound


def test_fails_by_its_epsilon():
    expected = nn.functional.layer_norm(torch.tensor(X / 100), (16,), eps=1e-6)
    torch.testing.assert_close(expected, torch.tensor(np.asarray(jax.jit(norm)(X / 100))))  # differs


def test_random_draws_are_as_they_were():
    torch.manual_seed(0)
    nn.functional.dropout(torch.ones(8))
    generator = torch.Generator().manual_seed(0)
    torch.empty(8).bernoulli_(0.5, generator=generator)
    assert torch.equal(torch.rand(2), torch.rand(2, generator=generator))
