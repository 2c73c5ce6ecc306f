"""Copying and donation on a device whose buffers have no address."""

import jax
import jax.numpy as jnp
import pytest

from param_decomp import parity
from param_decomp.parity.reports import ledger


@pytest.fixture(autouse=True)
def without_pointers(monkeypatch):
    def refuse(array):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: this buffer has no pointer")

    monkeypatch.setattr(type(jnp.ones(1)), "unsafe_buffer_pointer", refuse)


def test_an_array_at_two_leaves_is_still_copied_once():
    x = jnp.arange(3.0)
    a, b, c = parity.fresh([x, x, x + 1])
    assert a is b and a is not x and c.tolist() == [1, 2, 3]


def test_donation_is_judged_by_deletion_and_marked_as_weakened():
    step = jax.jit(lambda state: state + 1, donate_argnums=0)
    with ledger.open_ledger() as checks:
        parity.assert_donates(step, jnp.ones(3))
    assert "does not say where" in checks.drain()[0].weakened[0]
    with pytest.raises(parity.DonationError, match="does not reuse"):
        parity.assert_donates(jax.jit(lambda state: state + 1), jnp.ones(3))


def test_a_rollout_runs():
    step = jax.jit(lambda state, batch: (state + batch, batch), donate_argnums=0)
    assert parity.rollout(step, jnp.zeros(2), [jnp.ones(2)] * 3)[0].tolist() == [3, 3]
