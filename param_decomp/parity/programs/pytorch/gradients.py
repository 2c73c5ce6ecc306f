"""PyTorch's gradients of some outputs, leaving every tensor's `.grad` as it was."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction


def gradients_of(
    outputs: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor], keep: bool
) -> Sequence[torch.Tensor | None]:
    """Return the gradient of each leaf, or None. With `keep`, the graph can be differentiated again.

    A custom function may run a backward pass of its own, as a reentrant checkpoint does. What that finds
    reaches only `.grad`, and `torch.autograd.grad` would miss it.
    """
    nodes = _graph(outputs)
    if not any(isinstance(node, BackwardCFunction) for node in nodes):
        return torch.autograd.grad(outputs, leaves, seeds, retain_graph=keep, allow_unused=True)
    accumulated = [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]
    before = {x: x.grad for x in (*leaves, *accumulated)}
    try:
        for x in before:
            x.grad = None
        torch.autograd.backward(outputs, seeds, retain_graph=keep)
        return [x.grad for x in leaves]
    finally:
        for x, gradient in before.items():
            x.grad = gradient


def _graph(outputs: Sequence[torch.Tensor]) -> set[Any]:
    nodes: set[Any] = set()
    pending = [y.grad_fn for y in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes
