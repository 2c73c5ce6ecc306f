"""Watching PyTorch's dispatcher, to write each operation of a call on a `Tape`."""

import contextlib
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from ...comparison.host import to_host
from ..program import Origin
from ..source import Source, is_users
from .decompositions import agrees, decomposition_of
from .eager import run_eagerly
from .operations import OPERATIONS
from .storages import Storages, constant, new_slot
from .tape import Instruction, Slot, TapePass
from .tensors import (
    is_float,
    numpy_dtype,
    pause_recording,
    reads_only_shapes,
    tensors_in,
    to_tensor,
    written_tensors,
)

# These say where and how a result is stored. Its slot has all that matters of that.
_STORAGE_KEYWORDS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_INDEXING = ("index", "index_put", "_unsafe_index", "_unsafe_index_put")
_MASKS = (torch.bool, torch.uint8)
_DROPOUT_OPS = ("native_dropout", "bernoulli", "bernoulli_")
_CONVERSIONS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.tolist)
# A list of losses is made into a tensor of about this many numbers at most.
_MOST_NUMBERS = 4096


class Recorder(TorchDispatchMode):
    """Writes each operation that PyTorch dispatches on a tape.

    `module` gives the path of the module that is running. Source lines are kept up to `outermost`.
    """

    def __init__(self, module: Callable[[], str], outermost: CodeType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape_pass, self.storages = TapePass(), Storages(self._emit)
        self.dropouts: list[Origin] = []
        # The computed numbers that `item` has handed to Python, and where, for those not seen again since.
        self.numbers: dict[float, Slot] = {}
        self.lost_numbers: dict[object, Origin] = {}
        self._module, self._outermost = module, outermost
        self._origin = Origin((), "", "", False)
        self._origins: dict[int, Origin] = {}  # By the number of the autograd node that each made.
        self._decomposing: list[Any] = []
        self._is_nested = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off already, and turning it off for each operation takes time.

    @contextlib.contextmanager
    def record(self, tape_pass: TapePass, inputs: Sequence[torch.Tensor | None]) -> Iterator[None]:
        """Record the operations of this context as one pass of the tape."""
        self.tape_pass = tape_pass
        for tensor in inputs:
            tape_pass.inputs.append(None if tensor is None else self.declare(tensor))
        with run_eagerly(), _ConversionWatcher(self), self:
            yield

    def declare(self, tensor: torch.Tensor, value: np.ndarray | None = None) -> Slot:
        """Make the slot of an input, or of a weight that has this value."""
        slot = new_slot(tensor, is_float(tensor), value)
        self.storages.bind(tensor, slot)
        return slot

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        """Return the slot that holds a tensor's value.

        A new tensor that holds numbers from `item` is linked to their slots again.
        """
        slot = self.storages.read(tensor)
        if slot.constant is None or slot.is_computed or not self.numbers or tensor.numel() > _MOST_NUMBERS:
            return slot
        numbers = np.broadcast_to(slot.constant, slot.shape).ravel().tolist()
        if not numbers or not all(number in self.numbers for number in numbers):
            return slot
        for number in numbers:
            self.lost_numbers.pop(number, None)
        parts = [self.numbers[number] for number in numbers]
        return self._emit(
            lambda *xs: jnp.hstack([x.ravel() for x in xs]), parts, slot.shape, slot.stored_dtype
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((args, kwargs))
        is_for_shapes = kwargs.get("device") == torch.device("meta") or any(x.is_meta for x in tensors)
        if is_for_shapes or op.namespace == "profiler" or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if odd := [x for x in tensors if x.layout != torch.strided or x.is_quantized or x.is_nested]:
            raise NotImplementedError(f"{op} takes a sparse, quantised or nested tensor of {odd[0].dtype}")
        if self._is_nested:
            return self._record_op(op, args, kwargs)
        self._origin, self._is_nested = self._current_origin(op), True
        try:
            return self._record_op(op, args, kwargs)
        finally:
            self._is_nested = False

    def _record_op(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if op.namespace == "prims" and (form := getattr(op, "impl_aten", None)):
            return self._record_decomposition(op, form, args, kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            with self:
                return op.decompose(*args, **kwargs)
        written = written_tensors(op, args, kwargs)
        is_listed = op.namespace == "aten" and name in OPERATIONS
        if not is_listed and _is_constant(op, name, args, kwargs):
            return self._record_constant(op, name, args, kwargs, written)
        if written and name != "native_batch_norm":
            return self._record_in_place(op, name, args, kwargs, written)
        if is_listed:
            if name in _INDEXING:
                args = (args[0], _without_masks(args[1]), *args[2:])
            row = OPERATIONS[name]
            if name == "topk":
                row = functools.partial(row, chosen=_ties_as_broken(op, *args))
            return self._run_and_record(op, args, kwargs, written, row)
        if name == "_local_scalar_dense":
            return self._record_item(args[0])
        if op.is_view:
            return op(*args, **kwargs)
        return self._record_decomposition(op, decomposition_of(op), args, kwargs)

    def _run_and_record(
        self, op: Any, args: Any, kwargs: Any, written: list[torch.Tensor], in_jax: Any = None
    ) -> Any:
        """Run an operation and put it on the tape. Its results there are those it returns, then writes."""
        slots, keywords = jax.tree.map(
            lambda x: self.slot_of(x) if isinstance(x, torch.Tensor) else x, (args, kwargs)
        )
        result = op(*args, **kwargs)
        made = _returned_tensors(result, written)
        if op.is_view and all(map(self.storages.known_slot, made)):
            return result
        is_computed = any(isinstance(x, Slot) and x.is_computed for x in jax.tree.leaves((slots, keywords)))
        results = [new_slot(x, is_computed) for x in (*made, *written)]
        for tensor, slot in zip(made, results, strict=False):
            self.storages.bind(tensor, slot)
        for tensor, slot in zip(written, results[len(made) :], strict=True):
            self.storages.write(tensor, slot)
        in_pytorch = _on_arrays(op, (slots, keywords))
        if in_jax:
            in_jax = _fit_row(in_jax, result)
        name = op.overloadpacket._qualified_op_name.replace("::", ".")
        self.tape_pass.instructions.append(
            Instruction(name, (slots, keywords), results, self._origin, in_jax, in_pytorch)
        )
        return result

    def _record_decomposition(self, op: Any, form: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        """Record an operation's steps, but go on with its own results, for the sake of their strides.

        A result that the steps do not give is left to PyTorch.
        """
        if form is None or op in self._decomposing:
            return self._run_and_record(op, args, kwargs, [])
        self._decomposing.append(op)
        try:
            with self:
                steps = form(*args, **kwargs)
        except (NotImplementedError, RuntimeError, AssertionError):  # How a decomposition declines a case.
            steps = NotImplemented
        finally:
            self._decomposing.pop()
        if steps is NotImplemented:
            return self._run_and_record(op, args, kwargs, [])
        result = op(*args, **kwargs)
        pairs = zip(result, steps, strict=True) if isinstance(result, list | tuple) else [(result, steps)]
        others = [other if agrees(own, other, args) else None for own, other in pairs if torch.is_tensor(own)]
        note = self.storages.bind
        if any(other is None for other in others):
            result, note = self._run_and_record(op, args, kwargs, []), self.storages.write
        for own, other in zip(tensors_in(result), others, strict=True):
            if other is not None:
                note(own, self._like(own, other))
        return result

    def _record_in_place(
        self, op: Any, name: str, args: Any, kwargs: Any, written: list[torch.Tensor]
    ) -> Any:
        """Record the form of the operation that returns its result, and take that for the new value."""
        pure = getattr(torch.ops.aten, name.removesuffix("_"), None) if op.namespace == "aten" else None
        outs = [argument.name for argument in op._schema.arguments if argument.is_out]
        is_simple = outs or (name.endswith("_") and len(written) == len(tensors_in(args[0])))
        if pure is None or not is_simple:
            return self._run_and_record(op, args, kwargs, written)
        with self:
            new = tensors_in(pure(*args, **{key: x for key, x in kwargs.items() if key not in outs}))
        result = op(*args, **kwargs)
        for tensor, value in zip(written, new, strict=True):
            self.storages.write(tensor, self._like(tensor, value))
        return result

    def _record_constant(
        self, op: Any, name: str, args: Any, kwargs: Any, written: list[torch.Tensor]
    ) -> Any:
        if name in _DROPOUT_OPS:
            self.dropouts.append(self._origin)
        result = op(*args, **kwargs)
        for tensor in _returned_tensors(result, written):
            self.storages.bind(tensor, constant(tensor.zero_() if "empty" in name else tensor))
        for tensor in written:
            self.storages.write(tensor, constant(tensor))
        return result

    def _record_item(self, tensor: torch.Tensor) -> Any:
        number, slot = tensor.item(), self.storages.read(tensor)
        if slot.is_computed and isinstance(number, float):
            self.numbers[number], self.lost_numbers[number] = slot, self._origin
        return number

    def _like(self, tensor: torch.Tensor, value: torch.Tensor) -> Slot:
        """Return the slot of `value`, in the shape and dtype of `tensor`."""
        slot = self.slot_of(value)
        if (tensor.shape, tensor.dtype) == (value.shape, value.dtype):
            return slot
        return self._emit(lambda x: x, [slot], tuple(tensor.shape), numpy_dtype(tensor.dtype))

    def _emit(
        self, function: Callable[..., Any], reads: list[Slot], shape: tuple[int, ...], dtype: np.dtype
    ) -> Slot:
        result = Slot(shape, dtype, any(slot.is_computed for slot in reads))
        in_jax = lambda out, *values: function(*values)
        self.tape_pass.instructions.append(Instruction("view", (reads, {}), [result], self._origin, in_jax))
        return result

    def _current_origin(self, op: Any) -> Origin:
        """Return where in the model an operation comes from.

        One of a backward pass belongs to the line of its forward operation.
        """
        name, node = op.overloadpacket.__name__, torch._C._current_autograd_node()
        if node is not None and (forward := self._origins.get(node._sequence_nr())):
            return Origin(forward.stack, forward.module, name, True)
        origin = Origin(self.stack(), self._module(), name, node is not None)
        self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, origin)  # type: ignore[attr-defined]
        return origin

    def stack(self) -> tuple[Source, ...]:
        """Return the model's lines that are running, innermost first, or PyTorch's if it is built of its
        parts.
        """
        frames, frame = [], inspect.currentframe()
        while frame and frame.f_code is not self._outermost:
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
            frame = frame.f_back
        layers = [place for place in frames if Path(place[0]).parts[-3:-1] == ("nn", "modules")]
        chosen = [place for place in frames if is_users(place[0])] or layers[:1]
        return tuple(Source(file, n, linecache.getline(file, n).strip(), at) for file, n, at in chosen)


class _ConversionWatcher(TorchFunctionMode):
    """Sees a tensor go to NumPy or into a list, which the dispatcher does not."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CONVERSIONS and is_float(args[0]):
            with pause_recording():
                is_computed = self._recorder.storages.read(args[0]).is_computed
            if is_computed and function is torch.Tensor.tolist:  # Mostly to print, as with `item`.
                self._recorder.lost_numbers[object()] = Origin(self._recorder.stack(), "", "tolist", False)
            elif is_computed:
                line = "".join(f" at {Path(x.file).name}:{x.line}" for x in self._recorder.stack()[:1])
                raise NotImplementedError(f"a tensor leaves PyTorch through {function.__name__}(){line}")
        return function(*args, **(kwargs or {}))


def is_recording() -> bool:
    return isinstance(_get_current_dispatch_mode(), Recorder)


def _returned_tensors(result: Any, written: list[torch.Tensor]) -> list[torch.Tensor]:
    return [x for x in tensors_in(result) if not any(x is other for other in written)]


def _is_constant(op: Any, name: str, args: Any, kwargs: Any) -> bool:
    """Return whether the result is a random draw, a fill, or places whose number would change under noise."""
    is_fill = reads_only_shapes(name) or not tensors_in((args, kwargs))
    return is_fill or name == "nonzero" or torch.Tag.nondeterministic_seeded in op.tags


def _without_masks(indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Replace each mask among the indices by the positions that it picked in this run.

    JAX's shapes cannot depend on values.
    """
    places: list[torch.Tensor | None] = []
    for index in indices:
        places += torch.where(index) if index is not None and index.dtype in _MASKS else [index]
    return places


def _ties_as_broken(op: Any, x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *more: Any) -> Any:
    """Return the indices of `topk` if `lax.top_k` may give others, and else None.

    PyTorch breaks ties in an order of its own, and JAX tells NaNs and zeros apart by their signs.
    """
    x = torch.atleast_1d(x)
    indices = op(x, k, dim, largest, *more)[1]
    in_order = x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    has_signs = (x.isnan() | (x == 0) & x.signbit()).any()
    return to_host(indices) if has_signs or not torch.equal(indices, in_order) else None


def _fit_row(row: Callable[..., Any], result: Any) -> Callable[..., Any]:
    """Give a row only the keywords that it knows, and drop the results that PyTorch has left out."""
    left_out = [i for i, x in enumerate(result) if x is None] if isinstance(result, tuple) else []

    def fitted(*args: Any, **kwargs: Any) -> Any:
        made = row(*args, **{key: x for key, x in kwargs.items() if key not in _STORAGE_KEYWORDS})
        return [x for i, x in enumerate(made) if i not in left_out] if left_out else made

    return fitted


def _on_arrays(op: Any, arguments: Any) -> Callable[..., list[np.ndarray]]:
    """Turn an operation into a function of the NumPy arrays that stand for its tensors."""

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        try:
            return run(arrays, is_widened=True)
        except (RuntimeError, NotImplementedError):  # A kernel may exist for half precision alone.
            return run(arrays, is_widened=False)

    def run(arrays: Sequence[np.ndarray], is_widened: bool) -> list[np.ndarray]:
        given = iter(arrays)

        def tensor(slot: Slot) -> torch.Tensor:
            array = np.asarray(next(given))
            is_half = slot.stored_dtype.itemsize < array.itemsize
            if slot.stored_dtype == np.int32:
                return to_tensor(array).int()
            return to_tensor(array if is_half and is_widened else array.astype(slot.stored_dtype))

        args, kwargs = jax.tree.map(lambda x: tensor(x) if isinstance(x, Slot) else x, arguments)
        written = written_tensors(op, args, kwargs)
        with torch.no_grad():
            return [to_host(x) for x in (*_returned_tensors(op(*args, **kwargs), written), *written)]

    return call
