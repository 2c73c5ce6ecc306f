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
from .tied import TiedWeights


class TorchProgram:
    """What `from_torch` returns. Call it with the model's inputs, or call `apply` with weights first."""

    def __init__(self, model: Any, call: Callable[..., Any] | None) -> None:
        self._model, self._call = model, call

    @functools.cached_property
    def weights(self) -> dict[str, jax.Array]:
        """Return copies of the parameters and saved buffers, under their names in the `state_dict`.

        A tied weight stands once, under its first name, and can be read or set by any of its names.
        """
        from .runs import to_jax
        from .weights import first_names, state_of

        state = state_of(self._model)
        names = first_names(state)
        weights = {name: to_jax(x) for name, x in state.items() if names[name] == name}
        others = {name: first for name, first in names.items() if name != first}
        return TiedWeights(weights, others) if others else weights

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        return self._run(None, inputs, keywords)

    def apply(self, weights: Mapping[str, Any], /, *inputs: Any, **keywords: Any) -> Any:
        """Run the model with these weights in place of its own. Entries that the model lacks are ignored."""
        __tracebackhide__ = True
        from .weights import first_names, is_buffer, state_of

        state = state_of(self._model)
        names = first_names(state)
        chosen = _choose_weights(weights, names, {name: tuple(state[name].shape) for name in names.values()})
        if weights and not is_module(self._model):
            raise TypeError(
                "A function has no weights that apply could replace. Give from_torch the module, and the "
                "function as `call`: from_torch(model, lambda model, *inputs: ...)."
            )
        notices().buffers += [weight for name, weight in chosen.items() if is_buffer(state[name])]
        return self._run(chosen, inputs, keywords)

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


def _choose_weights(
    weights: object, first_names: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Any]:
    """Return the value given for each weight, under its first name. Any of its names may have been used."""
    __tracebackhide__ = True
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"apply takes a dict of weights under PyTorch's names first, not a {type(weights).__name__}. "
            "Write apply(program.weights, *inputs), or call the program itself with the inputs alone."
        )
    given = {first_names[name]: name for name in reversed(list(first_names)) if name in weights}
    if missing := [name for name in shapes if name not in given]:
        unknown = [str(name) for name in weights if name not in first_names]
        message = f"The weights lack {', '.join(first_few(missing, 3))}."
        if unknown:
            message += f" They have {', '.join(first_few(unknown, 3))}, which the model has not."
        raise ValueError(message)
    chosen = {name: weights[given[name]] for name in shapes}
    for name, shape in shapes.items():
        if (found := tuple(np.shape(chosen[name]))) != shape:
            raise ValueError(f"The weight {name} has the shape {found}, and the model's has {shape}.")
    for name, first in first_names.items():
        if name in weights and _are_known_to_differ(weights[name], chosen[first]):
            raise ValueError(
                f"{given[first]} and {name} are one tied weight in the model, but were given different "
                "values. Give only one of them."
            )
    return chosen


def _are_known_to_differ(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return False
    return not np.array_equal(to_host(a), to_host(b), equal_nan=True)
