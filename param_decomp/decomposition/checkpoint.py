"""Loads a Llama-family Hugging Face checkpoint, by name or from a folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
import tokenizers
from jax import Array
from jax.typing import DTypeLike

from .config import Config, ConfigError, parse_config
from .sites import KINDS, matrix_shape, site_name
from .target import Layer, Target

Source = str | os.PathLike[str]
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class CheckpointError(ValueError):
    """A checkpoint cannot be found or read, or does not match its own config."""


def load_target(source: Source, dtype: DTypeLike = jnp.float32) -> Target[tuple[Layer, ...]]:
    """The frozen target in `dtype`, unstacked. `conversion.stack_target` gives the other layout."""
    # The config comes first, so that a model we would refuse is never downloaded.
    config_file = _fetch(source, "config.json") / "config.json"
    try:
        config = parse_config(_read_json(config_file))
    except ConfigError as error:
        raise ConfigError(f"{config_file}: {error}") from None
    folder = _fetch(source, _INDEX, "model*.safetensors")
    tensors = {name: tensor for file in _shards(folder) for name, tensor in _read_tensors(file)}

    def take(name: str, *shape: int, transpose: bool = False) -> Array:
        if name not in tensors:
            raise CheckpointError(f"{folder} has no tensor {name}, which its config.json calls for.")
        tensor = tensors.pop(name)
        if tensor.shape != shape:
            raise CheckpointError(
                f"{folder}: {name} has shape {tensor.shape}, but config.json gives {shape}."
            )
        return jnp.asarray(np.asarray(tensor.T if transpose else tensor, dtype, order="C"))

    def layer(index: int) -> Layer:
        # PyTorch keeps a linear layer's matrix as [d_out, d_in].
        return Layer(
            attention_norm=take(f"model.layers.{index}.input_layernorm.weight", config.hidden_size),
            mlp_norm=take(f"model.layers.{index}.post_attention_layernorm.weight", config.hidden_size),
            matrices={
                kind: take(f"model.{site_name(index, kind)}.weight", *shape[::-1], transpose=True)
                for kind, shape in ((kind, matrix_shape(config, kind)) for kind in KINDS)
            },
        )

    _drop_redundant(tensors, config, folder)
    table = (config.vocab_size, config.hidden_size)
    target = Target(
        config=config,
        embedding=take(_EMBEDDING, *table),
        layers=tuple(layer(index) for index in range(config.num_hidden_layers)),
        final_norm=take("model.norm.weight", config.hidden_size),
        head=None if config.tie_word_embeddings else take(_HEAD, *table),
    )
    if tensors:
        raise CheckpointError(
            f"{folder} holds {len(tensors)} tensors that its config.json has no place for, such as "
            f"{min(tensors)}. Leaving them out would give another model."
        )
    return target


def tokenize(source: Source, text: str) -> Array:
    """`text` as the checkpoint's own tokens: [1, T]."""
    file = _fetch(source, "tokenizer.json") / "tokenizer.json"
    content = json.dumps(_read_json(file))
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # The library raises nothing more specific.
        raise CheckpointError(f"{file} does not describe a tokenizer: {error}") from None
    # From tokenizers 1.0 on, only a compiled tokenizer encodes.
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return jnp.asarray([list(encoder.encode(text).ids)], jnp.int32)


def _fetch(source: Source, *patterns: str) -> Path:
    """A folder that holds the files of `source` that match."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise CheckpointError(f"{source} is not a folder. Give the folder that holds config.json.")
    try:
        return Path(huggingface_hub.snapshot_download(source, allow_patterns=list(patterns)))
    except Exception as error:  # What is raised depends on the HTTP client that the library's version uses.
        raise CheckpointError(
            f"{source} is not a folder, and could not be fetched from Hugging Face: {error}"
        ) from None


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise CheckpointError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{file} must hold a JSON object.")
    return content


def _shards(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).exists():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).exists():
        raise CheckpointError(
            f"{folder} has neither {_WEIGHTS} nor {_INDEX}. Pickled weights (.bin) are never loaded: "
            "save the model again with `save_pretrained`."
        )
    files = _read_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(f, str) and Path(f).name == f for f in files.values()
    ):
        raise CheckpointError(f"{folder / _INDEX} must have a weight_map from tensors to files beside it.")
    return [folder / name for name in sorted(set(files.values()))]


def _read_tensors(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            for name in opened.keys():  # noqa: SIM118 (it cannot be iterated)
                if (stored := opened.get_slice(name).get_dtype()) not in ("BF16", "F16", "F32", "F64"):
                    raise CheckpointError(f"{file}: {name} is {stored}. Use weights that are not quantised.")
                yield name, opened.get_tensor(name)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read {file}: {error}. Download it again, with `git lfs pull` if it came from a clone."
        ) from None


def _drop_redundant(tensors: dict[str, np.ndarray], config: Config, folder: Path) -> None:
    """Older checkpoints store RoPE's frequencies, and some store a tied head a second time."""
    for name in [name for name in tensors if name.endswith(".rotary_emb.inv_freq")]:
        del tensors[name]
    if config.tie_word_embeddings and _HEAD in tensors:
        head = tensors.pop(_HEAD)
        if not np.array_equal(head, tensors.setdefault(_EMBEDDING, head)):
            raise CheckpointError(
                f"{folder}: tie_word_embeddings is true, but {_HEAD} differs from {_EMBEDDING}. "
                "Set it to false in config.json to use both."
            )
