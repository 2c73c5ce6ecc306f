"""Every entry point refuses a tree that is nested too deeply, and says so."""

import functools

import jax.numpy as jnp
import pytest

from param_decomp import parity
from param_decomp.parity import strategies
from param_decomp.parity.comparison.trees import MAX_DEPTH

X = jnp.linspace(0.5, 2, 4)


def nest(depth, wrap=lambda inner: [inner]):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), X)


def first(tree):
    while not hasattr(tree, "shape"):
        tree = tree[0]
    return tree * 2


ENTRY_POINTS = {
    "assert_close": lambda tree: parity.assert_close(tree, tree),
    "compare": lambda tree: parity.compare(tree, tree),
    "where": lambda tree: parity.compare(X, X, where=tree),
    "assert_parity": lambda tree: parity.assert_parity(first, first, tree),
    "grad": lambda tree: parity.assert_parity(first, first, tree, grad=True),
    "output": lambda tree: parity.assert_parity(lambda x: tree, lambda x: tree, X),
    "assert_variants": lambda tree: parity.assert_variants(first, tree),
    "measure": lambda tree: parity.measure(first, tree),
    "Baseline.compare": lambda tree: parity.measure(first, X).compare(tree),
    "locate": lambda tree: parity.locate(first, first, tree),
    "Case": lambda tree: parity.Case(first, X, where=tree),
    "from_torch": lambda tree: parity.from_torch(first)(tree),
    "from_torch output": lambda tree: parity.from_torch(lambda: tree)(),
    "stack": lambda tree: parity.stack([tree, tree]),
    "unstack": parity.unstack,
    "layer_stacks": strategies.layer_stacks,
    "fresh": parity.fresh,
    "rollout": lambda tree: parity.rollout(lambda state, x: (state, x), tree, [X]),
    "rollout batch": lambda tree: parity.rollout(lambda state, x: (state, None), X, [tree]),
    "assert_donates": lambda tree: parity.assert_donates(first, tree),
    "assert_nonblocking": lambda tree: parity.assert_nonblocking(first, tree),
    "time_dispatch": lambda tree: parity.time_dispatch(first, tree),
    "assert_collectives_agree": lambda tree: parity.assert_collectives_agree(first, tree),
}


@pytest.mark.parametrize("wrap", [lambda inner: [inner], lambda inner: {0: inner}], ids=["list", "dict"])
@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_tree_900_deep_is_refused(name, wrap):
    if "torch" in name:
        pytest.importorskip("torch")
    with pytest.raises(ValueError, match=f"nested too deeply to walk .the limit is {MAX_DEPTH} levels"):
        ENTRY_POINTS[name](nest(900, wrap))


def test_a_function_that_holds_such_a_tree_cannot_be_sent_to_other_processes():
    with pytest.raises(TypeError, match="cannot be sent to another process.*deep"):
        parity.run_processes(functools.partial(first, nest(900)), 1, timeout=60)


@pytest.mark.parametrize("name", ["assert_close", "grad", "output", "assert_variants", "stack", "rollout"])
def test_a_tree_just_within_the_limit_is_checked(name):
    ENTRY_POINTS[name](nest(MAX_DEPTH - 2))
