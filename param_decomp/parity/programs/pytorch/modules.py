"""The modules of one PyTorch call: which is running, and keeping the user's own as they were."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ...comparison.host import to_host
from .recorder import is_recording
from .tensors import pause_recording
from .weights import weights_of


class ModuleTracker:
    """Tracks which module is running, and saves the state of the user's own modules.

    Those are the ones that a function closes over, and that are no part of our copy of the model.
    """

    def __init__(self) -> None:
        self.weights: dict[str, np.ndarray] = {}  # Of the user's own modules.
        self._thread = threading.get_ident()
        self._paths: dict[nn.Module, str] = {}
        self._running: list[str] = []
        self._values: dict[torch.Tensor, torch.Tensor] = {}
        self._gradients: dict[torch.Tensor, torch.Tensor | None] = {}

    def register_paths(self, model: Any) -> None:
        if isinstance(model, nn.Module):
            self._paths |= {module: path or type(model).__name__ for path, module in model.named_modules()}

    def current_path(self) -> str:
        """Return the path of the innermost module that is running."""
        return self._running[-1] if self._running else ""

    @contextlib.contextmanager
    def track(self, with_hooks: bool = True) -> Iterator[None]:
        """Track the modules that this thread runs in this context.

        Afterwards, the user's own get their buffers, weights and gradients back. Compiled code cannot run
        with hooks, and without them that is done for the modules that an earlier call has met.
        """
        hooks, self._thread = nn.modules.module, threading.get_ident()
        # `torch.backends.mkldnn.enabled` cannot be set once PyTorch's test tools have frozen the flags.
        uses_mkldnn, has_fast_path = torch._C._get_mkldnn_enabled(), torch.backends.mha.get_fastpath_enabled()
        # That path puts zeros at padded positions, and is never taken while a call is recorded.
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with contextlib.ExitStack() as stack:
                if with_hooks:
                    stack.enter_context(hooks.register_module_forward_pre_hook(self._enter))
                    stack.enter_context(hooks.register_module_forward_hook(self._leave, always_call=True))
                    stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
                yield
        finally:
            torch._C._set_mkldnn_enabled(uses_mkldnn)
            torch.backends.mha.set_fastpath_enabled(has_fast_path)
            for tensor, value in self._values.items():
                tensor.data.copy_(value)
            for tensor, gradient in self._gradients.items():
                tensor.grad = None if gradient is None else gradient.clone()

    def _enter(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self._running.append("")
        if module not in self._paths:
            self.register_paths(module)
            with pause_recording():
                self._values = {x: x.detach().clone() for x in module.buffers()} | self._values
                gradients = {x: None if x.grad is None else x.grad.clone() for x in module.parameters()}
                self._gradients = gradients | self._gradients
                self.weights = {name: to_host(x) for name, x in weights_of(module).items()} | self.weights
        if isinstance(module, nn.RNNBase) and is_recording():
            torch._C._set_mkldnn_enabled(False)  # It would run all steps as one operation.
        self._running[-1] = self._paths[module]

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()

    def _before_step(self, optimiser: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        stepped = (x for group in optimiser.param_groups for x in group["params"] if x in self._gradients)
        with pause_recording():
            self._values |= {x: x.detach().clone() for x in stepped if x not in self._values}
