import importlib
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from param_decomp import parity
from param_decomp.parity import strategies

few = settings(max_examples=15)


@few
@given(st.data(), st.sampled_from(["float32", "bfloat16", "complex64"]))
def test_arrays_keep_to_their_shapes_and_away_from_zero(data, dtype):
    x = data.draw(strategies.arrays((), (2, 5), dtype=dtype))
    assert x.shape in [(), (2, 5)] and x.dtype == dtype
    assert np.all(np.abs(np.abs(np.asarray(x, complex)) - 1.125) <= 0.876)


@few
@given(strategies.matrices((3, 5), (4, 4), condition=2))
def test_matrices_are_well_conditioned(matrix):
    singular = np.linalg.svd(np.asarray(matrix, float), compute_uv=False)
    assert singular.min() > 0.499 and singular.max() < 1.001


@few
@given(strategies.layer_stacks(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), depths=[2]))
def test_layers_are_like_their_template_and_unlike_each_other(layers):
    weight = parity.stack(layers).layers[0].weight
    assert weight.shape == (2, 3, 2) and np.all(weight[0] != weight[1])
    assert layers[0].activation is jax.nn.relu


def apply(x, layer):
    return jnp.tanh(x @ layer["w"] + layer["b"]), None


@pytest.mark.slow
def test_the_defaults_fit_each_other_and_find_the_smallest_stack_that_shows_a_bug():
    scan = jax.jit(
        lambda layers, x, reverse: jax.lax.scan(apply, x, layers, reverse=reverse)[0], static_argnums=2
    )

    def order_matters(drawn):
        stacked, x = parity.stack(drawn[0]), drawn[1]
        return not np.allclose(scan(stacked, x, False), scan(stacked, x, True))

    layers, x = find(st.tuples(strategies.layer_stacks(), strategies.arrays()), order_matters)
    assert (len(layers), x.shape) == (2, (1, 8))


@pytest.mark.parametrize(
    "call",
    [
        lambda: strategies.arrays(dtype=int),
        lambda: strategies.arrays(3, 4),
        lambda: strategies.matrices((3,)),
        lambda: strategies.matrices(condition=0.5),
        lambda: strategies.layer_stacks(depths=[0]),
    ],
)
def test_bad_options_are_refused(call):
    with pytest.raises(ValueError, match="must|takes"):
        call()


def test_without_hypothesis_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.delitem(sys.modules, strategies.__name__)
    with pytest.raises(ImportError, match=r"param-decomp-parity\[hypothesis\]"):
        importlib.import_module(strategies.__name__)
