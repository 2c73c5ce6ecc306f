import dataclasses
import json

import huggingface_hub
import jax
import numpy as np
import pytest

from fixtures import hugging_face, tiny
from param_decomp import parity
from param_decomp.decomposition.checkpoint import CheckpointError, load_target, tokenize
from param_decomp.decomposition.config import ConfigError

CONFIG = dataclasses.replace(tiny.CONFIG, num_hidden_layers=2)
TARGET = tiny.draw_target(np.random.default_rng(0), CONFIG)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def saved(folder, target=TARGET, settings=None, tensors=None, shards=1):
    """`tensors` replaces some of the target's, or with None leaves them out."""
    named = {name: t for name, t in (hugging_face.tensors(target) | (tensors or {})).items() if t is not None}
    hugging_face.save(folder, hugging_face.config_file(target.config) | (settings or {}), named, shards)
    return folder


def assert_same(loaded, target):
    assert loaded.config == target.config
    parity.assert_close(loaded, target, rtol=0, atol=0)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_a_saved_target_comes_back_bit_for_bit(tmp_path, stored, tied, shards):
    config = dataclasses.replace(CONFIG, tie_word_embeddings=tied)
    target = tiny.on_device(tiny.draw_target(np.random.default_rng(0), config), stored)
    saved(tmp_path, jax.device_get(target), shards=shards)
    assert_same(load_target(tmp_path, stored), target)
    assert_same(load_target(str(tmp_path)), tiny.on_device(target, "float32"))


def test_a_config_saved_with_a_byte_order_mark_and_crlf_reads_the_same(tmp_path):
    file = saved(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same(load_target(tmp_path), TARGET)


@pytest.mark.parametrize("embedding", [TARGET.embedding, None], ids=["stored twice", "stored as the head"])
def test_tied_heads_and_stored_rope_frequencies_load(tmp_path, embedding):
    tied = dataclasses.replace(
        TARGET, config=dataclasses.replace(CONFIG, tie_word_embeddings=True), head=None
    )
    frequencies = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(3, np.float32)}
    tensors = {EMBEDDING: embedding, HEAD: TARGET.embedding, **frequencies}
    assert_same(load_target(saved(tmp_path, tied, tensors=tensors)), tied)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"tensors": {HEAD: None}}, "no tensor lm_head.weight"),
        ({"tensors": {"model.layers.0.self_attn.q_proj.bias": np.ones(36)}}, "no place for.*q_proj.bias"),
        ({"tensors": {NORM: np.ones(16, np.int8)}}, "model.norm.weight is I8.*not quantised"),
        ({"settings": {"num_hidden_layers": 1}}, "9 tensors that its config.json has no place for"),
        ({"settings": {"num_key_value_heads": 3}}, r"k_proj.weight has shape \(12, 16\).*gives \(18, 16\)"),
        (
            {"settings": {"tie_word_embeddings": True}},
            "tie_word_embeddings is true, but lm_head.weight differs",
        ),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tmp_path, change, message):
    with pytest.raises(CheckpointError, match=message):
        load_target(saved(tmp_path, **change))


@pytest.mark.parametrize(
    "name, damage, message",
    [
        ("config.json", None, "Cannot read .*config.json"),
        ("config.json", lambda content: content[:-1], "config.json is not valid JSON"),
        ("config.json", lambda content: b"[]", "must hold a JSON object"),
        ("model.safetensors.index.json", None, "neither model.safetensors nor"),
        ("model.safetensors.index.json", lambda content: b"{}", "must have a weight_map"),
        ("model.safetensors.index.json", lambda c: c.replace(b'"model-', b'"../model-'), "files beside it"),
        ("model-00002-of-00002.safetensors", None, "Cannot read .*00002-of-00002"),
        ("model-00002-of-00002.safetensors", lambda content: content[:-9], "Cannot read .*Download it again"),
        ("model-00002-of-00002.safetensors", lambda content: b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, damage, message):
    file = saved(tmp_path, shards=2) / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    with pytest.raises(CheckpointError, match=message):
        load_target(tmp_path)


def test_a_name_goes_to_the_hub_and_a_refused_model_is_never_downloaded(tmp_path, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.append((name, allow_patterns))
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    saved(tmp_path, settings={"hidden_act": "relu"})
    with pytest.raises(ConfigError, match="config.json: hidden_act='relu'"):
        load_target("owner/model")
    assert asked == [("owner/model", ["config.json"])]
    saved(tmp_path)
    assert_same(load_target("owner/model"), TARGET)


def test_a_source_that_cannot_be_found_says_where_it_was_looked_for(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        raise OSError("no such repository")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(CheckpointError, match="not a folder, and could not be fetched.*no such repository"):
        load_target("owner/typo")
    for path in (tmp_path / "absent", str(saved(tmp_path) / "config.json")):
        with pytest.raises(CheckpointError, match="Give the folder that holds config.json"):
            load_target(path)


def test_text_is_tokenized_by_the_checkpoints_own_tokenizer(tmp_path):
    words = {"type": "WordLevel", "vocab": {"?": 0, "pins": 1, "hold": 2}, "unk_token": "?"}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}))
    assert tokenize(tmp_path, "hold pins tight").tolist() == [[2, 1, 0]]
    file.write_text("{}")
    with pytest.raises(CheckpointError, match="does not describe a tokenizer"):
        tokenize(tmp_path, "hold")
