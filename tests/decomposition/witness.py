"""The model in plain NumPy float64, written from its definition. It shares no arithmetic with the package.

It reads an unstacked model's arrays, and works a head at a time with RoPE as complex multiplication.
"""

from types import SimpleNamespace

import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64)


def frequencies(config):
    result = []
    for pair in range(config.head_dim // 2):
        frequency = 1 / config.rope_theta ** (2 * pair / config.head_dim)
        if scaling := config.rope_scaling:
            context, wavelength = scaling.original_max_position_embeddings, 2 * np.pi / frequency
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            if wavelength > context / low:
                frequency /= scaling.factor
            elif wavelength >= context / high:
                smooth = (context / wavelength - low) / (high - low)
                frequency = (1 - smooth) * frequency / scaling.factor + smooth * frequency
        result.append(frequency)
    return np.array(result)


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def attention(config, q, k, v):
    size, length = config.head_dim, q.shape[1]
    turn = np.exp(1j * np.outer(np.arange(length), frequencies(config)))

    def head(x, index):
        return x[..., index * size : (index + 1) * size]

    def rotated(x):
        return (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn

    heads = []
    for index in range(config.num_attention_heads):
        shared = index // (config.num_attention_heads // config.num_key_value_heads)
        scores = (rotated(head(q, index)) @ rotated(head(k, shared)).conj().swapaxes(1, 2)).real / np.sqrt(
            size
        )
        scores[:, ~np.tri(length, dtype=bool)] = -np.inf
        heads.append(np.exp(log_softmax(scores)) @ head(v, shared))
    return np.concatenate(heads, axis=-1)


def weight_deltas(model):
    deltas = {}
    for name, factors in model.components.items():
        _, index, _, projection = name.split(".")
        matrix = model.target.layers[int(index)].matrices[projection.removesuffix("_proj")]
        deltas[name] = f64(matrix) - f64(factors.V) @ f64(factors.U)
    return deltas


def forward(model, tokens, masks):
    """The logits, and what entered each decomposed site."""
    target, config, deltas, inputs = model.target, model.target.config, weight_deltas(model), {}

    def norm(x, weight):
        return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + config.rms_norm_eps) * f64(weight)

    def site(index, module, kind, x):
        name = f"layers.{index}.{module}.{kind}_proj"
        frozen = x @ f64(target.layers[index].matrices[kind])
        if name in model.components:
            inputs[name] = x
        if name not in masks:
            return frozen
        factors, mask = model.components[name], masks[name]
        live = (x @ f64(factors.V) * f64(mask.components)) @ f64(factors.U)
        live += x @ deltas[name] * f64(mask.delta)[..., None]
        return live if mask.route is None else np.where(np.asarray(mask.route)[..., None], live, frozen)

    hidden = f64(target.embedding)[np.asarray(tokens)]
    for index, layer in enumerate(target.layers):
        x = norm(hidden, layer.attention_norm)
        q, k, v = (site(index, "self_attn", kind, x) for kind in "qkv")
        hidden = hidden + site(index, "self_attn", "o", attention(config, q, k, v))
        x = norm(hidden, layer.mlp_norm)
        gate, up = site(index, "mlp", "gate", x), site(index, "mlp", "up", x)
        hidden = hidden + site(index, "mlp", "down", gate / (1 + np.exp(-gate)) * up)
    head = target.embedding if config.tie_word_embeddings else target.head
    return norm(hidden, target.final_norm) @ f64(head).T, inputs


def four_forwards(model, tokens, masks):
    clean, inputs = forward(model, tokens, {})
    masked, _ = forward(model, tokens, masks)
    return {"clean": clean, "inputs": inputs, "deltas": weight_deltas(model), "masked": masked}


def importance_logits(ci_fn, inputs):
    scaled = [
        inputs[site] / np.sqrt((inputs[site] ** 2).mean(-1, keepdims=True) + 1e-6) for site, _ in ci_fn.sizes
    ]
    x = np.concatenate(scaled, axis=-1) @ f64(ci_fn.hidden_weight) + f64(ci_fn.hidden_bias)
    gelu = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    logits = gelu @ f64(ci_fn.output_weight) + f64(ci_fn.output_bias)
    cuts = np.cumsum([size for _, size in ci_fn.sizes])[:-1]
    return dict(zip(dict(ci_fn.sizes), np.split(logits, cuts, axis=-1), strict=True))


def loss_terms(model, ci_fn, adversarial_sources, tokens, random_sources, routes, p):
    """Faithfulness, minimality, stochastic and adversarial reconstruction."""
    clean, inputs = forward(model, tokens, {})
    logits = importance_logits(ci_fn, inputs)

    def divergence(sources, routes):
        masks = {}
        for site, z in logits.items():
            low, source = z.clip(0, 1), f64(sources[site])
            masks[site] = SimpleNamespace(
                components=low + (1 - low) * source[..., :-1], delta=source[..., -1], route=routes.get(site)
            )
        ours, theirs = log_softmax(clean), log_softmax(forward(model, tokens, masks)[0])
        return (np.exp(ours) * (ours - theirs)).sum() / np.size(tokens)

    deltas = weight_deltas(model).values()
    uppers = [z.clip(0, 1) + 0.01 * (z - 1).clip(0, None) for z in logits.values()]
    return (
        sum((delta**2).sum() for delta in deltas) / sum(delta.size for delta in deltas),
        sum(((up + 1e-12) ** p).sum() for up in uppers) / np.size(tokens),
        divergence(random_sources, routes),
        divergence(adversarial_sources, {}),
    )
