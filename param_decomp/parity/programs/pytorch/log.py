"""A log of PyTorch's operations in code that we do not call, from which one tensor's making is run again.

It only looks on, so that the code behaves as it does unwatched. A `Recorder` sees the second run.
"""

import contextlib
import dataclasses
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from ...comparison.host import to_host
from ..source import is_users
from .tensors import written_tensors

# An entry takes about this much memory.
_BYTES_PER_ENTRY = 20_000
_COPYING = ("_to_copy", "clone", "copy_", "lift_fresh", "lift_fresh_copy", "_unsafe_view")


@dataclasses.dataclass(eq=False)
class _Handle:
    """A tensor. Those that share memory have one `memory`. An input has the `values` that it first held."""

    memory: object
    dtype: torch.dtype
    strides: tuple[int, ...]
    values: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class _Entry:
    op: Any
    arguments: Any
    results: list[_Handle | None]
    changes: set[object]  # The memory that it makes, views or writes.
    place: tuple[str, int] | None

    @property
    def reads(self) -> list[_Handle]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, _Handle)]


@dataclasses.dataclass(frozen=True)
class Making:
    """The operations behind a tensor. Call it with tensors that hold its `inputs`."""

    entries: list[_Entry]
    handles: list[_Handle]
    result: _Handle

    @property
    def inputs(self) -> list[Any]:
        return [handle.values for handle in self.handles]

    @property
    def has_doubles(self) -> bool:
        handles = (*self.handles, *(x for entry in self.entries for x in entry.results if x))
        return any(x.dtype in (torch.float64, torch.complex128) for x in handles)

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        tensors = {handle: _laid_out_as(handle, x) for handle, x in zip(self.handles, inputs, strict=True)}
        for entry in self.entries:
            args, kwargs = tree_map(lambda x: tensors[x] if isinstance(x, _Handle) else x, entry.arguments)
            results = tree_leaves(_caller_at(entry.place)(entry.op, args, kwargs))
            tensors.update((handle, x) for handle, x in zip(entry.results, results, strict=True) if handle)
        return tensors[self.result]


class OperationLog(TorchDispatchMode):
    """Logs each operation until it has used its `megabytes`. Random draws are inputs, and are not logged."""

    supports_higher_order_operators = True

    def __init__(self, megabytes: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._entries: list[_Entry] = []
        self._handles: weakref.WeakKeyDictionary[Any, dict[Any, _Handle]] = weakref.WeakKeyDictionary()
        self._room, self.is_paused = megabytes * 1e6, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @property
    def is_full(self) -> bool:
        return self._room < 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        earlier, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = earlier

    def making_of(self, tensor: torch.Tensor) -> Making | None:
        """Find the operations behind a tensor's present value, or None if they only move values."""
        if (result := self._known(tensor)) is None:
            return None
        needed, entries = {result.memory}, []
        for entry in reversed(self._entries):
            if not needed.isdisjoint(entry.changes):
                needed.update(handle.memory for handle in entry.reads)
                entries.append(entry)
        if all(x.op.is_view or x.op.overloadpacket.__name__ in _COPYING for x in entries):
            return None
        inputs = dict.fromkeys(x for entry in entries[::-1] for x in entry.reads if x.values is not None)
        return Making(entries[::-1], list(inputs), result)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs, arguments = kwargs or {}, None
        if self.is_paused or self.is_full:
            return op(*args, **kwargs)
        # A tensor of an unusual kind has no handle, and what is made of it then counts as an input.
        with contextlib.suppress(Exception), self.paused():
            if torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name():
                arguments = tree_map(lambda x: self._read(x) if torch.is_tensor(x) else x, (args, kwargs))
        result = op(*args, **kwargs)
        with contextlib.suppress(Exception):
            self._note(op, arguments, result, written_tensors(op, args, kwargs))
        return result

    def _note(self, op: Any, arguments: Any, result: Any, written: list[Any]) -> None:
        results = tree_leaves(result)
        if arguments is None:
            for tensor in filter(torch.is_tensor, (*results, *written)):
                self._handles.pop(tensor.untyped_storage(), None)
            return
        handles = [self._bind(x) if torch.is_tensor(x) else None for x in results]
        changes = {x.memory for x in (*handles, *map(self._known, written)) if x}
        self._entries.append(_Entry(op, arguments, handles, changes, _users_line()))
        self._room -= _BYTES_PER_ENTRY

    def _known(self, tensor: torch.Tensor) -> _Handle | None:
        return self._handles.get(tensor.untyped_storage(), {}).get(_layout(tensor))

    def _read(self, tensor: torch.Tensor) -> _Handle:
        if known := self._known(tensor):
            return known
        values = np.array(to_host(tensor))
        self._room -= values.nbytes
        handle = _Handle(object(), tensor.dtype, tuple(tensor.stride()), values)
        self._handles.setdefault(tensor.untyped_storage(), {})[_layout(tensor)] = handle
        return handle

    def _bind(self, tensor: torch.Tensor) -> _Handle:
        views = self._handles.setdefault(tensor.untyped_storage(), {})
        memory = next(reversed(views.values())).memory if views else object()
        return views.setdefault(_layout(tensor), _Handle(memory, tensor.dtype, tuple(tensor.stride())))


def _layout(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()


def _laid_out_as(handle: _Handle, tensor: torch.Tensor) -> torch.Tensor:
    """Give an input its dtype and the order of its axes in memory, on which a later `view` depends."""
    order = sorted(range(tensor.ndim), key=lambda axis: -handle.strides[axis])
    tensor = tensor.to(handle.dtype)
    if order == sorted(order):
        return tensor
    return tensor.permute(order).contiguous().permute(np.argsort(order).tolist())


def _users_line() -> tuple[str, int] | None:
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
    return None


def _caller_at(place: tuple[str, int] | None) -> Callable[..., Any]:
    """Make a function that calls an operation from the line that first did, where a `Recorder` looks."""
    call = lambda op, args, kwargs: op(*args, **kwargs)
    if place is None:
        return call
    return types.FunctionType(call.__code__.replace(co_filename=place[0], co_firstlineno=place[1]), {})
