"""Right values in the wrong places are put at the line that moved them, or at a reader with wrong axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from param_decomp import parity

TOKENS, GROUPS, SHARING, SIZE = 6, 2, 3, 6
rng = np.random.default_rng(0)
WIDTH = GROUPS * SHARING * SIZE
WEIGHTS = [jnp.asarray(rng.normal(size=(WIDTH, n)) / 6) for n in (WIDTH, GROUPS * SIZE, GROUPS * SIZE, WIDTH)]
X = jnp.asarray(rng.normal(size=(TOKENS, WIDTH)))


def heads_first(weights, x):
    q, k, v = ((x @ w).reshape(TOKENS, -1, SIZE).swapaxes(0, 1) for w in weights[:3])
    k, v = (jnp.repeat(each, SHARING, 0) for each in (k, v))
    return (jax.nn.softmax(q @ k.mT) @ v).swapaxes(0, 1).reshape(x.shape) @ weights[3]


def grouped(weights, x, bug=None):
    q, k, v = (x @ w for w in weights[:3])
    k, v = k.reshape(TOKENS, GROUPS, SIZE), v.reshape(TOKENS, GROUPS, SIZE)
    if bug == "split":
        q = q.reshape(GROUPS, SHARING, TOKENS, SIZE).transpose(2, 0, 1, 3)  # split
    elif bug == "groups":
        q = q.reshape(TOKENS, SHARING, GROUPS, SIZE).swapaxes(1, 2)  # groups
    else:
        q = q.reshape(TOKENS, GROUPS, SHARING, SIZE)
    scores = jnp.einsum("qgse,egk->gsqk" if bug == "axes" else "qgse,kge->gsqk", q, k)  # axes
    mixed = jnp.einsum("gsqk,kge->gsqe", jax.nn.softmax(scores), v)
    mixed = (mixed if bug == "merge" else mixed.transpose(2, 0, 1, 3)).reshape(x.shape)  # merge
    return mixed @ weights[3]


def located(bug):
    return parity.locate(functools.partial(grouped, bug=bug), heads_first, WEIGHTS, X)


def test_another_layout_is_no_fault():
    assert located(None) is None


@pytest.mark.parametrize("bug", ["split", "groups", "merge"])
def test_a_reshape_that_no_product_can_make_up_for_is_the_place(bug):
    found = located(bug)
    assert found.candidate.text.endswith(f"# {bug}") and found.confirmed, found


def test_a_product_along_the_wrong_axes_is_the_place():
    found = located("axes")
    assert found.candidate.text.endswith("# axes") and found.operation == "dot_general", found
