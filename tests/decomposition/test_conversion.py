import dataclasses

import jax
import numpy as np
import pytest

from fixtures import tiny
from param_decomp.decomposition.conversion import NotStackable, stack_components, to_stacked
from param_decomp.decomposition.sites import Factors

Q1, Q2, Q3 = (f"layers.{layer}.self_attn.q_proj" for layer in (1, 2, 3))


def components(sizes):
    return tiny.draw_model(np.random.default_rng(0), sizes=sizes).components


def test_a_stack_starts_at_its_first_decomposed_layer_whatever_the_order_of_the_sites():
    sites = components({Q3: 2, Q2: 2})
    stacks = stack_components(sites)
    assert stacks.layers == range(2, 4)
    np.testing.assert_array_equal(stacks.kinds["q"].U, [sites[Q2].U, sites[Q3].U])


def test_layers_are_ordered_by_number_and_not_as_text():
    deep = dataclasses.replace(tiny.CONFIG, num_hidden_layers=11)
    sizes = {"layers.10.mlp.up_proj": 1, "layers.9.mlp.up_proj": 1}
    model = tiny.draw_model(np.random.default_rng(0), deep, sizes)
    assert list(jax.eval_shape(to_stacked, model).sizes) == list(model.sizes) == list(sizes)[::-1]


@pytest.mark.parametrize(
    "sizes, reason",
    [
        ({Q1: 2, Q3: 2}, f"every layer from 1 to 3, but these are missing: {Q2}\\."),
        ({Q1: 2, Q2: 2, "layers.2.mlp.up_proj": 2}, r"missing: layers.1.mlp.up_proj\."),
        ({Q1: 2, Q2: 3}, rf"{Q2}.V is float32\[16, 3\], but {Q1}.V is float32\[16, 2\]"),
    ],
    ids=["a gap", "other kinds in one layer", "two numbers of components"],
)
def test_what_cannot_be_stacked_is_refused_with_the_reason(sizes, reason):
    with pytest.raises(NotStackable, match=reason):
        stack_components(components(sizes))


def test_mixed_dtypes_are_refused_rather_than_promoted():
    sites = components({Q1: 2, Q2: 2})
    sites[Q2] = Factors(sites[Q2].V, sites[Q2].U.astype(np.float16))
    with pytest.raises(NotStackable, match=f"{Q2}.U is float16"):
        stack_components(sites)
