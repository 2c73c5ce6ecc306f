"""Noisy runs side by side. They are the lanes of one `vmap`, and lane 0 has no noise."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from .rules.widths import FLOAT32


class Mode:
    """How a lane makes a decision."""

    OWN = 0  # By itself.
    REPLAY = 1  # As lane 0 does.
    FOLLOW = 2  # By itself, except where the lane before it would have decided otherwise than lane 0.


class Lane(NamedTuple):
    """What one lane does. Outside the `vmap`, each field has a leading axis of lanes."""

    seed: Any  # uint32
    fine_gain: Any  # Multiplies the noise of float32 and float64 operations.
    coarse_gain: Any  # Multiplies the noise of narrower ones.
    modes: Any  # int8[decisions]: a `Mode` for each.
    enabled_ops: Any = None  # bool[operations]: which of them make noise, if not all do.


class OpControls(NamedTuple):
    """What one lane does at one operation. In JAX it is the source of that operation's random errors."""

    seed: Any
    salt: Any  # uint32, which makes this operation's noise independent of any other's.
    fine_gain: Any
    coarse_gain: Any
    mode: Any

    def perturb(
        self, value: Any, size: Any, roundoffs: Any, unit: float, axes: Sequence[int], stream: int
    ) -> Any:
        """Return `value` plus noise. `Step.perturb` describes the arguments."""
        gain = self.coarse_gain if unit > FLOAT32 else self.fine_gain
        salt = self.salt + np.array(stream * 0x3C6EF372 % 2**32, np.uint32)  # Twice the golden ratio.
        return _add_noise(value, size, roundoffs * np.float32(unit), gain, self.seed, salt, tuple(axes))

    def perturb_constant(self, value: Any, roundoffs: float, unit: float) -> Any:
        """Return a constant with the one error that it has in this lane, wherever it occurs."""
        return self._replace(salt=np.array(1, np.uint32)).perturb(value, None, roundoffs, unit, (), 0)


def seeds(first: int, count: int) -> np.ndarray:
    """Return odd seeds for the lanes from number `first` on, from the first round of SplitMix64."""
    bits = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(bits >> np.uint64(32) | np.uint64(1), np.uint32)


@custom_vmap
def lane_zero(value: Any) -> Any:
    """Return the value in lane 0."""
    return value


@lane_zero.def_vmap
def _batch_lane_zero(lanes: int, batched: Sequence[bool], value: Any) -> tuple[Any, bool]:
    return lax.index_in_dim(value, 0, keepdims=False), False


@custom_vmap
def previous_lane(value: Any) -> Any:
    """Return the value in the lane before this one."""
    return value


@previous_lane.def_vmap
def _batch_previous_lane(lanes: int, batched: Sequence[bool], value: Any) -> tuple[Any, bool]:
    return lax.concatenate([value[:1], value[:-1]], 0), True


def uniform_like(like: Any, seed: Any, axes: tuple[int, ...] = ()) -> Any:
    """Draw uniform numbers of mean 0 and variance 1, one for each element of `like`.

    They are a hash of the element's value, since rounding is a function of the value: equal elements
    get equal errors, replicas agree, and loops and shards need no counter. Positions along `axes` are
    hashed in too, where equal elements must differ.
    """
    if jnp.iscomplexobj(like):
        real, imaginary = lax.real(like), lax.imag(like)
        bits = _bits(real) + _bits(imaginary) * np.uint32(0x9E3779B1)
        parts = (_uniform(bits, key, axes, real.dtype) for key in (seed, ~seed))
        return lax.complex(*parts)
    return _uniform(_bits(like), seed, axes, like.dtype)


def _bits(value: Any) -> Any:
    if value.dtype.itemsize == 4:
        return lax.bitcast_convert_type(value, np.uint32)
    bits = lax.bitcast_convert_type(value, np.uint64)
    return lax.convert_element_type(bits ^ (bits >> np.uint64(32)), np.uint32)


def _uniform(bits: Any, seed: Any, axes: tuple[int, ...], dtype: Any) -> Any:
    # Two rounds of multiply and shift, with MurmurHash3's constants; Threefry compiles far more slowly.
    # This is traced for every shape, and lax traces several times faster than operators do.
    for axis in axes:
        bits = lax.add(
            lax.mul(bits, np.uint32(0x9E3779B1)), lax.broadcasted_iota(np.uint32, bits.shape, axis)
        )
    bits = lax.mul(lax.bitwise_xor(bits, seed), np.uint32(0x85EBCA6B))
    bits = lax.mul(lax.bitwise_xor(bits, lax.shift_right_logical(bits, np.uint32(15))), np.uint32(0xC2B2AE35))
    signed = lax.convert_element_type(lax.bitcast_convert_type(bits, np.int32), dtype)
    return lax.mul(signed, np.asarray(math.sqrt(3) / 2**31, dtype))


def clamp_to_finite(value: Any) -> Any:
    """Replace infinities by the largest finite number, so that an infinity plus its noise is not NaN."""
    if jnp.iscomplexobj(value):
        return jnp.where(jnp.isfinite(value), value, 0)
    largest = np.finfo(value.dtype).max
    return lax.clamp(-largest, value, largest)


@functools.partial(jax.jit, static_argnames="axes")
def _add_noise(
    value: Any, size: Any, share: Any, gain: Any, seed: Any, salt: Any, axes: tuple[int, ...]
) -> Any:
    """Add noise whose standard deviation is `gain * share` times |`size`|, or times the value's own size."""
    scale = lax.convert_element_type(gain * share, value.dtype)
    size = clamp_to_finite(value if size is None else size).astype(value.dtype)
    noise = uniform_like(value, lax.mul(seed, salt), axes)
    if size.shape != value.shape or scale.ndim:
        return value + size * (noise * scale)
    return lax.add(value, lax.mul(size, lax.mul(noise, scale)))
