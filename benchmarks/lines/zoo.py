"""Bugs in the Flax models of transformers 4.57.1, whose PyTorch twins are the references."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs

from param_decomp import parity

from .models import IMAGE_SIZE, MODELS, VOCABULARY, Model
from .planting import Pair, edit_line, import_copy

# transformers 5 has no Flax models, so this release is installed apart from the environment's own.
VERSION = "4.57.1"
_PACKAGES = (f"transformers=={VERSION}", "tokenizers==0.22.1", "huggingface_hub==0.36.0")


@dataclass(frozen=True)
class ZooBug:
    """An edit of `modeling_flax_<program>.py`, where `old` occurs once in that line."""

    kind: ClassVar[str] = "zoo"
    program: str
    name: str
    line: int
    old: str
    new: str

    @property
    def pair_key(self) -> Hashable:
        """Equal for bugs that are planted in the same pair."""
        return self.program

    def pair(self, planted: bool = True) -> contextlib.AbstractContextManager[Pair]:
        model = MODELS[self.program]
        source = _flax_source(model)
        if planted:
            source = edit_line(source, self.line, self.old, self.new)
        return _pair(model, source, (self.line,))


@dataclass(frozen=True)
class RealBug:
    """A difference between the twins as released, which `model` shows. Its mend would edit `lines`."""

    kind: ClassVar[str] = "zoo"
    model: Model
    name: str
    lines: tuple[int, ...]

    @property
    def program(self) -> str:
        return self.model.folder

    @property
    def pair_key(self) -> Hashable:
        return self.program

    def pair(self, planted: bool = True) -> contextlib.AbstractContextManager[Pair]:
        model = self.model if planted else MODELS[self.program]
        return _pair(model, _flax_source(model), self.lines)


def install() -> Path:
    """The cache folder that holds the old transformers. The first call installs it."""
    cache = platformdirs.user_cache_path("param-decomp-parity-benchmarks", ensure_exists=True)
    folder = cache / f"transformers-{VERSION}"
    if not folder.exists():
        # The folder gets its name last, so that an interrupted install is not taken for a whole one.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            target = Path(scratch) / "packages"
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(target)]
            subprocess.run([*pip, *_PACKAGES], check=True)
            target.rename(folder)
    return folder


@functools.cache
def _import_transformers() -> ModuleType:
    sys.path.insert(0, str(install()))
    os.environ["USE_TF"] = "0"
    import transformers

    if transformers.__version__ != VERSION:
        raise RuntimeError(f"transformers {transformers.__version__} is already imported. Use a new process.")
    transformers.logging.set_verbosity_error()
    return transformers


def _flax_source(model: Model) -> str:
    file = install() / "transformers" / "models" / model.folder / f"modeling_flax_{model.folder}.py"
    # JAX has since renamed this keyword of `jnp.clip`.
    return file.read_text(encoding="utf-8").replace("a_max=", "max=")


@contextlib.contextmanager
def _pair(model: Model, source: str, lines: tuple[int, ...]) -> Iterator[Pair]:
    twin = _build_torch_model(model)

    def call(network: Callable[..., Any], *inputs: Any, **keywords: Any) -> dict[str, Any]:
        output = network(**dict(zip(model.inputs, inputs, strict=True)), **keywords)
        return {name: output[name] for name in model.outputs}

    with import_copy(f"transformers.models.{model.folder}.modeling_flax_{model.folder}", source) as module:
        network = getattr(module, f"Flax{model.class_name}")(twin.config, _do_init=False)
        params = _convert_weights(twin, network)

        def candidate(*inputs: jax.Array) -> dict[str, jax.Array]:
            return call(network, *inputs, params=params)

        inputs = _draw_inputs()
        arguments = tuple(jnp.asarray(inputs[name]) for name in model.inputs)
        yield Pair(candidate, parity.from_torch(twin, call), arguments, {}, Path(module.__file__), lines)


@functools.cache
def _build_torch_model(model: Model) -> Any:
    """The PyTorch model with every weight random, since a bias of 0 or a scale of 1 would hide bugs."""
    import torch

    model_class = getattr(_import_transformers(), model.class_name)
    config = model_class.config_class(**model.config, use_cache=False, attn_implementation="eager")
    torch.manual_seed(0)
    twin = model_class(config).eval()
    with torch.no_grad():
        for name, weight in twin.named_parameters():
            # A frozen weight is a table of sinusoids, which Flax computes for itself.
            if not weight.requires_grad:
                continue
            if weight.ndim > 1:
                weight.normal_(0, min(weight[0].numel(), 64) ** -0.5)
            else:
                weight.normal_(0 if name.endswith("bias") else 1, 0.2)
        for name, buffer in twin.named_buffers():
            if name.endswith(("running_mean", "final_logits_bias")):
                buffer.normal_(0, 0.2)
            elif name.endswith("running_var"):
                buffer.uniform_(0.5, 1.5)
    return twin


def _convert_weights(twin: Any, network: Any) -> dict[str, Any]:
    """The PyTorch model's weights as the Flax model's `params`."""
    from flax.traverse_util import flatten_dict, unflatten_dict
    from transformers.modeling_flax_pytorch_utils import rename_key_and_reshape_tensor

    # A model with batch norms has two collections, whose names are no part of a weight's name.
    start = 1 if "batch_stats" in network.params_shape_tree else 0
    paths = {path[start:]: path for path in flatten_dict(network.params_shape_tree)}
    weights = dict(
        rename_key_and_reshape_tensor(tuple(key.split(".")), value.numpy(), paths, network.base_model_prefix)
        for key, value in twin.state_dict().items()
    )
    return unflatten_dict({path: jnp.array(weights[name]) for name, path in paths.items()})


def _draw_inputs() -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    # The second row ends in three positions of padding. Ids below 3 are special in most models.
    mask = np.arange(10) < np.array([[10], [7]])
    return {
        "input_ids": np.where(mask, rng.integers(3, VOCABULARY, mask.shape), 1),
        "attention_mask": mask.astype(np.int32),
        "token_type_ids": rng.integers(0, 2, mask.shape),
        "decoder_input_ids": rng.integers(3, VOCABULARY, (2, 9)),
        "pixel_values": rng.normal(size=(2, 3, IMAGE_SIZE, IMAGE_SIZE)),
    }
