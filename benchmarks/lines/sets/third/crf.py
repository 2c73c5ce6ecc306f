"""A linear-chain CRF loss and its gradients: a loop for each sequence, against a masked scan."""

import jax
import jax.numpy as jnp
import numpy as np

LENGTHS = (7, 4, 5)
OPTIONS = {"grad": True}


def reference(emissions, transitions, tags):
    total = 0
    for row, path, length in zip(emissions, tags, LENGTHS, strict=True):
        alpha, gold = row[0], row[0, path[0]]
        for t in range(1, length):
            alpha = jax.nn.logsumexp(alpha[:, None] + transitions, axis=0) + row[t]
            gold = gold + transitions[path[t - 1], path[t]] + row[t, path[t]]
        total = total + jax.nn.logsumexp(alpha) - gold
    return total / sum(LENGTHS)


def candidate(emissions, transitions, tags):
    def step(scores, inputs):
        emitted, live = inputs
        advanced = jax.nn.logsumexp(scores[:, :, None] + transitions[None], axis=1) + emitted
        return jnp.where(live[:, None], advanced, scores), None

    mask = jnp.arange(tags.shape[1]) < jnp.array(LENGTHS)[:, None]
    final, _ = jax.lax.scan(step, emissions[:, 0], (emissions.swapaxes(0, 1)[1:], mask.T[1:]))
    partition = jax.nn.logsumexp(final, axis=-1)
    unary = jnp.take_along_axis(emissions, tags[..., None], axis=-1)[..., 0] * mask
    binary = transitions[tags[:, :-1], tags[:, 1:]] * mask[:, 1:]
    losses = partition - unary.sum(1) - binary.sum(1)
    return losses.sum() / mask.sum()


def arguments():
    rng = np.random.default_rng(1)
    return rng.normal(size=(3, 7, 5)), rng.normal(size=(5, 5)), rng.integers(0, 5, (3, 7))
