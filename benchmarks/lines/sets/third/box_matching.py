"""Decoded boxes and their generalised overlaps: NumPy loops over pairs, against broadcasting."""

import jax.numpy as jnp
import numpy as np


def reference(anchors, deltas, truths):
    anchors, deltas, truths = np.asarray(anchors), np.asarray(deltas), np.asarray(truths)
    table = np.zeros((len(anchors), len(truths)), anchors.dtype)
    for i, ((x, y, w, h), (dx, dy, dw, dh)) in enumerate(zip(anchors, deltas, strict=True)):
        x, y, w, h = x + 0.1 * dx * w, y + 0.1 * dy * h, w * np.exp(0.2 * dw), h * np.exp(0.2 * dh)
        left, top, right, bottom = x - w / 2, y - h / 2, x + w / 2, y + h / 2
        for j, (x0, y0, x1, y1) in enumerate(truths):
            shared = max(min(right, x1) - max(left, x0), 0) * max(min(bottom, y1) - max(top, y0), 0)
            union = w * h + (x1 - x0) * (y1 - y0) - shared
            hull = (max(right, x1) - min(left, x0)) * (max(bottom, y1) - min(top, y0))
            table[i, j] = shared / union - (hull - union) / hull
    return table


def decode(anchors, deltas):
    scaled = deltas * jnp.array([0.1, 0.1, 0.2, 0.2])
    centres = anchors[:, :2] + scaled[:, :2] * anchors[:, 2:]
    sizes = anchors[:, 2:] * jnp.exp(scaled[:, 2:])
    return jnp.concatenate([centres - 0.5 * sizes, centres + 0.5 * sizes], axis=-1)


def area(boxes):
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def candidate(anchors, deltas, truths):
    boxes = decode(anchors, deltas)[:, None]
    lower = jnp.maximum(boxes[..., :2], truths[:, :2])
    upper = jnp.minimum(boxes[..., 2:], truths[:, 2:])
    overlap = jnp.clip(upper - lower, min=0).prod(-1)
    covered = area(boxes) + area(truths) - overlap
    span = jnp.maximum(boxes[..., 2:], truths[:, 2:]) - jnp.minimum(boxes[..., :2], truths[:, :2])
    return overlap / covered + covered / span.prod(-1) - 1


def arguments():
    rng = np.random.default_rng(3)
    anchors = np.concatenate([rng.uniform(1, 6, (9, 2)), rng.uniform(1, 4, (9, 2))], axis=1)
    corners = rng.uniform(0, 5, (5, 2))
    truths = np.concatenate([corners, corners + rng.uniform(1, 3, (5, 2))], axis=1)
    return anchors, rng.normal(size=(9, 4)), truths
