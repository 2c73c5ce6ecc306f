"""A ridge regression layer and its gradients: autodiff through a solve, against an adjoint by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

PENALTY = 0.5
OPTIONS = {"grad": True}


def reference(features, targets):
    normal = features.T @ features + PENALTY * jnp.eye(features.shape[1])
    return jnp.linalg.solve(normal, features.T @ targets)


@jax.custom_vjp
def candidate(features, targets):
    return forward(features, targets)[0]


def forward(features, targets):
    gram = jnp.einsum("ni,nj->ij", features, features)
    root = jnp.linalg.cholesky(gram.at[jnp.diag_indices(len(gram))].add(PENALTY))
    weights = cho_solve((root, True), jnp.einsum("ni,nk->ik", features, targets))
    return weights, (features, targets, root, weights)


def backward(saved, cotangent):
    features, targets, factor, weights = saved
    adjoint = cho_solve((factor, True), cotangent)
    residual = targets - features @ weights
    pulled = features @ adjoint
    return residual @ adjoint.T - pulled @ weights.T, pulled


candidate.defvjp(forward, backward)


def arguments():
    rng = np.random.default_rng(2)
    return rng.normal(size=(14, 5)), rng.normal(size=(14, 3))
