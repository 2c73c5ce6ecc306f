import functools

import jax.numpy as jnp
import pytest

from param_decomp import parity

CHECKS = [parity.assert_nonblocking, parity.time_dispatch, parity.assert_donates, parity.rollout]


def yields(state, batches):
    yield float(state)


async def awaits(state, batches):
    return float(state)


@pytest.mark.parametrize("check", CHECKS)
def test_a_result_in_place_of_the_function_is_refused(check):
    with pytest.raises(TypeError, match=f"{check.__name__} takes a function first"):
        check(jnp.ones(2), jnp.ones(2), [1])


@pytest.mark.parametrize("fn", [yields, awaits, functools.partial(yields)])
def test_a_function_whose_body_would_not_run_does_not_pass_as_nonblocking(fn):
    with pytest.raises(TypeError, match="runs none of its body"):
        parity.assert_nonblocking(fn, jnp.ones(()), [1])
