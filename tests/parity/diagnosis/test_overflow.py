"""An infinity or NaN in a failing output is traced to the line that first makes it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity

X = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
CAUSAL = np.tril(np.ones((16, 16), bool))


def blamed(candidate, reference, *args, **options):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(candidate, reference, *args, **options)
    divergence = caught.value.report.divergence
    assert divergence.candidate and "# here" in divergence.candidate.text, divergence
    return divergence


def decay(gate, v):
    total = jnp.cumsum(gate)
    return jnp.exp(jnp.where(CAUSAL, total[:, None] - total, -jnp.inf)) @ v


def factored_decay(gate, v):
    total = jnp.cumsum(gate)
    falling = jnp.exp(total)
    rising = jnp.exp(-total)  # here
    return jnp.tril(falling[:, None] * rising) @ v


@pytest.mark.parametrize(
    "dtype, step", [("float32", 7), ("float32", 70), ("float16", 1), ("bfloat16", 7), ("bfloat16", 100)]
)
def test_a_factor_that_overflows_is_named(dtype, step):
    gate, v = jnp.asarray(X[0] / 8 - step, dtype), jnp.asarray(X, dtype)
    assert blamed(factored_decay, decay, gate, v).operation == "exp"


@pytest.mark.parametrize("options", [{"grad": True}, {"rtol": 1e-3}])
def test_it_is_named_under_jit_and_other_options(options):
    blamed(jax.jit(factored_decay), decay, X[0] - 7, X, **options)


MASKS = {
    "a literal": lambda x: jnp.where(CAUSAL, x, -jnp.inf),
    "a logarithm": lambda x: x + jnp.log(jnp.asarray(CAUSAL, x.dtype)),
    "an overflow": lambda x: x - jnp.exp(jnp.asarray(~CAUSAL, x.dtype) * 200) + 1,
}


@pytest.mark.parametrize("dtype, scale", [("float32", 50), ("float16", 6)])
@pytest.mark.parametrize("mask", MASKS)
def test_a_masks_infinity_is_innocent_even_in_the_operand_that_overflows(mask, dtype, scale):
    def candidate(x):
        scores = MASKS[mask](x)
        weights = jnp.exp(scores)  # here
        return weights / weights.sum(-1, keepdims=True)

    blamed(candidate, lambda x: jax.nn.softmax(MASKS[mask](x)), jnp.asarray(np.abs(X) * scale, dtype))


def test_an_earlier_overflow_in_elements_that_are_dropped_is_innocent():
    def candidate(x):
        early = jnp.exp(jnp.where(CAUSAL, x, 200.0))
        kept = early[:, :1]
        late = jnp.exp(kept * 50)  # here
        return jnp.log(late)

    blamed(candidate, lambda x: jnp.exp(x[:, :1]) * 50, X)


def test_an_overflow_in_a_loop_is_named():
    def candidate(x):
        def step(product, row):
            product = product * row  # here
            return product, None

        return jnp.log(lax.scan(step, jnp.ones(16), x)[0])

    blamed(candidate, lambda x: jnp.log(x).sum(0), np.abs(X) * 1000 + 100)


def test_an_overflow_that_a_division_turns_to_zero_is_named():
    def candidate(x):
        squares = x * x  # here
        return x * lax.rsqrt(squares.mean(-1, keepdims=True))

    def reference(x):
        wide = x.astype("float32")
        return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True))).astype(x.dtype)

    blamed(candidate, reference, jnp.asarray(X * 200, "float16"))


def test_a_wrong_line_before_the_nan_keeps_the_blame_and_a_hint_names_the_other():
    def candidate(x):
        shifted = x * x - jnp.cbrt(x * x + 2)  # here
        return jnp.log(shifted)

    divergence = blamed(candidate, lambda x: jnp.log(jnp.cosh(x)), X)
    assert any(f":{divergence.line + 1}" in hint for hint in divergence.hints)
