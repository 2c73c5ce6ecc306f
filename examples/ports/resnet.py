"""ResNet-50, with channels last: images are NHWC and kernels HWIO."""

import itertools

import jax
import jax.numpy as jnp


def load(weights):
    def unit(name):
        def get(part):
            return jnp.asarray(weights[f"resnet.{name}.{part}"])

        return {
            "kernel": get("convolution.weight").transpose(2, 3, 1, 0),
            "scale": get("normalization.weight"),
            "shift": get("normalization.bias"),
            "mean": get("normalization.running_mean"),
            "variance": get("normalization.running_var"),
        }

    def has(name):
        return f"resnet.{name}.convolution.weight" in weights

    def block(name):
        shortcut = unit(f"{name}.shortcut") if has(f"{name}.shortcut") else None
        return {"shortcut": shortcut, "units": [unit(f"{name}.layer.{i}") for i in range(3)]}

    def stage(number):
        names = (f"encoder.stages.{number}.layers.{i}" for i in itertools.count())
        return [block(name) for name in itertools.takewhile(lambda name: has(f"{name}.layer.0"), names)]

    return {
        "stem": unit("embedder.embedder"),
        "stages": [stage(number) for number in range(4)],
        "head": jnp.asarray(weights["classifier.1.weight"]).T,
        "head_bias": jnp.asarray(weights["classifier.1.bias"]),
    }


def conv_norm(p, x, stride=1):
    padding = [(size // 2, size // 2) for size in p["kernel"].shape[:2]]
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, p["kernel"], (stride, stride), padding, dimension_numbers=layout)
    factor = p["scale"] * jax.lax.rsqrt(p["variance"].astype(jnp.float32) + 1e-5)
    centred = y.astype(jnp.float32) - p["mean"]
    return (centred * factor + p["shift"]).astype(x.dtype)


def bottleneck(p, x, stride):
    narrow, middle, wide = p["units"]
    y = jax.nn.relu(conv_norm(narrow, x))
    y = jax.nn.relu(conv_norm(middle, y, stride))
    y = conv_norm(wide, y)
    shortcut = conv_norm(p["shortcut"], x, stride) if p["shortcut"] else x
    return jax.nn.relu(y + shortcut)


def forward(params, images):
    """The logits of images that are given as PyTorch has them, [batch, 3, height, width]."""
    x = images.transpose(0, 2, 3, 1)
    x = jax.nn.relu(conv_norm(params["stem"], x, stride=2))
    edges = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for number, stage in enumerate(params["stages"]):
        for i, p in enumerate(stage):
            x = bottleneck(p, x, stride=2 if number and not i else 1)
    pooled = x.mean((1, 2))
    return pooled @ params["head"] + params["head_bias"]
