"""One real call of a PyTorch model, on a copy of it, with its gradients if JAX asks for them."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path as File
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from ...comparison.host import to_host
from ...comparison.trees import Path, flatten, is_array, rebuild
from ...reports.report import abridged
from ..notices import Notices, notices
from ..program import Origin
from .outputs import plain_containers
from .recorder import Recorder, is_recording, unrecorded
from .tape import Stretch, Tape
from .tensors import is_float, to_tensor

# A message names this many weights or modules, and counts the rest.
_MOST_NAMED = 3
_MKLDNN: Any = torch.backends.mkldnn


@dataclasses.dataclass(frozen=True)
class Request:
    """What to call. `given` holds any weights, the inputs and the keywords, with arrays at `paths`."""

    model: Any
    call: Callable[..., Any] | None
    given: tuple[Mapping[str, Any] | None, tuple[Any, ...], Mapping[str, Any]]
    paths: list[Path]


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    """The tensors of a model's `state_dict`. One that has several names stands under the first."""
    state = model.state_dict(keep_vars=True) if isinstance(model, nn.Module) else {}
    named = {id(x): (name, x) for name, x in reversed(state.items()) if isinstance(x, torch.Tensor)}
    return {name: x for name, x in state.items() if named.get(id(x), ("",))[0] == name}


def is_buffer(weight: torch.Tensor) -> bool:
    return not isinstance(weight, nn.Parameter)


class Run:
    """It has the methods of a `Replay`. With a `tape`, it also records what it does."""

    def __init__(self, request: Request, tape: Tape | None = None) -> None:
        self.assemble: Callable[[Sequence[Any]], Any] = list
        self._request, self._tape = request, tape
        self._modules = _ModuleWatch()
        self._recorder = Recorder(self._modules.running, Run._called.__code__) if tape else None
        self._inputs: list[torch.Tensor | None] = []  # Those that JAX differentiates.
        self._outputs: list[torch.Tensor] = []

    def forward(self, arrays: Sequence[Any], differentiated: Sequence[bool]) -> tuple[list[Any], None]:
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise TypeError(
                "A PyTorch program runs on real values, so it cannot go under jax.jit, vmap or scan. "
                "Pass it as it is; jax.grad and grad=True do work."
            )
        random_state = torch.get_rng_state()
        with torch.inference_mode(False), torch.enable_grad():
            outputs = self._forward(arrays, differentiated)
        if self._recorder and (dropouts := self._recorder.dropouts):
            places = _some(list(dict.fromkeys(origin.module or _line(origin) for origin in dropouts)))
            raise ValueError(
                f"Dropout is on in the PyTorch model ({places}), so no port can give its outputs. Call "
                "model.eval() first. To train without dropout, set its probabilities to 0."
            )
        if not self._recorder and not torch.equal(random_state, torch.get_rng_state()):
            # Only a recording tells dropout from a harmless draw, such as that of a new layer's weights.
            with contextlib.suppress(NotImplementedError):
                Run(self._request, Tape()).forward(arrays, [False] * len(arrays))
        return outputs, None

    def backward(self, saved: None, cotangents: Sequence[Any]) -> list[Any]:
        """The gradient of each input, or None. A cotangent is None for an output that is not used."""
        pairs = zip(self._outputs, cotangents, strict=True)
        # JAX's cotangents and gradients are the conjugates of PyTorch's.
        seeds = [None if c is None or not y.requires_grad else to_tensor(c).to(y.dtype) for y, c in pairs]
        wanted = [x for x in self._inputs if x is not None]
        used = [(y, seed) for y, seed in zip(self._outputs, seeds, strict=True) if seed is not None]
        if not used or not wanted:
            return [None] * len(self._inputs)
        stretch = Stretch()
        with self._recorder.recording(stretch, seeds) if self._recorder else contextlib.nullcontext():
            outputs, given = zip(*((y, seed.conj()) for y, seed in used), strict=True)
            found = iter(torch.autograd.grad(outputs, wanted, given, retain_graph=True, allow_unused=True))
            gradients = [None if x is None or (g := next(found)) is None else g.conj() for x in self._inputs]
        if self._tape and self._recorder:
            stretch.outputs = [None if g is None else self._recorder.slot_of(g) for g in gradients]
            self._tape.backward = stretch
        return [None if gradient is None else to_jax(gradient) for gradient in gradients]

    def _forward(self, arrays: Sequence[Any], differentiated: Sequence[bool]) -> list[Any]:
        request, recorder, own = self._request, self._recorder, weights_of(self._request.model)
        hosts = dict(zip(request.paths, map(to_host, arrays), strict=True))
        tensors = {path: to_tensor(host) for path, host in hosts.items()}
        if request.given[0] is None:
            before = {name: to_host(weight) for name, weight in own.items()}
            weights = {name: weight.detach().to("cpu", copy=True) for name, weight in own.items()}
        else:
            before, weights = ({name: side[0, name] for name in own} for side in (hosts, tensors))
        for name, weight in own.items():
            if not is_buffer(weight):
                weights[name] = tensors[0, name] = nn.Parameter(weights[name], weight.requires_grad)
        for path, is_wanted in zip(request.paths, differentiated, strict=True):
            is_wanted = is_wanted and not (path[0] == 0 and is_buffer(own[str(path[1])]))
            self._inputs.append(tensors[path].requires_grad_() if is_wanted else None)
        model = _copied(request.model, {id(own[name]): weight for name, weight in weights.items()})
        self._modules.adopt(model)

        context: Any = contextlib.nullcontext()
        if self._tape and recorder:
            for name in own if request.given[0] is None else ():
                recorder.declare(weights[name], before[name])
            context = recorder.recording(self._tape.forward, [tensors[path] for path in request.paths])
        with self._modules.watched(), context:
            # PyTorch refuses to change in place a tensor whose gradient is asked for.
            inputs = {p: x.clone() if x.requires_grad else x for p, x in tensors.items() if p[0] != 0}
            _, args, keywords = rebuild((None, *request.given[1:]), inputs.get)
            returned = self._called(model, args, keywords)
        heard = notices()
        outputs = self._gathered(plain_containers(returned), heard)
        _note_unreturned(weights_of(model), before, outputs, heard)
        if self._tape and recorder:
            self._tape.forward.outputs = [recorder.slot_of(output) for output in self._outputs]
            self._tape.assemble, self._tape.weights = self.assemble, before | self._modules.weights
            heard.notes += [
                f"PyTorch hands a number to Python at {_line(origin)}, so what is computed from it there "
                "counts as exact; keep it as a tensor if the outputs depend on it"
                for origin in recorder.lost_numbers.values()
            ]
        return outputs

    def _called(self, model: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        call = self._request.call
        return call(model, *args, **keywords) if call else model(*args, **keywords)

    def _gathered(self, returned: Any, heard: Notices) -> list[Any]:
        """The arrays among what the call returned. It also sets `assemble`, which puts them back."""
        found: dict[Path, torch.Tensor] = {}
        for path, (name, leaf) in flatten(returned, name="output").items():
            if isinstance(leaf, torch.Tensor):
                found[path] = leaf
            elif is_array(leaf) or isinstance(leaf, float):
                found[path] = to_tensor(leaf)
            elif not isinstance(leaf, int | str | bytes):
                heard.notes.append(f"PyTorch's {name}, a {type(leaf).__name__}, is not compared")
        paths, self._outputs = list(found), list(found.values())
        # The template holds no tensor, so that a tape does not keep PyTorch's graph alive.
        template = rebuild(
            returned, lambda path, x: 0 if path in found else x if isinstance(x, int | str | bytes) else None
        )
        self.assemble = lambda arrays: rebuild(template, dict(zip(paths, arrays, strict=True)).get)
        return [to_jax(tensor) for tensor in self._outputs]


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """A copy, in 32 bits unless x64 is on."""
    host = to_host(tensor)
    narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
    if not is_float(tensor) and not np.array_equal(narrow, host):
        raise ValueError("PyTorch gave integers that do not fit 32 bits. Turn jax_enable_x64 on.")
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return jnp.asarray(narrow)


def _copied(model: Any, replacements: dict[int, Any]) -> Any:
    """A model with other tensors, which stay tied as they were. All else in it is copied too."""
    if not isinstance(model, nn.Module):
        return model
    for module in model.modules():
        for x in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(x, torch.Tensor) and id(x) not in replacements:
                replacements[id(x)] = x.detach().to("cpu", copy=True)
    return copy.deepcopy(model, replacements)


class _ModuleWatch:
    """Follows the modules of a call: which one is running, and those that are not a part of our copy."""

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}  # Of the modules that a function closes over.
        self._paths: dict[nn.Module, str] = {}
        self._running: list[str] = []
        self._buffers: list[tuple[torch.Tensor, torch.Tensor]] = []

    def adopt(self, model: Any) -> None:
        if isinstance(model, nn.Module):
            self._paths |= {module: path or type(model).__name__ for path, module in model.named_modules()}

    def running(self) -> str:
        return self._running[-1] if self._running else ""

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A context after which the buffers of other modules are as they were."""
        hooks, uses_mkldnn = nn.modules.module, _MKLDNN.enabled
        try:
            with (
                hooks.register_module_forward_pre_hook(self._enter),
                hooks.register_module_forward_hook(self._leave, always_call=True),
            ):
                yield
        finally:
            _MKLDNN.enabled = uses_mkldnn
            for buffer, value in self._buffers:
                buffer.data.copy_(value)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if module not in self._paths:
            self.adopt(module)
            with unrecorded():
                self._buffers += [(x, x.detach().clone()) for x in module.buffers()]
                self.weights = {name: to_host(x) for name, x in weights_of(module).items()} | self.weights
        if isinstance(module, nn.RNNBase) and is_recording():
            _MKLDNN.enabled = False  # It would run all steps as one operation.
        self._running.append(self._paths[module])

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()


def _note_unreturned(
    after: Mapping[str, torch.Tensor], before: Mapping[str, np.ndarray], outputs: list[Any], heard: Notices
) -> None:
    buffers = {name: to_host(x) for name, x in after.items() if is_buffer(x) and is_float(x)}
    changed = [
        name for name, x in buffers.items() if name in before and x.tobytes() != before[name].tobytes()
    ]
    returned = {np.asarray(output).tobytes() for output in outputs} if changed else set()
    if lost := [name for name in changed if buffers[name].tobytes() not in returned]:
        heard.weakened.append(
            f"the PyTorch call updates {_some(lost)} and does not return them, so they are not compared; "
            "have `call` return them, or use model.eval()"
        )


def _some(names: list[str]) -> str:
    return ", ".join(abridged(names, _MOST_NAMED))


def _line(origin: Origin) -> str:
    return next((f"{File(line.file).name}:{line.line}" for line in origin.stack), origin.operation)
