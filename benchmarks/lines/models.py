"""Tiny configurations of the architectures that transformers ships in both Flax and PyTorch."""

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False)
class Model:
    """A PyTorch class of `transformers.models.<folder>`. Its Flax twin has the same name after `Flax`."""

    folder: str
    class_name: str
    config: dict[str, Any] = field(repr=False)
    inputs: tuple[str, ...] = ("input_ids", "attention_mask")
    outputs: tuple[str, ...] = ("logits",)

    def configured(self, **config: Any) -> "Model":
        return replace(self, config=self.config | config)


VOCABULARY = 50
IMAGE_SIZE = 16

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _LAYERS | {"vocab_size": VOCABULARY, "max_position_embeddings": 24}
_BERT = _TEXT | {"intermediate_size": 48}
_LLAMA = _BERT | {"num_key_value_heads": 2}
_VIT = _LAYERS | {"image_size": IMAGE_SIZE, "patch_size": 4}
_BART = {"vocab_size": VOCABULARY, "d_model": 32, "max_position_embeddings": 24, "scale_embedding": True} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
_T5 = {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4} | {
    # Few buckets, so that ten tokens reach the logarithmic ones.
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 20,
    "feed_forward_proj": "gated-gelu",
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
_CLIP = {
    "text_config": _BERT | {"eos_token_id": 2},
    "vision_config": _VIT | {"intermediate_size": 48},
    "projection_dim": 16,
}

_TYPED = ("input_ids", "attention_mask", "token_type_ids")
_TRANSLATED = ("input_ids", "attention_mask", "decoder_input_ids")
_PIXELS = ("pixel_values",)
_POOLED = ("last_hidden_state", "pooler_output")

MODELS = {
    model.folder: model
    for model in (
        Model("albert", "AlbertForMaskedLM", _BERT | {"embedding_size": 16}, _TYPED),
        Model("bart", "BartForConditionalGeneration", _BART, _TRANSLATED),
        Model("bert", "BertModel", _BERT, _TYPED, _POOLED),
        Model("bloom", "BloomForCausalLM", _LAYERS | {"vocab_size": VOCABULARY}),
        Model("clip", "CLIPModel", _CLIP, ("input_ids", "attention_mask", *_PIXELS), ("logits_per_image",)),
        Model("dinov2", "Dinov2Model", _VIT | {"mlp_ratio": 2}, _PIXELS, _POOLED),
        Model("distilbert", "DistilBertForMaskedLM", _TEXT | {"hidden_dim": 48}),
        Model("electra", "ElectraForMaskedLM", _BERT | {"embedding_size": 16}, _TYPED),
        Model("gemma", "GemmaForCausalLM", _LLAMA | {"head_dim": 8}),
        Model("gpt2", "GPT2LMHeadModel", _TEXT),
        Model(
            "gpt_neo",
            "GPTNeoForCausalLM",
            _BERT | {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4},
        ),
        Model("gptj", "GPTJForCausalLM", _TEXT | {"rotary_dim": 4}),
        Model("llama", "LlamaForCausalLM", _LLAMA),
        Model("mistral", "MistralForCausalLM", _LLAMA | {"sliding_window": 16}),
        Model("opt", "OPTForCausalLM", _TEXT | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
        Model("resnet", "ResNetModel", _RESNET, _PIXELS, _POOLED),
        Model("roberta", "RobertaForMaskedLM", _BERT),
        Model("roformer", "RoFormerForMaskedLM", _BERT, _TYPED),
        Model("t5", "T5ForConditionalGeneration", _T5, _TRANSLATED),
        Model("vit", "ViTModel", _VIT | {"intermediate_size": 48}, _PIXELS, _POOLED),
    )
}
