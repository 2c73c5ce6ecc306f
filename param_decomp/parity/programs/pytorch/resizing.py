"""The backward passes of `interpolate`, for which PyTorch has no decomposition.

Each axis is resized by a matrix. Its weights come from coordinates that are computed in floats, as in
PyTorch, because the rounding of those coordinates is most of the operation's error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .tape import Slot, at_least_float32

_Taps = Callable[[Any], list[Any]]
"""From a place between two samples to the weights of the samples around it, left to right."""

# The slope of PyTorch's cubic filter at a distance of one sample.
_SLOPE = -0.75


def _linear(t: Any) -> list[Any]:
    return [1 - t, t]


def _cubic(t: Any) -> list[Any]:
    near = [((_SLOPE + 2) * d - (_SLOPE + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [((_SLOPE * d - 5 * _SLOPE) * d + 8 * _SLOPE) * d - 4 * _SLOPE for d in (t + 1, 2 - t)]
    return [far[0], *near, far[1]]


def _matrix(taps: _Taps, old: int, new: int, aligns_corners: bool, scale: float | None, dtype: Any) -> Any:
    """Return the matrix that resizes one axis, of shape [new, old].

    Taps beyond an edge read the sample at the edge.
    """
    places = jnp.arange(new, dtype=dtype)
    if aligns_corners:
        places = places * ((old - 1) / max(new - 1, 1))
    else:
        places = (places + 0.5) * (1 / scale if scale else old / new) - 0.5
    left = jnp.floor(places)
    weights = taps(places - left)
    return sum(
        jnp.where(jnp.clip(left.astype(int) + shift, 0, old - 1)[:, None] == np.arange(old), w[:, None], 0)
        for shift, w in enumerate(weights, 1 - len(weights) // 2)
    )


def _backward(
    taps: _Taps, out: Slot, cotangent: Any, _: Sequence[int], shape: Sequence[int], aligns: bool, *scales: Any
) -> Any:
    gradient = cotangent.astype(dtype := at_least_float32(out.dtype))
    for old, scale in zip(shape[2:], [*scales, None, None, None], strict=False):
        if taps is _linear and old == gradient.shape[2]:  # The kernel copies such an axis.
            scale = None
        # Each product takes the first axis that is left, and puts it last.
        matrix = _matrix(taps, old, gradient.shape[2], aligns, scale, dtype)
        gradient = jnp.tensordot(gradient, matrix, (2, 0))
    return gradient


RESIZING: dict[str, Callable[..., Any]] = {
    f"upsample_{name}_backward": functools.partial(_backward, _cubic if "cubic" in name else _linear)
    for name in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")
}
