import dataclasses
import functools

import jax
import numpy as np
import pytest

from fixtures import tiny, trajectory
from param_decomp import parity
from param_decomp.decomposition.conversion import stack_components, unstack_components
from param_decomp.decomposition.training.state import Trained, convert_state, initial_state
from param_decomp.decomposition.training.step import make_train_step, updated
from param_decomp.decomposition.unstacked import Unstacked

pytestmark = pytest.mark.xdist_group("pinned-steps")

SETTINGS = trajectory.SETTINGS
INPUTS = {"stacked": trajectory.inputs, "unstacked": trajectory.unstacked_inputs}


@pytest.mark.parametrize("layout", [pytest.param("stacked", marks=pytest.mark.slow), "unstacked"])
def test_the_step_donates_all_of_the_state_and_nothing_else(layout):
    step, (target, state, batches) = trajectory.pinned_step(layout), INPUTS[layout]()
    parity.assert_donates(step, target, state, batches[0], donated=(1,))
    after, _ = step(target, state, batches[0])
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((target, batches)))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(after)} == {"float32", "int32"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [pytest.param("stacked", marks=pytest.mark.sweep), "unstacked"])
def test_donating_and_not_donating_agree(layout):
    keeping = make_train_step(trajectory.LAYOUTS[layout], SETTINGS, donate=False)
    trajectory.three_steps.check(trajectory.rollout_of(keeping), convert=trajectory.CONVERT[layout])
    target, state, batches = INPUTS[layout]()
    with pytest.raises(parity.DonationError):
        parity.assert_donates(keeping, target, state, batches[0], donated=(1,))


def test_two_states_built_from_the_same_key_are_bit_identical_and_independent():
    model = tiny.on_device(tiny.draw_model(np.random.default_rng(0), trajectory.CONFIG, trajectory.SIZES))
    _, _, batches = trajectory.inputs()

    def build():
        return initial_state(model, SETTINGS, trajectory.LENGTH, jax.random.key(0), trajectory.CI_WIDTH)

    step = functools.partial(trajectory.pinned_step("unstacked"), model.target)
    first, second = build(), build()
    parity.assert_close(first, second, rtol=0, atol=0)
    after_first = step(first, batches[0])
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((second, model)))
    parity.assert_close(step(second, batches[0]), after_first, rtol=0, atol=0)

    assert parity.rollout(step, build, batches)[0].step == 3
    shared = build()
    with pytest.raises(parity.DonationError, match=r"same buffers(?s:.*)components.*\.V"):
        parity.rollout(step, lambda: dataclasses.replace(build(), components=shared.components), batches)


def test_the_first_update_is_clipped_adamw_for_the_parameters_and_clipped_ascent_for_the_sources():
    _, state, _ = jax.device_get(trajectory.inputs())
    spread = {
        site: np.linspace(0, 1, x.size, dtype=x.dtype).reshape(x.shape) for site, x in state.sources.items()
    }
    state = dataclasses.replace(state, sources=spread)
    rng = np.random.default_rng(0)
    # Sizes from far below Adam's epsilon to far above it, so that clipping shows in spite of Adam.
    grads = jax.tree.map(
        lambda x: tiny.normal(rng, *x.shape) * 10 ** tiny.uniform(rng, *x.shape, low=-7, high=0),
        Trained(state.components, state.ci_fn, state.sources),
    )

    def adam(g):
        return g / (np.abs(g) + SETTINGS.adam_epsilon)

    def descended(part, rate):
        values, gradient = getattr(state, part), getattr(grads, part)
        scale = SETTINGS.max_gradient_norm / np.sqrt(sum((g**2).sum() for g in jax.tree.leaves(gradient)))
        assert scale < 0.5
        return jax.tree.map(
            lambda x, g: x - rate * (adam(scale * g) + SETTINGS.weight_decay * x), values, gradient
        )

    climbed = jax.tree.map(
        lambda x, g: x + SETTINGS.source_learning_rate * adam(g), state.sources, grads.sources
    )
    assert any(((source < 0) | (source > 1)).any() for source in climbed.values())
    after = jax.jit(updated, static_argnums=2)(state, grads, SETTINGS)
    parity.assert_close(after.components, descended("components", SETTINGS.learning_rate))
    parity.assert_close(after.ci_fn, descended("ci_fn", SETTINGS.ci_learning_rate))
    parity.assert_close(after.sources, {site: source.clip(0, 1) for site, source in climbed.items()})


def test_a_trained_state_converts_both_ways_without_loss():
    target, state, batches = trajectory.unstacked_inputs()
    state, _ = trajectory.pinned_step("unstacked")(target, state, batches[0])
    back = jax.jit(lambda state: convert_state(convert_state(state, stack_components), unstack_components))
    parity.assert_close(back(state), state, rtol=0, atol=0)


def test_tokens_of_another_length_than_the_sources_are_refused():
    target, state, _ = trajectory.unstacked_inputs()
    with pytest.raises(ValueError, match=r"built for tokens of shape \(B, 5\), not \(4, 1\)"):
        trajectory.pinned_step("unstacked")(target, state, np.zeros((4, 1), np.int32))


def test_a_model_with_no_sites_has_nothing_to_train():
    with pytest.raises(ValueError, match="no decomposed site"):
        initial_state(Unstacked(trajectory.unstacked_inputs()[0], {}), SETTINGS, 5, jax.random.key(0))
