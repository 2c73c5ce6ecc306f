"""One real call of a PyTorch model, on a copy of it, with its gradients if JAX asks for them."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path as File
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

from ...comparison.host import to_host
from ...comparison.trees import Path, flatten, is_array, rebuild
from ...reports.findings import Finding, Kind
from ...reports.text import first_few
from ..notices import Notices, notices
from ..program import Origin
from .eager import run_eagerly
from .gradients import gradients_of
from .modules import ModuleTracker
from .outputs import plain_containers
from .recorder import Recorder, is_recording
from .tape import Tape, TapePass
from .tensors import is_float, to_tensor
from .weights import OriginalsGuard, copy_model, is_buffer, require_replaced, weights_of

# A message names this many weights or modules, and counts the rest.
_MOST_NAMED = 3
# PyTorch's hooks, backend flags, compiler and random generator belong to the whole process.
_ONE_CALL_AT_A_TIME = threading.RLock()


@dataclasses.dataclass(frozen=True)
class Request:
    """What to call. `given` holds any weights, the inputs and the keywords, with arrays at `paths`."""

    model: Any
    call: Callable[..., Any] | None
    given: tuple[Mapping[str, Any] | None, tuple[Any, ...], Mapping[str, Any]]
    paths: list[Path]


class Run:
    """One real call of a PyTorch model, with the same methods as a `Replay`.

    With a `tape`, it also records what it does. Compiled code is recorded as plain Python. Without a tape,
    such code is then run once more as it is, since the compiler's results are the ones to compare.
    """

    def __init__(self, request: Request, tape: Tape | None = None) -> None:
        self.assemble: Callable[[Sequence[Any]], Any] = list
        self._request, self._tape = request, tape
        self._modules = ModuleTracker()
        self._recorder = Recorder(self._modules.current_path, Run._call_model.__code__) if tape else None
        self._inputs: list[torch.Tensor | None] = []  # Those that JAX differentiates.
        self._outputs: list[torch.Tensor] = []
        # Set if the call runs compiled code. Its graph is good for one backward pass, and this makes another.
        self._run_compiled: Callable[[], list[Any]] | None = None
        self._is_graph_spent = False

    def forward(self, arrays: Sequence[Any], differentiated: Sequence[bool]) -> tuple[list[Any], None]:
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise TypeError(
                "A PyTorch program runs on real values, so it cannot go under jax.jit, vmap or scan. "
                "Pass it as it is; jax.grad and grad=True do work."
            )
        with _ONE_CALL_AT_A_TIME:
            random_state = torch.get_rng_state()
            with run_eagerly() as bypassed:
                outputs = self._forward(arrays, differentiated)
            has_drawn = not torch.equal(random_state, torch.get_rng_state())
            if bypassed.compiled_code and not (bypassed.flex_gradients or self._recorder or is_recording()):
                self._run_compiled = functools.partial(self._forward, arrays, differentiated)
                torch.set_rng_state(random_state)
                outputs = self._run_compiled()
        if self._recorder and (dropouts := self._recorder.dropouts):
            places = _some(list(dict.fromkeys(origin.module or _line(origin) for origin in dropouts)))
            raise ValueError(
                f"Dropout is on in the PyTorch model ({places}), so no port can give its outputs. Call "
                "model.eval() first. To train without dropout, set its probabilities to 0."
            )
        if has_drawn and not self._recorder:
            # Only a recording tells dropout from a harmless draw, such as that of a new layer's weights.
            with contextlib.suppress(NotImplementedError):
                Run(self._request, Tape()).forward(arrays, [False] * len(arrays))
        return outputs, None

    def backward(self, saved: None, cotangents: Sequence[Any]) -> list[Any]:
        """Return the gradient of each input, or None. A cotangent is None for an output that is not used."""
        with _ONE_CALL_AT_A_TIME:
            if self._run_compiled and self._is_graph_spent:
                self._run_compiled()
            self._is_graph_spent, is_eager = True, not self._run_compiled
            # A checkpoint runs its modules again.
            with run_eagerly() if is_eager else contextlib.nullcontext(), self._modules.track(is_eager):
                return self._backward(cotangents)

    def _backward(self, cotangents: Sequence[Any]) -> list[Any]:
        pairs = zip(self._outputs, cotangents, strict=True)
        # JAX's cotangents and gradients are the conjugates of PyTorch's.
        seeds = [None if c is None or not y.requires_grad else to_tensor(c).to(y.dtype) for y, c in pairs]
        wanted = [x for x in self._inputs if x is not None]
        used = [(y, seed) for y, seed in zip(self._outputs, seeds, strict=True) if seed is not None]
        if not used or not wanted:
            if wanted:
                notices().caveats.append(Finding(Kind.PYTORCH_WITHOUT_GRADIENT))
            if self._tape:
                self._tape.backward = TapePass([None] * len(seeds), [], [None] * len(self._inputs))
            return [None] * len(self._inputs)
        tape_pass = TapePass()
        with self._recorder.record(tape_pass, seeds) if self._recorder else contextlib.nullcontext():
            outputs, given = zip(*((y, seed.conj()) for y, seed in used), strict=True)
            found = iter(gradients_of(outputs, wanted, given, keep=not self._run_compiled))
            gradients = [None if x is None or (g := next(found)) is None else g.conj() for x in self._inputs]
        if self._tape and self._recorder:
            tape_pass.outputs = [None if g is None else self._recorder.slot_of(g) for g in gradients]
            self._tape.backward = tape_pass
        return [None if gradient is None else to_jax(gradient) for gradient in gradients]

    @torch.inference_mode(False)
    @torch.enable_grad()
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
        self._inputs = []
        for path, is_wanted in zip(request.paths, differentiated, strict=True):
            is_wanted = is_wanted and not (path[0] == 0 and is_buffer(own[str(path[1])]))
            self._inputs.append(tensors[path].requires_grad_() if is_wanted else None)
        model = copy_model(
            request.model, {own[name]: x for name, x in weights.items()}, request.given[0] is not None
        )
        self._modules.register_paths(model)
        guard: Any = contextlib.nullcontext()
        if request.given[0] is not None:
            if own:
                require_replaced(model, weights)
            guard = guard if self._run_compiled else OriginalsGuard(own)
        elif not jax.config.read("jax_enable_x64") and any(x.dtype == torch.float64 for x in own.values()):
            raise ValueError("The model is in float64, which JAX has only with jax_enable_x64. Turn that on.")

        context: Any = contextlib.nullcontext()
        if self._tape and recorder:
            for name in own if request.given[0] is None else ():
                recorder.declare(weights[name], before[name])
            context = recorder.record(self._tape.forward, [tensors[path] for path in request.paths])
        collected = notices()
        with self._modules.track(with_hooks=not self._run_compiled):
            with guard, context:
                # PyTorch refuses to change in place a tensor whose gradient is asked for.
                inputs = {p: x.clone() if x.requires_grad else x for p, x in tensors.items() if p[0] != 0}
                _, args, keywords = rebuild((None, *request.given[1:]), inputs.get)
                returned = self._call_model(model, args, keywords)
            flatten(returned)  # This refuses a tree that is too deep for the walks below.
            outputs = self._gather_outputs(plain_containers(returned), collected)
        _note_unreturned(weights_of(model), before, outputs, collected)
        if self._tape and recorder:
            self._tape.forward.outputs = [recorder.slot_of(output) for output in self._outputs]
            self._tape.assemble, self._tape.weights = self.assemble, before | self._modules.weights
            collected.caveats += [
                Finding(Kind.NUMBER_LEAVES_PYTORCH, place=_line(origin))
                for origin in recorder.lost_numbers.values()
            ]
        return outputs

    def _call_model(self, model: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        call = self._request.call
        return call(model, *args, **keywords) if call else model(*args, **keywords)

    def _gather_outputs(self, returned: Any, collected: Notices) -> list[Any]:
        """Return the arrays among what the call returned. It also sets `assemble`, which puts them back."""
        found: dict[Path, torch.Tensor] = {}
        for path, (name, leaf) in flatten(returned, name="output").items():
            if isinstance(leaf, torch.Tensor):
                found[path] = leaf
            elif is_array(leaf) or isinstance(leaf, float):
                found[path] = to_tensor(leaf)
            elif not isinstance(leaf, int | str | bytes):
                collected.caveats.append(
                    Finding(Kind.PYTORCH_OBJECT_IGNORED, name=name, type=type(leaf).__name__)
                )
        paths, self._outputs = list(found), list(found.values())
        # The template holds no tensor, so that a tape does not keep PyTorch's graph alive.
        template = rebuild(
            returned, lambda path, x: 0 if path in found else x if isinstance(x, int | str | bytes) else None
        )
        self.assemble = lambda arrays: rebuild(template, dict(zip(paths, arrays, strict=True)).get)
        return [to_jax(tensor) for tensor in self._outputs]


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """Copy a tensor to JAX, in 32 bits unless x64 is on."""
    # A gradient that is known to be zero may have no memory.
    host = to_host(torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor._is_zerotensor() else tensor)
    narrow = host.astype(jax.dtypes.canonicalize_dtype(host.dtype))
    if not is_float(tensor) and not np.array_equal(narrow, host):
        raise ValueError("PyTorch gave integers that do not fit 32 bits. Turn jax_enable_x64 on.")
    with jax.ensure_compile_time_eval(), jax.transfer_guard("allow"):
        return jnp.asarray(narrow)


def _note_unreturned(
    after: Mapping[str, torch.Tensor],
    before: Mapping[str, np.ndarray],
    outputs: list[Any],
    collected: Notices,
) -> None:
    buffers = {name: to_host(x) for name, x in after.items() if is_buffer(x) and is_float(x)}
    changed = [
        name for name, x in buffers.items() if name in before and x.tobytes() != before[name].tobytes()
    ]
    returned = {np.asarray(output).tobytes() for output in outputs} if changed else set()
    if lost := [name for name in changed if buffers[name].tobytes() not in returned]:
        collected.caveats.append(Finding(Kind.STATISTICS_NOT_RETURNED, names=lost))


def _some(names: list[str]) -> str:
    return ", ".join(first_few(names, _MOST_NAMED))


def _line(origin: Origin) -> str:
    return next((f"{File(line.file).name}:{line.line}" for line in origin.stack), origin.operation)
