"""From a public PyTorch checkpoint to a green pin. docs/porting.md walks through it.

`parity regen` needs the `torch` extra. The tests do not: they only download the checkpoint, 90 MB, once.
"""

import functools

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from ports import minilm

from param_decomp import parity

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@parity.pin
def encoder():
    import transformers

    model = transformers.AutoModel.from_pretrained(NAME)
    texts = ["Two correct programs rarely agree in the last bit.", "How far apart?"]
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True)
    reference = parity.from_torch(model, lambda model, ids, mask: model(ids, mask).last_hidden_state)
    return parity.Case(reference, np.array(batch["input_ids"]), np.array(batch["attention_mask"]))


@pytest.fixture(scope="module")
def params():
    return minilm.load(parity.load(hf_hub_download(NAME, "model.safetensors")))


def test_the_port_matches(params):
    encoder.check(functools.partial(minilm.forward, params))


def test_a_matrix_that_was_not_transposed_is_named(params):
    layers = list(params["layers"])
    layers[3] = layers[3] | {"out": layers[3]["out"] | {"kernel": layers[3]["out"]["kernel"].T}}
    with pytest.raises(parity.Mismatch, match="layer.3.attention.output.dense.weight is used transposed"):
        encoder.check(functools.partial(minilm.forward, params | {"layers": layers}))
