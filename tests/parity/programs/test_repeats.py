import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.engine.arithmetic import PLAIN
from param_decomp.parity.engine.compiled import CompiledRun
from tests.parity.engine.programs import program_of

X = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


def plain(a, b, c):
    for _ in range(11):
        a = jax.lax.sin(a * 0.9 + b * 0.1)
    return a, b * c + 1, (a - c).sum()


step = jax.jit(plain)


def chain(x, steps=4, step=step):
    a, b, losses = x[0], x[1], []
    for i in range(steps):
        a, b, loss = step(a, b, x[2] / (i + 2))
        losses.append(loss * 2)
    return a, b, losses


def crossed(x):
    a, b, seen = x[0], x[1], []
    for _ in range(3):
        b, a, _ = step(a, b, x[2])
        seen.append(a)
    return b, seen


def doubled(x):
    a = x[0]
    for _ in range(3):
        a = step(a, a, x[1])[0]
    return a


def interrupted(x):
    a, b, _ = step(*x)
    a, b, loss = step(a, b, x[2])
    a, b, _ = step(a, b, x[2] * loss)
    return step(a, b, x[2])


def reaching_back(x):
    first = step(*x)
    second = step(*first[:2], x[2])
    return step(*second[:2], first[0])


def with_a_ref(x):
    ref = jax.new_ref(x[2])
    a, b, loss = step(x[0], x[1], ref[...])
    ref[...] = x[2] * loss
    return step(a, b, ref[...])


@pytest.mark.parametrize(
    ("fn", "lengths"),
    [
        (chain, [4]),
        (crossed, [3]),
        (doubled, [3]),
        (interrupted, [2, 2]),
        (reaching_back, [2]),
        (with_a_ref, []),
        (lambda x: [step(*x), step(*x[::-1])], []),
        (jax.grad(lambda x: chain(x)[0].sum()), None),
    ],
)
def test_a_chain_of_calls_becomes_a_scan_that_gives_the_same(fn, lengths):
    traced = program_of(fn, jnp.array(X))
    if lengths is not None:
        assert [op.params["length"] for op in traced.block.ops if op.name == "scan"] == lengths
    assert all(op.name != "scan" for op in traced.unrolled.block.ops)
    parity.assert_close(CompiledRun(traced, PLAIN)(), jax.tree.leaves(fn(jnp.array(X))))


def test_a_longer_rollout_compiles_no_more_steps():
    def sines(steps):
        advance = jax.jit(lambda state, batch: (plain(*state, batch)[:2], batch.sum()), donate_argnums=0)
        run = lambda x, batches: parity.rollout(advance, (x[0], x[1]), batches)
        return sum(op.name == "sin" for op in program_of(run, X, [X[2]] * steps).block.walk())

    assert sines(2) == sines(20) == 11


def test_a_fault_in_one_of_the_calls_is_located_in_that_call():
    def candidate(x):
        calls = itertools.count()
        return chain(x, step=lambda a, b, c: step(a * 1.001 if next(calls) == 2 else a, b, c))

    divergence = parity.locate(candidate, chain, jnp.array(X))
    assert (divergence.operation, divergence.iteration) == ("mul", 2)
