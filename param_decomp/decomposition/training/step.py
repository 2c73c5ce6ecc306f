"""The train step, on one device or data-parallel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from ..interface import Implementation
from ..target import Target
from .draws import draw
from .losses import Terms, loss_terms
from .state import Settings, State, Trained, optimizers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    """A step's scalars, from before its update. Gradient norms are from before clipping."""

    loss: Array
    terms: Terms[Array]
    gradient_norms: Trained


Step = Callable[[Target[Any], State, Array], tuple[State, Metrics]]


def make_train_step(
    implementation: Implementation, settings: Settings, *, mesh: Mesh | None = None, donate: bool = True
) -> Step:
    """A jitted `state, metrics = step(target, state, tokens)` that donates all of the state.

    With a `mesh`, the rows of `tokens` [B, T] are split over its devices and all else is replicated.
    """
    local = functools.partial(gradients, implementation, settings)

    def train_step(target: Target[Any], state: State, tokens: Array) -> tuple[State, Metrics]:
        length = len(next(iter(state.sources.values())))
        if tokens.ndim != 2 or tokens.shape[1] != length:
            raise ValueError(f"The state was built for tokens of shape (B, {length}), not {tokens.shape}.")
        if mesh is not None and len(tokens) % mesh.size:
            raise ValueError(
                f"A batch of {len(tokens)} rows cannot be split evenly over {mesh.size} devices."
            )
        compute = local if mesh is None else _data_parallel(local, mesh)
        terms, grads = compute(target, state, tokens, jnp.arange(len(tokens)))
        loss = sum(weight * term for weight, term in zip(settings.weights, terms, strict=True))
        norms = Trained(*map(optax.tree.norm, (grads.components, grads.ci_fn, grads.sources)))
        return updated(state, grads, settings), Metrics(jnp.asarray(loss), terms, norms)

    return jax.jit(train_step, donate_argnums=(1,) if donate else ())


def gradients(
    implementation: Implementation,
    settings: Settings,
    target: Target[Any],
    state: State,
    tokens: Array,
    rows: Array,
) -> tuple[Terms[Array], Trained]:
    """The terms on `rows` of the batch, and gradients: of the loss, or for the sources of their own term."""
    random_sources, routes = draw(settings.seed, state.step, rows, tokens.shape[1], dict(state.ci_fn.sizes))
    p = settings.p(state.step)

    def terms_at(parts: Trained) -> Terms[Array]:
        model = implementation(target, parts.components)
        return loss_terms(model, parts.ci_fn, parts.sources, tokens, random_sources, routes, p)

    terms, pull_back = jax.vjp(terms_at, Trained(state.components, state.ci_fn, state.sources))

    def weighted(weights: Terms[float]) -> Trained:
        grads: Trained = pull_back(jax.tree.map(jnp.full_like, terms, weights))[0]
        return grads

    adversarial_only = Terms(faithfulness=0.0, minimality=0.0, stochastic=0.0, adversarial=1.0)
    return terms, dataclasses.replace(weighted(settings.weights), sources=weighted(adversarial_only).sources)


def _data_parallel(local: Callable[..., tuple[Terms[Array], Trained]], mesh: Mesh) -> Callable[..., Any]:
    def on_device(*args: Any) -> tuple[Terms[Array], Trained]:
        terms, grads = local(*args)
        return jax.lax.pmean(terms, mesh.axis_names), _combined(grads, mesh.axis_names)

    whole, split = PartitionSpec(), PartitionSpec(mesh.axis_names)
    # With check_vma, differentiation would itself sum the gradients of replicated values over the devices.
    return jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, whole, split, split), out_specs=whole, check_vma=False
    )


def _combined(grads: Trained, axes: tuple[str, ...]) -> Trained:
    """Each term is a mean over rows or ignores them, so the batch's gradient is the mean of the devices'."""
    mean: Trained = jax.lax.pmean(grads, axes)
    return mean


def updated(state: State, grads: Trained, settings: Settings) -> State:
    def update(part: str) -> tuple[Any, Any]:
        optimizer, value = getattr(optimizers(settings), part), getattr(state, part)
        change, after = optimizer.update(getattr(grads, part), getattr(state.optimizer_states, part), value)
        return optax.apply_updates(value, change), after

    (components, ci_fn, sources), after = zip(*map(update, ("components", "ci_fn", "sources")), strict=True)
    sources = {site: jnp.clip(source, 0, 1) for site, source in sources.items()}
    return State(components, ci_fn, sources, Trained(*after), state.step + 1)
