"""Model-labelled bugs written without sight of the code that locates them."""

from benchmarks.lines import RewriteBug, ZooBug

BUGS = [
    ZooBug(
        "albert",
        "extra_norm_before_activation",
        482,
        "self.activation(hidden_states)",
        "self.activation(self.LayerNorm(hidden_states))",
    ),
    ZooBug("bart", "cross_attention_unmasked", 574, "=encoder_attention_mask", "=None"),
    ZooBug("bart", "embedding_scale_is_width", 706, "math.sqrt(embed_dim)", "embed_dim"),
    ZooBug("bert", "pools_last_token", 681, "[:, 0]", "[:, -1]"),
    ZooBug("bloom", "residual_from_normed_value", 375, "residual=residual", "residual=layernorm_output"),
    ZooBug("clip", "logit_scale_left_as_log", 1245, "jnp.exp(self.logit_scale)", "self.logit_scale"),
    ZooBug("dinov2", "height_and_width_swapped", 608, "(0, 2, 3, 1)", "(0, 3, 2, 1)"),
    ZooBug("distilbert", "softmax_over_queries", 231, "axis=-1", "axis=-2"),
    ZooBug("electra", "head_uses_tanh_gelu", 654, "ACT2FN[self.config.hidden_act]", "nn.gelu"),
    ZooBug("gemma", "silu_for_gelu", 363, "ACT2FN[hidden_activation]", 'ACT2FN["silu"]'),
    ZooBug(
        "gpt2",
        "causal_mask_not_combined",
        236,
        "combine_masks(attention_mask, causal_mask)",
        "combine_masks(attention_mask)",
    ),
    ZooBug("gpt_neo", "window_one_too_wide", 139, "-config.window_size", "-config.window_size - 1"),
    ZooBug("gptj", "parallel_mlp_skips_norm", 352, "self.mlp(hidden_states", "self.mlp(residual"),
    ZooBug("llama", "sines_and_cosines_swapped", 180, "sin_pos, cos_pos", "cos_pos, sin_pos"),
    ZooBug("llama", "first_norm_reused", 394, "post_attention_layernorm", "input_layernorm"),
    ZooBug("opt", "norm_after_for_before", 289, "self.config.do_layer_norm_before", "False"),
    ZooBug("resnet", "same_padding", 109, "self.kernel_size // 2", '"SAME"'),
    ZooBug("roberta", "positions_without_padding_offset", 73, " + padding_idx", ""),
    ZooBug(
        "t5",
        "relative_position_reversed",
        272,
        "memory_position - context_position",
        "context_position - memory_position",
    ),
    ZooBug("vit", "second_norm_of_layer_input", 330, "(attention_output)", "(hidden_states)"),
    RewriteBug(
        "distillation",
        "temperature_not_squared",
        "losses.sum() * TEMPERATURE**2",
        "losses.sum() * TEMPERATURE",
    ),
    RewriteBug(
        "distillation",
        "backward_without_temperature",
        "cotangent[:, None] / TEMPERATURE",
        "cotangent[:, None]",
    ),
    RewriteBug(
        "distillation",
        "teacher_not_detached",
        "jax.lax.stop_gradient(jnp.dot(x, teacher))",
        "jnp.dot(x, teacher)",
    ),
    RewriteBug("graph_attention", "default_slope", ", negative_slope=0.2", ""),
    RewriteBug("graph_attention", "normalised_by_sender", "totals[ends]", "totals[starts]"),
    RewriteBug("kalman", "transition_not_transposed", "ij,jk,lk->il", "ij,jk,kl->il"),
    RewriteBug("kalman", "half_log_determinant", "2 * jnp.log(jnp.diag(root))", "jnp.log(jnp.diag(root))"),
    RewriteBug("kalman", "innovation_from_old_mean", "observe @ prior", "observe @ belief[0]"),
    RewriteBug("langevin", "same_noise_every_step", "jax.random.fold_in(key, index)", "key"),
    RewriteBug("langevin", "nearest_image_floored", "jnp.round(", "jnp.floor("),
    RewriteBug("langevin", "stale_force_carried", "(moved, velocity, new_force)", "(moved, velocity, force)"),
    RewriteBug("log_mel", "symmetric_window", "jnp.hanning(SIZE + 1)[:-1]", "jnp.hanning(SIZE)"),
    RewriteBug("log_mel", "padded_with_zeros", ', mode="reflect"', ""),
    RewriteBug("selective_scan", "convolution_not_causal", "((2, 0), (0, 0))", "((1, 1), (0, 0))"),
    RewriteBug("selective_scan", "earlier_decay_applied", "second[0] * first[1]", "first[0] * first[1]"),
    RewriteBug("volume_rendering", "inclusive_transmittance", "alpha * reaching", "alpha * survival"),
    RewriteBug(
        "volume_rendering", "frequencies_times_pi", "* 2.0 ** jnp.arange", "* jnp.pi * 2.0 ** jnp.arange"
    ),
    RewriteBug(
        "window_attention",
        "shift_not_undone",
        "jnp.roll(mixed, SHIFT,",
        "jnp.roll(mixed, -SHIFT,",
        "bfloat16",
    ),
    RewriteBug(
        "window_attention", "cap_not_divided", "jnp.tanh(logits / CAP)", "jnp.tanh(logits)", "bfloat16"
    ),
    RewriteBug(
        "window_attention", "fused_halves_swapped", "gates, lifted = ", "lifted, gates = ", "bfloat16"
    ),
]
