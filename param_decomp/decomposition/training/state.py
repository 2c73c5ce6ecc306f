"""The settings of a run, its optimisers, and the state that a step replaces."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from ..interface import Model
from .importance import ImportanceFunction, random_importance_function
from .losses import Terms

_WEIGHTS = Terms(faithfulness=10.0, minimality=0.001, stochastic=1.0, adversarial=0.5)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults suit a tiny target. docs/internals/model.md describes each."""

    weights: Terms[float] = _WEIGHTS
    p_start: float = 2.0
    p_end: float = 0.5
    p_steps: int = 200
    learning_rate: float = 0.01
    ci_learning_rate: float = 0.003
    source_learning_rate: float = 0.05
    weight_decay: float = 0.01
    max_gradient_norm: float = 1.0
    # With optax's 1e-8, Adam magnifies the rounding of near-zero gradients to whole steps.
    adam_epsilon: float = 1e-6
    seed: int = 0

    def p(self, step: Array) -> Array:
        """The exponent of the minimality term."""
        return jnp.asarray(optax.linear_schedule(self.p_start, self.p_end, self.p_steps)(step))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Trained:
    """One value for each part that is trained: the parts themselves, their gradients, or their optimisers."""

    components: Any
    ci_fn: Any
    sources: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """All that a step replaces, and may therefore donate. The frozen target is no part of it."""

    components: Any
    ci_fn: ImportanceFunction
    sources: dict[str, Array]
    optimizer_states: Trained
    step: Array


def optimizers(settings: Settings) -> Trained:
    def clipped_adamw(learning_rate: float) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(settings.max_gradient_norm),
            optax.adamw(learning_rate, eps=settings.adam_epsilon, weight_decay=settings.weight_decay),
        )

    return Trained(
        components=clipped_adamw(settings.learning_rate),
        ci_fn=clipped_adamw(settings.ci_learning_rate),
        # Sources climb their term.
        sources=optax.chain(
            optax.scale(-1), optax.adam(settings.source_learning_rate, eps=settings.adam_epsilon)
        ),
    )


def initial_state(model: Model, settings: Settings, length: int, key: Array, ci_width: int = 16) -> State:
    """The state before the first step, for sequences of `length` tokens. The model keeps its own buffers."""
    if not model.sizes:
        raise ValueError("The model has no decomposed site, so there is nothing to train.")
    ci_key, *source_keys = jax.random.split(key, 1 + len(model.sizes))
    sources = {
        site: jax.random.uniform(source_key, (length, size + 1), jnp.float32)
        for (site, size), source_key in zip(model.sizes.items(), source_keys, strict=True)
    }
    ci_fn = random_importance_function(model.target.config, model.sizes, ci_width, ci_key)
    components = jax.tree.map(lambda array: jnp.array(array, jnp.float32, copy=True), model.components)
    return state_from(Trained(components, ci_fn, sources), settings)


def state_from(parts: Trained, settings: Settings) -> State:
    """A state at step 0 that takes over the buffers of `parts`."""
    optimizer = optimizers(settings)
    optimizer_states = Trained(
        optimizer.components.init(parts.components),
        optimizer.ci_fn.init(parts.ci_fn),
        optimizer.sources.init(parts.sources),
    )
    return State(parts.components, parts.ci_fn, parts.sources, optimizer_states, jnp.zeros((), jnp.int32))


def convert_state(state: State, convert: Callable[[Any], Any]) -> State:
    """The state in the other layout. `convert` is `stack_components` or `unstack_components`."""

    def is_components(node: object) -> bool:
        return type(node) is type(state.components)

    # Adam's moments have the layout of the components.
    moments = jax.tree.map(
        lambda node: convert(node) if is_components(node) else node,
        state.optimizer_states.components,
        is_leaf=is_components,
    )
    optimizer_states = dataclasses.replace(state.optimizer_states, components=moments)
    return dataclasses.replace(state, components=convert(state.components), optimizer_states=optimizer_states)
