"""The pins against outside witnesses, so that a fault in a piece that both implementations share shows."""

import jax
import pytest

from fixtures import forwards, transformers_logits
from param_decomp.decomposition.conversion import to_unstacked, unstack_target
from param_decomp.decomposition.stacked import frozen_output
from param_decomp.decomposition.unstacked import Unstacked

from . import witness


def unstacking(model, *others):
    """It works on the host, where nothing need be compiled."""
    return to_unstacked(jax.device_get(model)), *others


def in_numpy(compute, dtype):
    """A candidate that works in float64 and rounds once, at the end."""

    def candidate(*args):
        result = compute(*jax.device_get(args))
        return jax.tree.map(lambda array: array.astype(dtype), result)

    return candidate


@pytest.mark.slow
@pytest.mark.parametrize("dtype", forwards.DTYPES)
def test_the_numpy_witness_holds_every_forward_pin(dtype):
    def logits(model, tokens, masks=()):
        return witness.forward(model, tokens, masks)[0]

    def inputs_and_deltas(model, tokens):
        _, inputs = witness.forward(model, tokens, {})
        return {"site_inputs": inputs, "weight_deltas": witness.weight_deltas(model)}

    forwards.site_inputs_and_weight_deltas.check(
        in_numpy(inputs_and_deltas, dtype), convert=unstacking, dtype=dtype
    )
    for pin in (forwards.clean_output, forwards.masked_all_live, forwards.masked_routed_subset):
        pin.check(in_numpy(logits, dtype), convert=unstacking, dtype=dtype)


@pytest.mark.parametrize(
    "clean_output, convert",
    [
        (frozen_output, None),
        (Unstacked.clean_output, lambda target, tokens: (Unstacked(unstack_target(target), {}), tokens)),
    ],
    ids=["stacked", "unstacked"],
)
def test_the_clean_output_matches_transformers_with_llama_3_scaling(clean_output, convert):
    transformers_logits.tiny_llama3.check(jax.jit(clean_output), convert=convert)
