"""Model-labelled bugs written without sight of the code that locates them."""

from benchmarks.lines import RewriteBug, ZooBug

BUGS = [
    ZooBug("albert", "mask_lets_padding_through", 244, "> 0", ">= 0"),
    ZooBug("bart", "logits_bias_subtracted", 1305, "+=", "-="),
    ZooBug(
        "bart",
        "decoder_embedding_norm_skipped",
        808,
        "self.layernorm_embedding(hidden_states)",
        "hidden_states",
    ),
    ZooBug("bert", "pooler_sigmoid_for_tanh", 683, "nn.tanh", "nn.sigmoid"),
    ZooBug("bloom", "gelu_cubic_constant", 311, "0.044715", "0.44715"),
    ZooBug("clip", "text_tower_not_causal", 307, "isinstance(self.config, CLIPTextConfig)", "False"),
    ZooBug("dinov2", "first_layer_scale_reused", 467, "layer_scale2", "layer_scale1"),
    ZooBug("distilbert", "attention_residual_dropped", 309, "sa_output + hidden_states", "sa_output"),
    ZooBug(
        "electra",
        "positions_count_from_one",
        175,
        'position_ids.astype("i4")',
        'position_ids.astype("i4") + 1',
    ),
    ZooBug("gemma", "query_rotated_backwards", 181, "sin_pos,", "-sin_pos,"),
    ZooBug("gpt2", "causal_mask_transposed", 230, ":key_length]", ":key_length].swapaxes(-1, -2)"),
    ZooBug("gptj", "frequencies_over_half_width", 110, "/ dim)", "/ (dim // 2))"),
    ZooBug("llama", "gate_added", 356, "up_proj_states * gate_states", "up_proj_states + gate_states"),
    ZooBug(
        "mistral",
        "halves_not_exchanged",
        214,
        "(-tensor[..., tensor.shape[-1] // 2 :], tensor[..., : tensor.shape[-1] // 2])",
        "(-tensor[..., : tensor.shape[-1] // 2], tensor[..., tensor.shape[-1] // 2 :])",
    ),
    ZooBug("opt", "projections_without_bias", 128, "self.bias", "False"),
    ZooBug("resnet", "shortcut_norm_keras_epsilon", 173, "1e-05", "1e-03"),
    ZooBug(
        "roformer",
        "even_and_odd_swapped",
        270,
        "-layer[..., 1::2], layer[..., ::2]",
        "-layer[..., ::2], layer[..., 1::2]",
    ),
    ZooBug("t5", "query_scale_not_undone", 374, "jnp.sqrt(query_states.shape[-1])", "1.0"),
    ZooBug("t5", "base_two_logarithm", 259, "jnp.log(relative_position", "jnp.log2(relative_position"),
    ZooBug("vit", "heads_merged_on_wrong_axis", 217, "->...qhd", "->...qdh"),
    RewriteBug("bilstm", "forget_bias_dropped", "forget + FORGET_BIAS", "forget"),
    RewriteBug("bilstm", "backward_pass_runs_forward", "reverse=True", "reverse=False"),
    RewriteBug("bilstm", "output_from_old_cell", "jnp.tanh(new_cell)", "jnp.tanh(cell)"),
    RewriteBug(
        "cached_decoding", "own_position_masked", "slots <= position", "slots < jnp.maximum(position, 1)"
    ),
    RewriteBug("cached_decoding", "scaled_by_latent_width", "HEAD**-0.5", "LATENT**-0.5", "bfloat16"),
    RewriteBug(
        "cached_decoding",
        "value_weight_from_keys",
        'context, params["value"]',
        'context, params["key"]',
        "bfloat16",
    ),
    RewriteBug("contrastive", "column_totals_by_maximum", "jnp.logaddexp(columns,", "jnp.maximum(columns,"),
    RewriteBug("contrastive", "norm_detached", "x * inverse", "x * jax.lax.stop_gradient(inverse)"),
    RewriteBug("ddim", "guidance_from_conditional", "plain + GUIDANCE", "guided + GUIDANCE"),
    RewriteBug("ddim", "last_level_is_first_alpha", "jnp.ones(1)", "levels[:1]"),
    RewriteBug(
        "grid_sample", "corners_aligned", "((grid + 1) * size - 1) / 2", "(grid + 1) * (size - 1) / 2"
    ),
    RewriteBug("grid_sample", "truncated_for_floored", "jnp.floor(", "jnp.trunc("),
    RewriteBug("grid_sample", "bound_includes_size", "corners < size", "corners <= size"),
    RewriteBug("muon", "norm_over_whole_stack", "axis=(1, 2), ", ""),
    RewriteBug("muon", "elementwise_square", "gram @ gram", "gram * gram"),
    RewriteBug("quantizer", "clipped_inputs_get_gradient", "jnp.where(inside, cotangent, 0)", "cotangent"),
    RewriteBug("quantizer", "step_gradient_averaged", "jnp.sum(cotangent", "jnp.mean(cotangent"),
    RewriteBug(
        "quantizer", "symmetric_range", "jnp.round(ratio), LOW, HIGH", "jnp.round(ratio), -HIGH, HIGH"
    ),
    RewriteBug("sinkhorn", "plan_potentials_swapped", "f[:, None] + g[None, :]", "g[:, None] + f[None, :]"),
    RewriteBug("sinkhorn", "columns_reduced_on_wrong_axis", "rows[:, None], axis=0", "rows[:, None], axis=1"),
]
