"""A Kalman filter and its likelihood: a NumPy loop with inverses, against a scan with Cholesky solves."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve


def reference(model, readings):
    f, h, q, r = (np.asarray(model[name]) for name in "fhqr")
    mean, covariance = np.zeros(len(f), f.dtype), np.eye(len(f), dtype=f.dtype)
    means, total = [], 0
    for y in np.asarray(readings):
        mean, covariance = f @ mean, f @ covariance @ f.T + q
        error, spread = y - h @ mean, h @ covariance @ h.T + r
        gain = covariance @ h.T @ np.linalg.inv(spread)
        mean, covariance = mean + gain @ error, covariance - gain @ h @ covariance
        total -= (error @ np.linalg.inv(spread) @ error + np.log(np.linalg.det(2 * np.pi * spread))) / 2
        means.append(mean)
    return np.stack(means), total


def candidate(model, readings):
    move, observe = model["f"], model["h"]

    def step(belief, reading):
        prior = move @ belief[0]
        uncertainty = jnp.einsum("ij,jk,lk->il", move, belief[1], move) + model["q"]
        cross = observe @ uncertainty
        root = jnp.linalg.cholesky(cross @ observe.T + model["r"])
        innovation = reading - observe @ prior
        weights = cho_solve((root, True), cross).T
        posterior = prior + weights @ innovation
        log_determinant = 2 * jnp.log(jnp.diag(root)).sum()
        distance = innovation @ cho_solve((root, True), innovation)
        score = -0.5 * (distance + log_determinant + len(reading) * jnp.log(2 * jnp.pi))
        return (posterior, uncertainty - weights @ cross), (posterior, score)

    _, (track, scores) = jax.lax.scan(step, (jnp.zeros(len(move)), jnp.eye(len(move))), readings)
    return track, scores.sum()


def arguments():
    rng = np.random.default_rng(2)
    model = {
        "f": 0.8 * np.eye(4) + 0.15 * rng.normal(size=(4, 4)),
        "h": rng.normal(size=(2, 4)),
        "q": np.diag(rng.uniform(0.1, 0.3, 4)),
        "r": np.diag(rng.uniform(0.5, 1, 2)),
    }
    return model, rng.normal(size=(8, 2))
