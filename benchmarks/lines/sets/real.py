"""Differences between the Flax and PyTorch models of transformers 4.57.1, with model-labelled lines."""

from dataclasses import replace

from benchmarks.lines import MODELS, RealBug

BUGS = [
    RealBug(
        replace(MODELS["electra"], inputs=("input_ids", "attention_mask")), "default_token_types", (796,)
    ),
    RealBug(MODELS["electra"].configured(hidden_act="relu"), "head_activation", (654,)),
    RealBug(MODELS["llama"].configured(rope_theta=500_000.0), "rope_theta", (132,)),
    RealBug(MODELS["llama"].configured(mlp_bias=True), "mlp_bias", (348, 349, 350)),
    RealBug(MODELS["mistral"].configured(sliding_window=4), "window_off_by_one", (243,)),
    RealBug(MODELS["mistral"].configured(sliding_window=None), "no_window", (243,)),
    RealBug(MODELS["gemma"].configured(hidden_act="gelu"), "gelu", (360, 363)),
    # The scale is missing, and could go on the query where it is split or where it is used.
    RealBug(
        MODELS["gpt2"].configured(scale_attn_by_inverse_layer_idx=True), "scale_by_layer", (216, 262, 263)
    ),
    RealBug(MODELS["resnet"].configured(downsample_in_bottleneck=True), "stride", (246, 247)),
    # The scale is off by the 0.1 of line 165, and the cubic kernel is not PyTorch's.
    RealBug(MODELS["dinov2"].configured(image_size=24), "resized_positions", (165, 178, 184)),
]
