import concurrent.futures
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.training.compiles import Compilations

X = np.arange(3, dtype=np.float32)


def new_function():
    def triple(x):
        return 3 * x

    return jax.jit(triple)


def test_a_stalled_warm_call_passes_and_a_retracing_one_fails_on_its_count():
    triple, calls = new_function(), itertools.count()
    triple(X)
    with parity.max_compiles(0):
        timing = parity.time_dispatch(lambda x: (time.sleep(0.2 * (next(calls) == 2)), triple(x)), X)
    assert (timing.compile, timing.recompiles) == (0, 0)

    with pytest.raises(parity.DispatchError) as caught, parity.max_compiles(1):
        timing = parity.time_dispatch(lambda x: new_function()(x), X, repeats=2)
    assert "3 compilations, where at most 1 is allowed" in str(caught.value)
    assert f"3 x jit(triple) at {__file__}:" in str(caught.value)
    assert timing.recompiles == 2
    assert "2 compilations in warm calls" in str(timing)


def test_contexts_nest_and_count_every_thread():
    with pytest.raises(parity.DispatchError, match="2 compilations"), parity.max_compiles(1):  # noqa: PT012
        with parity.max_compiles(1):
            new_function()(X)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(new_function(), X).result()


def test_a_compilation_under_vmap_and_grad_counts():
    with pytest.raises(parity.DispatchError, match="triple"), parity.max_compiles(0):
        jax.vmap(jax.grad(new_function()))(X)


def test_our_own_copies_do_not_count():
    keys, step = jax.random.split(jax.random.key(0), 11), jax.jit(lambda keys, x: (keys[::-1], x))
    with parity.max_compiles(1):
        parity.rollout(step, keys, [X, X])


def test_counting_survives_cleared_listeners():
    with parity.max_compiles(0):
        pass
    jax.monitoring.clear_event_listeners()
    with pytest.raises(parity.DispatchError, match="1 compilation,"), parity.max_compiles(0):
        new_function()(X)


def test_an_error_in_the_block_is_not_masked():
    with pytest.raises(IndexError), parity.max_compiles(0):
        [new_function()(X)][1]


@pytest.mark.parametrize("n", [-1, 1.5, None, True])
def test_a_bad_limit_is_refused(n):
    with pytest.raises(ValueError, match="number of compilations"), parity.max_compiles(n):
        pass


def test_nested_stages_count_once():
    assert Compilations(spans=[(1, 2), (0, 4), (3, 5), (7, 8)]).seconds == 6


def test_compile_dispatch_and_completion_are_apart(monkeypatch):
    """On a clock that moves only where this test says."""
    now, x, pending = [0.0], jnp.arange(3.0), jnp.ones(3)
    monkeypatch.setattr("param_decomp.parity.training.dispatch.time", Clock(now))
    costs = iter([100, 1, 50, 2])

    def call(x):
        now[0] += next(costs)
        return pending

    def block_until_ready(array):
        if array is pending:
            now[0] += 10
        return array

    monkeypatch.setattr(type(pending), "block_until_ready", block_until_ready)
    timing = parity.time_dispatch(call, x, repeats=3)
    assert (timing.dispatch, timing.completion) == (2, 12)
    assert str(timing) == "compile 0.00 ms, dispatch 2,000.00 ms, completion 12,000.00 ms"


class Clock:
    def __init__(self, now):
        self.perf_counter = lambda: now[0]


def test_timing_finishes_each_call_and_spares_its_arguments():
    x, results = jnp.ones((200, 200)), []
    step = jax.jit(lambda x: x @ x, donate_argnums=0)
    timing = parity.time_dispatch(lambda x: results.append(step(x)) or results[-1], x)
    assert timing.compile > 0 and 0 < timing.dispatch <= timing.completion
    assert len(results) == 6 and all(result.is_ready() for result in results)
    assert not x.is_deleted()


def test_bad_repeats_are_refused():
    with pytest.raises(ValueError, match="repeats"):
        parity.time_dispatch(abs, 1, repeats=0)
