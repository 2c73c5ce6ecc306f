"""A bidirectional LSTM: a loop with one matrix for each gate, against scans with fused gates."""

import jax
import jax.numpy as jnp
import numpy as np

WIDTH, FORGET_BIAS = 6, 1.0


def reference(params, x):
    def run(weights, times):
        h = c = jnp.zeros((x.shape[1], WIDTH))
        outputs = {}
        for t in times:
            i, f, g, o = (
                x[t] @ weights["input"][n] + h @ weights["hidden"][n] + weights["bias"][n] for n in range(4)
            )
            c = jax.nn.sigmoid(f + FORGET_BIAS) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            outputs[t] = h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return jnp.stack([outputs[t] for t in sorted(outputs)])

    times = range(len(x))
    return jnp.concatenate([run(params["ahead"], times), run(params["behind"], times[::-1])], -1)


def direction(weights, x, reverse):
    driven = jnp.einsum("tbi,gih->tgbh", x, weights["input"]) + weights["bias"][:, None]

    def step(state, drive):
        hidden, cell = state
        write, forget, proposal, read = drive + jnp.einsum("bi,gih->gbh", hidden, weights["hidden"])
        kept = cell * jax.nn.sigmoid(forget + FORGET_BIAS)
        new_cell = kept + jnp.tanh(proposal) * jax.nn.sigmoid(write)
        hidden = jnp.tanh(new_cell) * jax.nn.sigmoid(read)
        return (hidden, new_cell), hidden

    zeros = jnp.zeros((x.shape[1], WIDTH))
    return jax.lax.scan(step, (zeros, zeros), driven, reverse=reverse)[1]


def candidate(params, x):
    ahead = direction(params["ahead"], x, False)
    behind = direction(params["behind"], x, reverse=True)
    return jnp.concatenate([ahead, behind], axis=2)


def arguments():
    rng = np.random.default_rng(1)
    shapes = {"input": (4, 5, WIDTH), "hidden": (4, WIDTH, WIDTH), "bias": (4, WIDTH)}
    params = {
        side: {name: rng.normal(0, 0.4, shape) for name, shape in shapes.items()}
        for side in ("ahead", "behind")
    }
    return params, rng.normal(size=(4, 3, 5))
