"""Between PyTorch's tensors and NumPy's arrays."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from ...comparison.host import to_host


def to_tensor(array: Any) -> torch.Tensor:
    """Copy an array to a tensor. int32 becomes int64, which PyTorch's losses and indices demand."""
    host = np.asarray(to_host(array))
    host = np.array(host, np.int64 if host.dtype == np.int32 else host.dtype, order="C")
    if hasattr(ml_dtypes, host.dtype.name):  # PyTorch does not know these as NumPy's, so their bits go.
        return torch.from_numpy(host.view(f"i{host.itemsize}")).view(getattr(torch, host.dtype.name))
    return torch.from_numpy(host)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors among an operation's arguments or results."""
    if isinstance(tree, dict):
        return tensors_in(list(tree.values()))
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


def written_tensors(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Return the arguments that an operation changes.

    Batch norm's schema does not declare that it writes its statistics.
    """
    if op.overloadpacket is torch.ops.aten.native_batch_norm:
        return tensors_in(args[3:5]) if args[5] else []
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | dict(kwargs)
    return tensors_in([given.get(argument.name) for argument in op._schema.arguments if argument.is_write])


def is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def exceeds_32_bits(tensor: torch.Tensor) -> bool:
    """Return whether a tensor holds an integer that JAX has room for only with x64 on."""
    return tensor.dtype == torch.int64 and not torch.equal(tensor.int().long(), tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has its values in a storage of its own, which its strides describe."""
    is_wrapper = hasattr(tensor, "__tensor_flatten__") or torch.nn.parameter.is_lazy(tensor)
    return tensor.layout == torch.strided and not (is_wrapper or tensor.is_quantized or tensor.is_nested)


@contextlib.contextmanager
def pause_recording() -> Iterator[None]:
    """Hide our own use of PyTorch from the recorder, in the middle of a recorded call."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def reads_only_shapes(operation: str) -> bool:
    """Return whether an operation takes no more than a shape and a dtype from its first argument."""
    return operation.endswith("_like") or operation.startswith("new_")
