"""Running compiled PyTorch code as plain Python, so that hooks and dispatch modes can watch it.

Dynamo must never meet either. It would trace the hooks, and it skips for good any function that it has seen
under a mode, which breaks `flex_attention` and `torch.cond` for the rest of the process. Those two call
`torch.compile` themselves, around a higher-order operator that we then run in Python.
"""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import eval_frame
from torch._higher_order_ops.flex_attention import sdpa_dense
from torch._higher_order_ops.scan import generic_scan
from torch._ops import HigherOrderOperator
from torch.nn.attention import flex_attention

# The packages whose functions compile a higher-order operator. That changes nothing of what it computes.
_OPERATOR_HOMES = ("torch._higher_order_ops", "torch.nn.attention")


@dataclasses.dataclass
class Bypassed:
    """What ran as plain Python in place of PyTorch's own way."""

    compiled_code: bool = False
    # PyTorch's flex attention refuses, on a CPU, any tensor that has a gradient.
    flex_gradients: bool = False


@contextlib.contextmanager
def run_eagerly() -> Iterator[Bypassed]:
    """Turn `torch.compile` off, and run this thread's higher-order operators in Python."""
    bypassed, thread = Bypassed(), threading.get_ident()

    def choose_compiler(own: Callable[..., Any], compiler: Any) -> Any:
        # Between here and the code that called a compiled function are `replace` and Dynamo's wrapper.
        if compiler and not sys._getframe(3).f_globals.get("__name__", "").startswith(_OPERATOR_HOMES):
            bypassed.compiled_code = True
        return own(compiler)

    def call_operator(own: Callable[..., Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        dense = operator.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)
        form = _PYTHON_FORMS.get(operator.name(), dense)
        return form(*args, **kwargs) if form else own(operator, *args, **kwargs)

    def validate_device(own: Callable[..., Any], *tensors: torch.Tensor) -> None:
        bypassed.flex_gradients |= any(x.requires_grad for x in tensors)

    def replace(owner: Any, name: str, new: Callable[..., Any]) -> Any:
        own = getattr(owner, name)

        def in_this_thread(*args: Any, **kwargs: Any) -> Any:
            return new(own, *args, **kwargs) if threading.get_ident() == thread else own(*args, **kwargs)

        return mock.patch.object(owner, name, in_this_thread)

    with (
        torch.compiler.set_stance("force_eager"),
        replace(eval_frame, "_callback_from_stance", choose_compiler),
        replace(HigherOrderOperator, "__call__", call_operator),
        replace(flex_attention, "_validate_device", validate_device),
        # A compiled module would warn of our hooks, which the user can do nothing about.
        mock.patch.object(torch.nn.modules.module, "_has_any_global_hook", return_value=False, create=True),
    ):
        yield bypassed


def _flex_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *options: Any) -> Any:
    """Under autocast, only the operands are cast. The scores stay in float32."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    with torch.autocast("cpu", enabled=False):
        return sdpa_dense(query.to(dtype), key.to(dtype), value.to(dtype), *options)


def _cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any) -> Any:
    return if_true(*operands) if predicate else if_false(*operands)


def _scan(*args: Any) -> Any:
    return functools.partial(generic_scan, additional_inputs=args[-1])(*args[:-1])


# Other operators have a Python kernel of their own that can run under a dispatch mode.
_PYTHON_FORMS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "scan": _scan,
    "flex_attention": _flex_attention,
}
