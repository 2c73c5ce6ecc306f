"""Whatever raises a verdict has entered it in the ledger, even if the check could not be made."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.reports import ledger
from param_decomp.parity.reports.findings import Kind

X = jnp.linspace(1, 2, 8)
CALLS = itertools.count()


def with_hidden_state(x):
    return np.asarray(x) * next(CALLS)


def unlike_its_trace(x):
    return x * (1.5 if isinstance(x, jax.core.Tracer) else 2.5)


def deleted(x):
    x.delete()
    return x


CHECKS = {
    "hidden state": (lambda: parity.assert_parity(jnp.sin, with_hidden_state, X), Kind.NOT_REPEATABLE),
    "its operations": (
        lambda: parity.assert_parity(jnp.sin, unlike_its_trace, X),
        Kind.DISAGREES_WITH_OPERATIONS,
    ),
    "measure": (lambda: parity.measure(unlike_its_trace, X), Kind.DISAGREES_WITH_OPERATIONS),
    "locate": (lambda: parity.locate(jnp.sin, with_hidden_state, X), Kind.NOT_REPEATABLE),
    "unreadable": (lambda: parity.assert_parity(jnp.sin, deleted, X), Kind.UNREADABLE),
    "variants": (lambda: parity.assert_variants(deleted, X), Kind.UNREADABLE),
    "empty mask": (lambda: parity.assert_parity(jnp.sin, jnp.sin, X, where=X < 0), Kind.EMPTY_MASK),
    "a difference": (lambda: parity.assert_parity(jnp.sin, jnp.cos, X), Kind.VALUES_DIFFER),
}


@pytest.mark.parametrize("name", CHECKS)
def test_a_raised_verdict_is_in_the_ledger_once(name, without_diagnosis):
    run, kind = CHECKS[name]
    with ledger.open_ledger() as book, pytest.raises((parity.Mismatch, parity.Inconclusive)) as caught:
        run()
    (check,) = book.drain()
    report = caught.value.report
    assert kind in report.kinds and (check.verdict, check.count, check.report.text) == (
        report.verdict,
        1,
        str(report),
    )
