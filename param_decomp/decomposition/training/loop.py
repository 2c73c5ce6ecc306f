"""The training loop and its slow tier. Neither waits for the device."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from jax import Array

from ..interface import Implementation
from ..target import Target
from .renderer import Renderer
from .state import State
from .step import Metrics, Step
from .summary import summarize


@dataclasses.dataclass(frozen=True)
class SlowTier:
    """Hands `renderer` a summary after every `slow_every` steps, and with `on_first` after step 1 too."""

    implementation: Implementation
    renderer: Renderer
    slow_every: int
    on_first: bool = False

    def __post_init__(self) -> None:
        if self.slow_every < 1:
            raise ValueError(f"slow_every must be at least 1, not {self.slow_every}.")

    def after_step(self, number: int, target: Target[Any], state: State, tokens: Array) -> None:
        if number % self.slow_every == 0 or (self.on_first and number == 1):
            self.renderer.submit(number, summarize(self.implementation, target, state, tokens))


def train(
    step: Step,
    target: Target[Any],
    state: State,
    batches: Iterable[Array],
    slow_tier: SlowTier | None = None,
    steps_done: int = 0,
) -> tuple[State, list[Metrics]]:
    """One step on each batch. It consumes `state`, and what it returns may still be pending.

    To resume, give `steps_done`: the loop counts on the host, since reading `state.step` would wait.
    """
    history = []
    for number, tokens in enumerate(batches, start=steps_done + 1):
        state, metrics = step(target, state, tokens)
        history.append(metrics)
        if slow_tier is not None:
            slow_tier.after_step(number, target, state, tokens)
    return state, history
