"""A distillation loss and its gradients: optax under autodiff, against a `custom_vjp` by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

TEMPERATURE = 2.0
OPTIONS = {"grad": True}


def reference(student, teacher, x):
    targets = jax.nn.softmax(jax.lax.stop_gradient(x @ teacher) / TEMPERATURE)
    predictions = jax.nn.log_softmax(jnp.tanh(x @ student["hidden"]) @ student["head"] / TEMPERATURE)
    return TEMPERATURE**2 * optax.losses.kl_divergence(predictions, targets).mean()


@jax.custom_vjp
def divergence(ours, theirs):
    return forward(ours, theirs)[0]


def forward(ours, theirs):
    log_q = jax.nn.log_softmax(ours / TEMPERATURE)
    log_p = jax.nn.log_softmax(theirs / TEMPERATURE)
    terms = jnp.exp(log_p) * (log_p - log_q)
    return terms.sum(-1), (log_p, log_q)


def backward(saved, cotangent):
    log_p, log_q = saved
    weight = cotangent[:, None] / TEMPERATURE
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    gap = log_p - log_q
    return weight * (q - p), weight * p * (gap - (p * gap).sum(-1, keepdims=True))


divergence.defvjp(forward, backward)


def candidate(student, teacher, x):
    features = jnp.tanh(jnp.einsum("bd,df->bf", x, student["hidden"]))
    logits = jnp.einsum("bf,fc->bc", features, student["head"])
    guide = jax.lax.stop_gradient(jnp.dot(x, teacher))
    losses = divergence(logits, guide)
    return losses.sum() * TEMPERATURE**2 / len(x)


def arguments():
    rng = np.random.default_rng(6)
    student = {"hidden": 0.4 * rng.normal(size=(8, 12)), "head": 0.6 * rng.normal(size=(12, 5))}
    return student, 0.7 * rng.normal(size=(8, 5)), rng.normal(size=(6, 8))
