"""One-line bugs for the ports and their loaders. They are model-labelled."""

from typing import NamedTuple


class Bug(NamedTuple):
    """`old` becomes `new` in one file of the port. A loader's bug has a pattern for the `weight` to name."""

    name: str
    file: str
    old: str
    new: str
    weight: str | None = None


def bugs_in(file, *rows):
    return [Bug(name, file, *row) for name, *row in rows]


TUNED = {
    "minilm": bugs_in(
        "minilm.py",
        ("tanh gelu", "approximate=False", "approximate=True"),
        ("epsilon", "1e-12", "1e-5"),
        ("scale by width", "scores / q.shape[-1] ** 0.5", "scores / x.shape[-1] ** 0.5"),
        (
            "mask on queries",
            "mask[:, None, None, :] == 1, scores, -jnp.inf",
            "mask[:, None, :, None] == 1, scores, 0",
        ),
        ("positions from 1", '["positions"][: ids.shape[1]]', '["positions"][1 : ids.shape[1] + 1]'),
        ("softmax axis", "softmax(scores, axis=-1)", "softmax(scores, axis=1)"),
        ("no residual", 'x + linear(p["down"], hidden)', 'linear(p["down"], hidden)'),
        ("heads not merged", '"bhqk,bkhe->bqhe"', '"bhqk,bkhe->bhqe"'),
        (
            "out not transposed",
            'dense(f"{name}.attention.output.dense")',
            '{**(d := dense(f"{name}.attention.output.dense")), "kernel": d["kernel"].T}',
            "attention.output.dense.weight",
        ),
        (
            "key for value",
            'heads(f"{name}.attention.self.value")',
            'heads(f"{name}.attention.self.key")',
            "self.value",
        ),
        (
            "layer 0 everywhere",
            'dense(f"{name}.intermediate.dense")',
            'dense("encoder.layer.0.intermediate.dense")',
            "layer.1.intermediate.dense",
        ),
        ("no segments", 'x = x + params["segments"][0]', "x = x", "token_type_embeddings"),
    ),
    "gpt2": bugs_in(
        "gpt2.py",
        ("exact gelu", "approximate=True", "approximate=False"),
        ("epsilon", "variance + 1e-5", "variance + 1e-6"),
        ("unbiased variance", "wide.var(-1, keepdims=True)", "wide.var(-1, keepdims=True, ddof=1)"),
        ("sees one ahead", "(length, length), bool))", "(length, length), bool), 1)"),
        ("scale by heads", "(width // HEADS) ** -0.5", "HEADS**-0.5"),
        ("no final norm", 'x = layer_norm(params["norm"], x)', "x = x", "ln_f"),
        (
            "out transposed",
            'pair(f"{name}.attn.c_proj")',
            '(get(f"{name}.attn.c_proj.weight").T, get(f"{name}.attn.c_proj.bias"))',
            "attn.c_proj.weight",
        ),
        ("one norm twice", 'pair(f"{name}.ln_2")', 'pair(f"{name}.ln_1")', "ln_2"),
        ("layers reversed", "jnp.stack(xs)", "jnp.stack(xs[::-1])", r"h\.0\."),
        (
            "bias left at zero",
            'pair(f"{name}.mlp.c_fc")',
            '(get(f"{name}.mlp.c_fc.weight"), 0 * get(f"{name}.mlp.c_fc.bias"))',
            "c_fc.bias",
        ),
    ),
    "resnet": bugs_in(
        "resnet.py",
        ("same padding", "(stride, stride), padding,", '(stride, stride), "SAME",'),
        ("epsilon", "+ 1e-5", "+ 1e-3"),
        ("pool padding", "(1, 2, 2, 1), edges)", '(1, 2, 2, 1), "SAME")'),
        ("relu before the sum", "y = conv_norm(wide, y)", "y = jax.nn.relu(conv_norm(wide, y))"),
        ("max for mean", "x.mean((1, 2))", "x.max((1, 2))"),
        ("relu6", "jax.nn.relu(y + shortcut)", "jax.nn.relu6(y + shortcut)"),
        (
            "window transposed",
            "transpose(2, 3, 1, 0)",
            "transpose(3, 2, 1, 0)",
            "embedder.convolution.weight",
        ),
        (
            "mean left at zero",
            'get("normalization.running_mean")',
            '0 * get("normalization.running_mean")',
            "running_mean",
        ),
        (
            "head reshaped",
            '["classifier.1.weight"]).T',
            '["classifier.1.weight"]).reshape(2048, -1)',
            "classifier.1.weight",
        ),
    ),
    "smollm2": [
        *bugs_in(
            "target.py",
            ("epsilon outside", "rsqrt(mean_square + epsilon)", "rsqrt(mean_square + epsilon**2)"),
            ("rope base", "config.rope_theta **", "10000.0 **"),
            (
                "rope sign",
                "first * cos - second * sin, second * cos + first * sin",
                "first * cos + second * sin, second * cos - first * sin",
            ),
            ("gelu for silu", "jax.nn.silu(", "jax.nn.gelu("),
            ("scale", "head_dim**-0.5", "head_dim**-1.0"),
            ("hides itself", "<= positions[:, None]", "< jnp.maximum(positions, 1)[:, None]"),
        ),
        *bugs_in(
            "checkpoint.py",
            (
                "square not transposed",
                "tensor.T if transpose else",
                "tensor.T if transpose and len(set(shape)) > 1 else",
                "q_proj",
            ),
            (
                "gate and up swapped",
                "kind: take(",
                '{"gate": "up", "up": "gate"}.get(kind, kind): take(',
                "(gate|up)_proj",
            ),
            (
                "key and value swapped",
                "kind: take(",
                '{"k": "v", "v": "k"}.get(kind, kind): take(',
                "[kv]_proj",
            ),
        ),
    ],
}
"""The method was worked out on these."""

LATER = {
    "minilm": bugs_in(
        "minilm.py",
        ("second segment", 'params["segments"][0]', 'params["segments"][1]'),
        ("no query bias", '+ p[name]["bias"]', '+ p[name]["bias"] * (name != "query")'),
        (
            "scale and shift swapped",
            '"scale": get(f"{name}.weight"), "shift": get(f"{name}.bias")',
            '"scale": get(f"{name}.bias"), "shift": get(f"{name}.weight")',
            "embeddings.LayerNorm",
        ),
    ),
    "gpt2": bugs_in(
        "gpt2.py",
        ("sigmoid gelu", "jax.nn.gelu(hidden, approximate=True)", "hidden * jax.nn.sigmoid(1.702 * hidden)"),
        ("norm not centred", "((wide - mean) * factor", "(wide * factor"),
        ("positions reversed", "jnp.arange(ids.shape[1])", "jnp.arange(ids.shape[1])[::-1]"),
    ),
    "resnet": bugs_in(
        "resnet.py",
        (
            "no root",
            'jax.lax.rsqrt(p["variance"].astype(jnp.float32) + 1e-5)',
            '(p["variance"].astype(jnp.float32) + 1e-5) ** -1',
        ),
        (
            "second block twice",
            'f"encoder.stages.{number}.layers.{i}"',
            'f"encoder.stages.{number}.layers.{i - (i == 2)}"',
            "stages.0.layers.2",
        ),
    ),
    "smollm2": [
        *bugs_in(
            "target.py",
            (
                "groups interleaved",
                "q.reshape(batch, length, k.shape[2], -1, head_dim)",
                "q.reshape(batch, length, -1, k.shape[2], head_dim).swapaxes(2, 3)",
            ),
        ),
        *bugs_in(
            "checkpoint.py",
            (
                "norms swapped",
                "return Layer(",
                "return (lambda attention_norm, mlp_norm, **more: Layer(mlp_norm, attention_norm, **more))(",
                "layernorm",
            ),
        ),
    ],
}

LAST = {
    "minilm": bugs_in(
        "minilm.py",
        ("padding attended", "== 1, scores, -jnp.inf", ">= 0, scores, -jnp.inf"),
        ("epsilon outside the root", "jnp.sqrt(variance + 1e-12)", "(jnp.sqrt(variance) + 1e-3)"),
        (
            "kernel reshaped to heads",
            "kernel.reshape(len(kernel), HEADS, -1)",
            "kernel.T.reshape(len(kernel), HEADS, -1)",
            "self.(query|key|value).weight",
        ),
    ),
    "gpt2": bugs_in(
        "gpt2.py",
        ("keys on queries", '"bqhe,bkhe->bhqk"', '"bqhe,bkhe->bhkq"'),
        ("mlp without its norm", 'layer_norm(p["mlp_norm"], x))', "x)", "ln_2"),
        ("split in another order", "query, key, value = zip", "key, query, value = zip", "c_attn"),
    ),
    "resnet": bugs_in(
        "resnet.py",
        ("mean added", 'y.astype(jnp.float32) - p["mean"]', 'y.astype(jnp.float32) + p["mean"]'),
        ("height for width", "images.transpose(0, 2, 3, 1)", "images.transpose(0, 3, 2, 1)"),
    ),
    "smollm2": bugs_in(
        "target.py",
        ("one added to the scale", "* weight[None, None]", "* (1 + weight[None, None])"),
        (
            "frequencies not doubled",
            "2, dtype=dtype) / config.head_dim",
            "2, dtype=dtype) / (2 * config.head_dim)",
        ),
    ),
}
"""Each of these two sets was written for a fixed method and scored. Its misses were studied after that."""
