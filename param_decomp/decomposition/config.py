"""The target's constants, and how to read them from a Hugging Face `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any


class ConfigError(ValueError):
    """A config is malformed, or asks for something that the target does not implement."""


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Llama 3's stretching of the long wavelengths. The fields are named as in `config.json`."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def __post_init__(self) -> None:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ConfigError(
                f"high_freq_factor ({self.high_freq_factor}) must exceed "
                f"low_freq_factor ({self.low_freq_factor})."
            )


@dataclasses.dataclass(frozen=True)
class Config:
    """A Llama-family decoder. The fields are named as in `config.json`."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ConfigError(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})."
            )
        if self.head_dim % 2:
            raise ConfigError(f"head_dim ({self.head_dim}) must be even: RoPE rotates pairs.")


# Settings that change the mathematics, each with the values that we implement. Absent means the first.
_IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "model_type": ("llama", "mistral"),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False, None),
    "mlp_bias": (False, None),
    "is_causal": (True,),
    "sliding_window": (None,),
    "per_layer_config": (None, {}),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "quantization_config": (None,),
    "tie_word_embeddings": (False, True),
}
# What `transformers` assumes where a file is silent.
_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0, "max_position_embeddings": 2048}
_MISTRAL_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_CONTEXT = "original_max_position_embeddings"


def parse_config(file: Mapping[str, Any]) -> Config:
    """The config that a parsed `config.json` describes, as `transformers` 4 or 5 wrote it."""
    mistral = file.get("model_type") == "mistral"
    # Version 4 has rope_theta and rope_scaling; version 5 gathers both in rope_parameters.
    rope_name = "rope_scaling" if file.get("rope_scaling") else "rope_parameters"
    rope = file.get(rope_name) or {}
    if not isinstance(rope, Mapping):
        raise ConfigError(f"{rope_name} must be an object, not {rope!r}.")
    if nested := [name for name, value in rope.items() if isinstance(value, Mapping)]:
        raise ConfigError(
            f"{rope_name} has settings for {nested[0]} layers alone, which is not implemented. "
            "Use a checkpoint with one RoPE for all layers."
        )
    # These two may stand in either place, and the RoPE settings win.
    shared = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    values = {**_DEFAULTS, **(_MISTRAL_DEFAULTS if mistral else {}), **file, **shared}
    for name, implemented in _IMPLEMENTED.items():
        _require(name, values.get(name, implemented[0]), implemented)

    rope_type = rope.get("rope_type", rope.get("type", "default"))
    _require(f"{rope_name}.rope_type", rope_type, ("default", "llama3"))
    scaling = None
    if rope_type == "llama3":
        # For this one the top of the file wins, and the model's own length is the last resort.
        context = file.get(_CONTEXT, rope.get(_CONTEXT, values["max_position_embeddings"]))
        settings = {**rope, _CONTEXT: context}
        scaling = RopeScaling(*(_amount(settings, field.name) for field in dataclasses.fields(RopeScaling)))

    width, heads = _count(values, "hidden_size"), _count(values, "num_attention_heads")
    return Config(
        vocab_size=_count(values, "vocab_size"),
        hidden_size=width,
        intermediate_size=_count(values, "intermediate_size"),
        num_hidden_layers=_count(values, "num_hidden_layers"),
        num_attention_heads=heads,
        num_key_value_heads=_count(values, "num_key_value_heads", default=heads),
        head_dim=_count(values, "head_dim", default=width // heads),
        rms_norm_eps=_amount(values, "rms_norm_eps"),
        rope_theta=_amount(values, "rope_theta"),
        rope_scaling=scaling,
        tie_word_embeddings=bool(values.get("tie_word_embeddings")),
    )


def _require(name: str, value: object, implemented: tuple[object, ...]) -> None:
    if value not in implemented:
        choices = " or ".join(map(repr, implemented))
        raise ConfigError(f"{name}={value!r} is not implemented. Use a checkpoint in which it is {choices}.")


def _count(values: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if values.get(name) is None else values[name]
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ConfigError(f"{name} must be a positive integer, but is {_shown(value)}.")
    return value


def _amount(values: Mapping[str, Any], name: str) -> float:
    value = values.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < float("inf"):
        raise ConfigError(f"{name} must be a positive number, but is {_shown(value)}.")
    return float(value)


def _shown(value: object) -> str:
    return "missing" if value is None else repr(value)
