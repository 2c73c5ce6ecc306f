"""Bringing a leaf to the host as NumPy, and walking it in blocks so that memory does not grow with it."""

import dataclasses
import math
import sys
from collections.abc import Iterator
from typing import Any

import jax
import ml_dtypes
import numpy as np

from .tolerances import is_long
from .trees import is_tensor

# Four float32 pieces of this size stay in cache, and each NumPy call still outlasts its own overhead.
BLOCK = 1 << 16


@dataclasses.dataclass(frozen=True)
class Keys:
    """Typed random keys: their raw words, shaped (*keys, words), and the name of their generator."""

    data: np.ndarray
    impl: str


class Unreadable(ValueError):
    """A leaf has no single value to compare. The message completes the sentence "the leaf ..."."""


def to_host(value: Any) -> Any:
    """Convert an array to NumPy (a view where possible) and typed keys to `Keys`.

    Anything else is returned as it is.
    """
    if type(value) is np.ndarray:
        return value
    if isinstance(value, jax.Array):
        return _from_jax(value)
    if isinstance(value, np.ma.MaskedArray):
        raise Unreadable("is a masked array; compare its .filled() values and its .mask")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    return _from_torch(value) if is_tensor(value) else value


def _from_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        raise Unreadable("is a tensor on the meta device, which has no values")
    if tensor.is_nested:
        raise Unreadable("is a nested tensor; compare its .unbind()")
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch.complex32:  # NumPy has no such dtype, and complex64 holds every value of it.
        tensor = tensor.to(torch.complex64)
    tensor = tensor.resolve_conj().resolve_neg()
    name = str(tensor.dtype).removeprefix("torch.")
    try:
        # ml_dtypes has these under the same names and with the same bits.
        if name == "bfloat16" or name.startswith("float8_"):
            bits = tensor.view(torch.int16 if name == "bfloat16" else torch.int8)
            return np.asarray(bits.numpy().view(getattr(ml_dtypes, name)))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:  # Packed dtypes, and subclasses that wrap other tensors.
        raise Unreadable(
            f"is a {type(tensor).__name__} of {name} that NumPy cannot read ({error}); "
            "convert it to a plain tensor of a common dtype"
        ) from error


def _from_jax(array: jax.Array) -> np.ndarray | Keys:
    if isinstance(array, jax.core.Tracer):
        raise Unreadable("is a tracer, which has no value; compare outside jit, vmap and grad")
    # Reading a donated multi-device array can crash the process, so this comes first.
    if array.is_deleted():
        raise Unreadable("was deleted, most likely by donation; give the step parity.fresh(state)")
    if not isinstance(array.dtype, np.dtype):
        return Keys(to_host(jax.random.key_data(array)), str(jax.random.key_impl(array)))
    if len(array.sharding.device_set) > 1:
        _require_equal_replicas(array)
        if not (array.is_fully_addressable or array.is_fully_replicated):
            from jax.experimental import multihost_utils

            return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    return np.asarray(array)


def _require_equal_replicas(array: jax.Array) -> None:
    """Raise `Unreadable` if the replicas of a shard differ.

    JAX reads one replica of each shard and trusts the rest, so a missing all-reduce would go unseen.
    """
    first: dict[str, jax.Shard] = {}
    pairs = []
    for shard in array.addressable_shards:
        leader = first.setdefault(str(shard.index), shard)
        if leader is shard:
            continue
        ours, theirs = np.asarray(leader.data), np.asarray(shard.data)
        differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
        if differs.any():
            at = np.unravel_index(np.argmax(differs), differs.shape)
            pairs.append(f"{leader.device} holds {ours[at]} where {shard.device} holds {theirs[at]}")
    if pairs:
        raise Unreadable(f"has replicas that disagree: {'; '.join(pairs)}. Is an all-reduce missing?")


def blocks(shape: tuple[int, ...], size: int = BLOCK) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yield the flat offset and the index of consecutive pieces of an array in C order, none above `size`
    elements.
    """
    axis = 0
    while math.prod(shape[axis:]) > size:
        axis += 1
    if axis == 0:
        yield 0, (Ellipsis,)
        return
    inner, length = math.prod(shape[axis:]), shape[axis - 1]
    step = size // inner
    for row, outer in enumerate(np.ndindex(shape[: axis - 1])):
        for start in range(0, length, step):
            yield (row * length + start) * inner, (*outer, slice(start, start + step))


def flat_float64(piece: np.ndarray) -> np.ndarray:
    """Return a flat copy in float64 or complex128, which hold every narrower float exactly."""
    if is_long(piece.dtype):
        return piece.reshape(-1).copy()
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN raises the flag.
        return piece.astype(np.complex128 if piece.dtype.kind == "c" else np.float64).reshape(-1)


def rms(values: np.ndarray) -> float:
    """Compute the root mean square of the finite values, at any scale."""
    sizes = np.abs(flat_float64(values))
    sizes = sizes[np.isfinite(sizes)]
    peak = float(sizes.max(initial=0))
    return peak and peak * math.sqrt(np.mean(np.square(sizes / peak)))


def rms_distance(one: np.ndarray, other: np.ndarray) -> float:
    """Compute the root mean square of the finite differences between two arrays."""
    with np.errstate(all="ignore"):
        return rms(flat_float64(one) - flat_float64(other))
