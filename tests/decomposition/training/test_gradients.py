"""The step's loss terms and gradients in float64, against the NumPy witness and its finite differences."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from fixtures import tiny, trajectory
from param_decomp import parity
from param_decomp.decomposition.conversion import unstack_components, unstack_target
from param_decomp.decomposition.stacked import Stacked
from param_decomp.decomposition.training.draws import draw
from param_decomp.decomposition.training.losses import Terms
from param_decomp.decomposition.training.state import Trained, convert_state
from param_decomp.decomposition.training.step import gradients
from param_decomp.decomposition.unstacked import Unstacked

from .. import witness

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("float64-gradients")]

SETTINGS = trajectory.SETTINGS
# Half way through the schedule from 1.5 to 0.7.
STEP, P = 2, 1.1
# Central differences then err by about 1e-10, from rounding; truncation adds 1e-12.
NUDGE = 1e-6


@pytest.fixture(params=[pytest.param(Stacked, marks=pytest.mark.sweep), Unstacked])
def evaluate(request):
    """Gives the step's terms and gradients, the trained parts, and the witness as a function of them."""
    with jax.enable_x64():
        yield functools.partial(_evaluate, request.param)


@functools.cache
def _compiled(implementation):
    return jax.jit(functools.partial(gradients, implementation, SETTINGS))


@functools.cache
def _inputs():
    with jax.enable_x64(False):
        target, state, (tokens,) = trajectory.inputs(steps=1)
    target, state = jax.device_get(tiny.on_device((target, state), "float64"))
    rows = np.arange(len(tokens))
    drawn = jax.jit(lambda: draw(SETTINGS.seed, STEP, rows, trajectory.LENGTH, trajectory.SIZES))()
    return (
        target,
        dataclasses.replace(state, step=np.int64(STEP)),
        np.array(tokens),
        rows,
        jax.device_get(drawn),
    )


def _evaluate(implementation, scale, bias):
    stacked_target, state, tokens, rows, drawn = _inputs()
    ci_fn = state.ci_fn
    ci_fn = dataclasses.replace(
        ci_fn, output_weight=ci_fn.output_weight * scale, output_bias=ci_fn.output_bias + bias
    )
    stacked_state = dataclasses.replace(state, ci_fn=ci_fn)
    target, state = unstack_target(stacked_target), convert_state(stacked_state, unstack_components)
    given = (stacked_target, stacked_state) if implementation is Stacked else (target, state)
    terms, grads = jax.device_get(_compiled(implementation)(*given, tokens, rows))
    if implementation is Stacked:
        grads = dataclasses.replace(grads, components=unstack_components(grads.components))

    def witnessed(parts):
        model = Unstacked(target, parts.components)
        return Terms(*witness.loss_terms(model, parts.ci_fn, parts.sources, tokens, *drawn, P))

    _, inputs = witness.forward(Unstacked(target, state.components), tokens, {})
    logits = np.concatenate(list(witness.importance_logits(ci_fn, inputs).values()), axis=-1)
    return terms, grads, Trained(state.components, ci_fn, state.sources), witnessed, logits


def test_each_term_matches_the_witness_with_logits_below_inside_and_above_the_interval(evaluate):
    terms, _, parts, witnessed, logits = evaluate(scale=1, bias=0)
    assert min(np.histogram(logits, [-np.inf, 0, 1, np.inf])[0]) > 20
    parity.assert_close(terms, witnessed(parts))


def test_the_gradient_of_every_leaf_matches_finite_differences(evaluate):
    # Below zero, `lower` leaks a gradient that is no derivative; test_importance.py covers that.
    _, grads, parts, witnessed, logits = evaluate(scale=0.2, bias=0.5)
    assert logits.min() > 0 and (logits > 1).any() and (logits < 1).any()

    rng = np.random.default_rng(0)
    leaves, structure = jax.tree.flatten(parts)
    slopes, differences = {}, {}
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(grads)):
        direction = rng.standard_normal(gradient.shape)
        ahead, behind = (
            witnessed(
                structure.unflatten([*leaves[:index], leaves[index] + by * direction, *leaves[index + 1 :]])
            )
            for by in (NUDGE, -NUDGE)
        )
        weights = Terms(0, 0, 0, adversarial=1) if path[0].name == "sources" else SETTINGS.weights
        name = jax.tree_util.keystr(path)
        slopes[name] = np.sum(gradient * direction)
        differences[name] = np.dot(weights, np.subtract(ahead, behind)) / (2 * NUDGE)
    assert min(map(abs, differences.values())) > 1e-5
    parity.assert_close(slopes, differences, rtol=0, atol=1e-8)
