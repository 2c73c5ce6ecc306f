"""An entropic transport plan: NumPy matrix scaling, against potentials in the log domain."""

import jax
import jax.numpy as jnp
import numpy as np

BLUR, ITERATIONS = 1.5, 5


def reference(sources, targets, supply, demand):
    sources, targets, supply, demand = map(np.asarray, (sources, targets, supply, demand))
    kernel = np.exp(-np.square(sources[:, None] - targets).sum(-1) / BLUR)
    v = np.ones_like(demand)
    for _ in range(ITERATIONS):
        u = supply / (kernel @ v)
        v = demand / (kernel.T @ u)
    return np.diag(u) @ kernel @ np.diag(v)


def candidate(sources, targets, supply, demand):
    lengths = jnp.sum(sources**2, 1)[:, None] + jnp.sum(targets**2, 1)
    affinity = (2 * sources @ targets.T - lengths) / BLUR

    def balance(_, potentials):
        rows = jnp.log(supply) - jax.nn.logsumexp(affinity + potentials[1], axis=1)
        columns = jnp.log(demand) - jax.nn.logsumexp(affinity + rows[:, None], axis=0)
        return rows, columns

    f, g = jax.lax.fori_loop(0, ITERATIONS, balance, (jnp.zeros_like(supply), jnp.zeros_like(demand)))
    return jnp.exp(affinity + f[:, None] + g[None, :])


def arguments():
    rng = np.random.default_rng(8)
    return *rng.normal(0, 0.7, (2, 8, 3)), *rng.dirichlet(np.full(8, 4.0), 2)
