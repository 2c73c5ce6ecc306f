"""The trajectory pin catches faults that leave training looking healthy."""

import dataclasses
import functools

import jax
import pytest

from fixtures import trajectory
from param_decomp import parity
from param_decomp.decomposition.training.losses import Terms
from param_decomp.decomposition.training.step import make_train_step
from param_decomp.decomposition.unstacked import Unstacked

# A check that fails runs the pin's reference too, which is the stacked step.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("pinned-steps"),
    pytest.mark.usefixtures("without_diagnosis"),
]


def check(step):
    trajectory.three_steps.check(trajectory.rollout_of(step), convert=trajectory.unstacking)


def failing_leaves(step):
    with pytest.raises(parity.Mismatch) as caught:
        check(step)
    return " ".join(leaf.name for leaf in caught.value.report.leaves if leaf.verdict == "fail")


@jax.jit
def step_with(weights, target, state, tokens):
    """The weights are arguments, so that one compiled program serves every case."""
    settings = dataclasses.replace(trajectory.SETTINGS, weights=weights)
    return make_train_step(Unstacked, settings, donate=False)(target, state, tokens)


@pytest.mark.sweep_after(2)
@pytest.mark.parametrize("term", Terms._fields)
def test_a_loss_weight_off_by_one_percent_fails_in_the_trained_state(term):
    weights = trajectory.SETTINGS.weights
    check(functools.partial(step_with, weights))
    off = weights._replace(**{term: 1.01 * getattr(weights, term)})
    failing = failing_leaves(functools.partial(step_with, off))
    assert "output[1][0].loss" in failing
    assert ("output[0].ci_fn" if term == "minimality" else "output[0].components") in failing


class FrozenDeltas(Unstacked):
    """Its masked forward takes the weight delta for a constant. Faithfulness still trains."""

    def masked_output(self, tokens, masks):
        class Inner(Unstacked):
            def _delta(self, site):
                return jax.lax.stop_gradient(super()._delta(site))

        return Inner(self.target, self.components).masked_output(tokens, masks)


@pytest.mark.sweep
def test_a_stop_gradient_on_the_weight_delta_fails_though_the_first_losses_are_right():
    failing = failing_leaves(make_train_step(FrozenDeltas, trajectory.SETTINGS))
    assert "output[1][0].gradient_norms.components" in failing and "output[1][0].terms" not in failing


def test_one_skipped_source_update_fails():
    def step(target, state, tokens):
        sources = parity.fresh(state.sources)
        after, metrics = trajectory.pinned_step("unstacked")(target, state, tokens)
        kept = jax.tree.map(
            lambda old, new: jax.numpy.where(after.step == 2, old, new), sources, after.sources
        )
        return dataclasses.replace(after, sources=kept), metrics

    failing = failing_leaves(step)
    assert "output[1][2].terms.adversarial" in failing and "output[1][1]" not in failing
