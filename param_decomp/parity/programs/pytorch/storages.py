"""Which `Slot` holds a tensor's current value, given that tensors share memory and are changed in place.

A tensor is known by its storage and by where in that it lies, and not by its identity. A write makes every
other view of the storage stale, and such a view is then read anew by its strides.
"""

import dataclasses
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from ...comparison.host import to_host
from .tape import Slot
from .tensors import exceeds_32_bits, numpy_dtype

Emit = Callable[[Callable[..., Any], list[Slot], tuple[int, ...], np.dtype], Slot]
"""Puts a JAX function of some slots on the tape, and returns the slot of its result, of a shape and dtype."""


class _Layout(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    signs: tuple[bool, bool] = False, False  # Whether it is conjugated, and negated, when it is read.

    @classmethod
    def of(cls, x: torch.Tensor) -> "_Layout":
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
        return cls(int(x.storage_offset()), tuple(x.shape), strides, x.dtype, (x.is_conj(), x.is_neg()))

    def order_in(self, length: int) -> list[int] | None:
        """Return the axes from the slowest to the fastest, if this layout fills a storage of this length
        exactly once.
        """
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        sizes = [self.shape[axis] for axis in order]
        dense = [math.prod(sizes[i + 1 :]) if size > 1 else 0 for i, size in enumerate(sizes)]
        fills = math.prod(sizes) == length and dense == [self.strides[axis] for axis in order]
        return order if fills else None

    def places(self) -> Any:
        steps = (lax.broadcasted_iota(int, self.shape, axis) * n for axis, n in enumerate(self.strides))
        return sum(steps, jnp.full(self.shape, self.offset))


@dataclasses.dataclass
class _Content:
    """What the tape knows of one storage.

    `whole` is a view that holds all of that, or None if the tape has never touched the storage.
    """

    whole: tuple[_Layout, Slot] | None
    views: dict[_Layout, Slot]


class Storages:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._contents: weakref.WeakKeyDictionary[Any, _Content] = weakref.WeakKeyDictionary()

    def known_slot(self, tensor: torch.Tensor) -> Slot | None:
        content = self._contents.get(tensor.untyped_storage())
        return content.views.get(_Layout.of(tensor)) if content else None

    def read(self, tensor: torch.Tensor) -> Slot:
        """Return the slot of a tensor's current value.

        A tensor that the tape has never made or changed is a constant.
        """
        content, layout = self._content(tensor), _Layout.of(tensor)
        if layout not in content.views:
            if content.whole is None or not tensor.numel():
                content.views[layout] = constant(tensor)
            else:
                flat = self._flat(content.whole, layout, _length(tensor))
                content.views[layout] = self._emit(
                    lambda flat: _read_view(flat, layout), [flat], layout.shape, flat.stored_dtype
                )
        return content.views[layout]

    def bind(self, tensor: torch.Tensor, slot: Slot) -> None:
        """Note the value of a new tensor, or of a new view."""
        layout = _Layout.of(tensor)
        self._contents.setdefault(tensor.untyped_storage(), _Content((layout, slot), {})).views[layout] = slot

    def write(self, tensor: torch.Tensor, slot: Slot) -> None:
        """Note that a tensor was changed in place."""
        content, layout, length = self._content(tensor), _Layout.of(tensor), _length(tensor)
        if layout.order_in(length) is not None:
            content.whole = layout, slot
        elif tensor.numel():
            everything = tensor.detach().as_strided((length,), (1,), 0)
            flat = self._flat(content.whole, layout, length) if content.whole else constant(everything)
            put = lambda flat, new: flat.at[layout.places()].set(new)
            content.whole = (
                _Layout.of(everything),
                self._emit(put, [flat, slot], (length,), flat.stored_dtype),
            )
        content.views = {layout: slot}

    def _content(self, tensor: torch.Tensor) -> _Content:
        return self._contents.setdefault(tensor.untyped_storage(), _Content(None, {}))

    def _flat(self, whole: tuple[_Layout, Slot], wanted: _Layout, length: int) -> Slot:
        layout, slot = whole
        if (layout.dtype, layout.signs) != (wanted.dtype, wanted.signs):
            raise NotImplementedError("memory is changed in place, and also viewed in another dtype")

        def flat(value: Any) -> Any:
            if (order := layout.order_in(length)) is not None:
                return value.transpose(order).ravel()
            return jnp.zeros(length, value.dtype).at[layout.places()].set(value)

        return self._emit(flat, [slot], (length,), slot.stored_dtype)


def new_slot(tensor: torch.Tensor, is_computed: bool, value: np.ndarray | None = None) -> Slot:
    if tensor.layout != torch.strided or tensor.dtype == torch.complex32:
        raise NotImplementedError(f"JAX has no arrays like this {tensor.layout} tensor of {tensor.dtype}")
    return Slot(tuple(tensor.shape), numpy_dtype(tensor.dtype), is_computed, value, exceeds_32_bits(tensor))


def constant(tensor: torch.Tensor) -> Slot:
    """Make a slot that holds a tensor's current value.

    If the tensor is filled with one number, it holds just that.
    """
    host = to_host(tensor.detach().clone())  # A tensor that NumPy has viewed can never be resized.
    is_filled = host.size and host.flat[0] == host.flat[-1] and (host == host.flat[0]).all()
    return new_slot(tensor, False, np.array(host.flat[0]) if is_filled else host)


def _length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _read_view(flat: Any, layout: _Layout) -> Any:
    if (order := layout.order_in(flat.size)) is None:
        return flat[layout.places()]
    return flat.reshape([layout.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())
