"""The four checkpoints: how PyTorch runs each, on which inputs, and where its port is."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import torch
import transformers

from param_decomp import parity

ROOT = Path(__file__).parents[2]
TEXTS = ["Floating-point addition is not associative, so two programs rarely agree.", "How far apart?"]
# One token in this many of a vocabulary.
STRIDE = 64


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`build` takes a function that imports the port's modules, and the saved model's folder and dtype."""

    source: str
    model_class: str
    cut: dict  # What to change in the config, for a model of two layers.
    call: Callable
    inputs: Callable
    folder: Path  # Of the port's source.
    build: Callable

    def model(self, dtype, is_cut):
        kind = getattr(transformers, self.model_class)
        return kind.from_pretrained(self.source, dtype=getattr(torch, dtype), **(self.cut if is_cut else {}))


def tokens(source, texts):
    encoded = transformers.AutoTokenizer.from_pretrained(source)(texts, padding=len(texts) > 1)
    return np.array(encoded["input_ids"]), np.array(encoded["attention_mask"])


def images(source, dtype):
    """Smooth random pictures. They are not square, as a photograph is not."""
    coarse = np.random.default_rng(0).normal(size=(1, 3, 8, 12))
    fine = np.random.default_rng(1).normal(size=(1, 3, 64, 96))
    return (jnp.asarray(coarse.repeat(8, 2).repeat(8, 3) + 0.3 * fine, dtype),)


def example(name, stride=1):
    def build(module, folder, dtype):
        port = module(name)
        params = port.load(parity.load(folder / "model.safetensors"))
        return lambda *inputs: port.forward(params, *inputs)[..., ::stride]

    return build


def our_llama(module, folder, dtype):
    target = module("conversion").stack_target(module("checkpoint").load_target(folder, dtype))
    return lambda ids: module("stacked").frozen_output(target, ids)[..., ::STRIDE]


def logits(model, ids):
    return model(ids).logits[..., ::STRIDE]


CHECKPOINTS = {
    "minilm": Checkpoint(
        "sentence-transformers/all-MiniLM-L6-v2",
        "AutoModel",
        {"num_hidden_layers": 2},
        lambda model, ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state,
        lambda source, dtype: tokens(source, TEXTS),
        ROOT / "examples/ports",
        example("minilm"),
    ),
    "gpt2": Checkpoint(
        "openai-community/gpt2",
        "AutoModelForCausalLM",
        {"n_layer": 2},
        logits,
        lambda source, dtype: tokens(source, TEXTS[:1])[:1],
        ROOT / "examples/ports",
        example("gpt2", STRIDE),
    ),
    "resnet": Checkpoint(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        {"depths": [3, 1, 1, 1]},
        lambda model, pixels: model(pixels).logits,
        images,
        ROOT / "examples/ports",
        example("resnet"),
    ),
    "smollm2": Checkpoint(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "AutoModelForCausalLM",
        {"num_hidden_layers": 2},
        logits,
        lambda source, dtype: tokens(source, TEXTS[:1])[:1],
        ROOT / "param_decomp/decomposition",
        our_llama,
    ),
}
