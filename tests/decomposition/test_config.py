import dataclasses

import pytest

from param_decomp.decomposition.config import Config, ConfigError, RopeScaling, parse_config

MINIMAL = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def test_what_a_file_leaves_out_gets_the_defaults_of_transformers():
    expected = Config(10, 32, 48, 2, 4, num_key_value_heads=4, head_dim=8, rms_norm_eps=1e-6, rope_theta=1e4)
    assert parse_config(MINIMAL) == expected
    assert parse_config({**MINIMAL, "head_dim": None, "rope_scaling": None, "pretraining_tp": 2}) == expected


@pytest.mark.parametrize(
    "rope",
    [{"rope_theta": 5e5, "rope_scaling": LLAMA3}, {"rope_parameters": {"rope_theta": 5e5, **LLAMA3}}],
    ids=["transformers 4", "transformers 5"],
)
def test_llama_3_scaling_is_read_from_either_layout(rope):
    expected = dataclasses.replace(
        parse_config(MINIMAL), rope_theta=5e5, rope_scaling=RopeScaling(8, 1, 4, 8192)
    )
    assert parse_config({**MINIMAL, **rope}) == expected


CONTEXT = "original_max_position_embeddings"


@pytest.mark.parametrize(
    "top, inner, expected",
    [
        ({CONTEXT: 64}, {CONTEXT: 8192}, 64),
        ({CONTEXT: 64}, {}, 64),
        ({"max_position_embeddings": 512}, {CONTEXT: 8192}, 8192),
        ({"max_position_embeddings": 512}, {}, 512),
        ({}, {}, 2048),
    ],
)
def test_the_original_context_is_taken_from_where_transformers_takes_it(top, inner, expected):
    rope = {key: value for key, value in LLAMA3.items() if key != CONTEXT} | inner
    config = parse_config({**MINIMAL, **top, "is_causal": True, "rope_scaling": rope})
    assert config.rope_scaling.original_max_position_embeddings == expected


def test_the_rope_settings_own_theta_wins():
    assert parse_config({**MINIMAL, "rope_theta": 10, "rope_parameters": {"rope_theta": 20}}).rope_theta == 20


def test_mistral_is_a_llama_once_its_window_is_off():
    mistral = {**MINIMAL, "model_type": "mistral", "num_key_value_heads": 4}
    assert parse_config({**mistral, "sliding_window": None}) == parse_config(MINIMAL)
    with pytest.raises(ConfigError, match="sliding_window=4096 is not implemented"):
        parse_config(mistral)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"model_type": "gemma"}, "model_type='gemma' is not implemented"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"is_causal": False}, "is_causal=False is not implemented"),
        ({"is_causal": None}, "is_causal=None"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config="),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "settings for full_attention layers"),
        ({"attention_bias": True, "rope_parameters": {"attention_bias": False}}, "attention_bias=True"),
        ({"factor": 8, "rope_scaling": {"rope_type": "llama3"}}, "factor must be a positive number"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config="),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.rope_type='linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type='yarn'"),
        ({"rope_scaling": "llama3"}, "rope_scaling must be an object"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be a positive number, but is missing"),
        ({"rope_scaling": {**LLAMA3, "low_freq_factor": 4}}, "high_freq_factor .* must exceed"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings='false'"),
        ({"hidden_size": None}, "hidden_size must be a positive integer, but is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive integer"),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps must be a positive number, but is '1e-5'"),
        ({"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads"),
        ({"head_dim": 5}, "head_dim .* must be even"),
    ],
)
def test_a_setting_that_is_not_implemented_or_malformed_is_refused_by_name(change, message):
    with pytest.raises(ConfigError, match=message):
        parse_config({**MINIMAL, **change})
