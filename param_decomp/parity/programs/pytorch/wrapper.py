"""`from_torch`: a PyTorch model or function as a program that takes and returns JAX arrays."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from ...comparison.host import to_host
from ...comparison.trees import flatten, is_array
from ...reports.text import first_few
from ..notices import notices
from .recordings import current_recordings
from .tape import Replay


class TorchProgram:
    """What `from_torch` returns. Call it with the model's inputs, or call `apply` with weights first."""

    def __init__(self, model: Any, call: Callable[..., Any] | None) -> None:
        self._model, self._call = model, call

    @functools.cached_property
    def weights(self) -> dict[str, jax.Array]:
        """Return copies of the parameters and saved buffers, under their names in the `state_dict`.

        A tied weight stands once, under its first name.
        """
        from .modules import weights_of
        from .runs import to_jax

        return {name: to_jax(weight) for name, weight in weights_of(self._model).items()}

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return self._run(None, inputs, keywords)

    def apply(self, weights: Mapping[str, Any], /, *inputs: Any, **keywords: Any) -> Any:
        """Run the model with these weights in place of its own. Entries that the model lacks are ignored."""
        __tracebackhide__ = True
        from .modules import weights_of
        from .runs import is_buffer

        own = weights_of(self._model)
        _require_weights(weights, {name: tuple(weight.shape) for name, weight in own.items()})
        notices().buffers += [weights[name] for name, weight in own.items() if is_buffer(weight)]
        return self._run({name: weights[name] for name in own}, inputs, keywords)

    def __repr__(self) -> str:
        return f"<from_torch({getattr(self._model, '__name__', type(self._model).__name__)})>"

    def _run(self, weights: Mapping[str, Any] | None, inputs: Sequence[Any], keywords: Any) -> Any:
        __tracebackhide__ = True
        from .runs import Request, Run

        notices().is_pytorch = True
        given = weights, tuple(inputs), keywords
        leaves = {path: _as_array(leaf.value) for path, leaf in flatten(given).items()}
        arrays = {path: leaf for path, leaf in leaves.items() if is_array(leaf)}
        values, recordings = list(arrays.values()), current_recordings()
        runner: Replay | Run
        if recordings and recordings.is_replaying:
            runner = recordings.next_replay()
            may_differentiate = runner.has_backward
        else:
            runner = Run(
                Request(self._model, self._call, given, list(arrays)),
                recordings.new_tape() if recordings else None,
            )
            may_differentiate = any(isinstance(value, jax.core.Tracer) for value in values)
        outputs = _differentiable(runner)(*values) if may_differentiate else _forward(runner, *values)
        return runner.assemble(outputs)


def from_torch(model_or_fn: Callable[..., Any], call: Callable[..., Any] | None = None) -> TorchProgram:
    """Wrap a PyTorch module or function as a program on JAX arrays, to use as a reference or a candidate.

    `call(model, *tensors)` picks what to run and return. It gets a copy of the module, which it may change or
    train. PyTorch is first imported when the program is used.
    """
    __tracebackhide__ = True
    if not callable(model_or_fn) and not is_module(model_or_fn):
        raise TypeError(
            f"from_torch takes a torch.nn.Module or a function, not a {type(model_or_fn).__name__}."
        )
    if call is not None and not callable(call):
        raise TypeError(f"call must be a function of the model and its inputs, not a {type(call).__name__}.")
    owner = getattr(model_or_fn, "__self__", None)
    if is_module(owner) and call is None:
        name = model_or_fn.__name__
        return TorchProgram(owner, lambda model, /, *args, **kwargs: getattr(model, name)(*args, **kwargs))
    return TorchProgram(model_or_fn, call)


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def _as_array(leaf: Any) -> Any:
    """Convert a NumPy array or a tensor to JAX's dtype for it, so that both sides see the same values."""
    if isinstance(leaf, jax.Array):
        return leaf
    host = to_host(leaf)
    if not isinstance(host, np.ndarray) or host.dtype.kind in "OSU":
        return leaf
    return host.astype(jax.dtypes.canonicalize_dtype(host.dtype), copy=False)


def _forward(runner: Any, *arrays: Any) -> Any:
    return runner.forward(arrays, [False] * len(arrays))[0]


def _differentiable(runner: Any) -> Callable[..., list[Any]]:
    """Wrap the run as a function whose gradients, when JAX asks for them, are PyTorch's."""

    function = jax.custom_vjp(lambda *arrays: _forward(runner, *arrays))

    def forward(*primals: Any) -> Any:
        wanted = [x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact) for x in primals]
        return runner.forward([x.value for x in primals], wanted)

    def backward(saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(runner.backward(saved, [None if isinstance(x, SymbolicZero) else x for x in cotangents]))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _require_weights(weights: object, shapes: Mapping[str, tuple[int, ...]]) -> None:
    __tracebackhide__ = True
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"apply takes a dict of weights under PyTorch's names first, not a {type(weights).__name__}. "
            "Write apply(program.weights, *inputs), or call the program itself with the inputs alone."
        )
    if missing := [name for name in shapes if name not in weights]:
        unknown = [str(name) for name in weights if name not in shapes]
        message = f"The weights lack {', '.join(first_few(missing, 3))}."
        if unknown:
            message += f" They have {', '.join(first_few(unknown, 3))}, which the model has not."
        raise ValueError(message)
    for name, shape in shapes.items():
        if (found := tuple(np.shape(weights[name]))) != shape:
            raise ValueError(f"The weight {name} has the shape {found}, and the model's has {shape}.")
