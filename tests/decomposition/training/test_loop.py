"""The loop trains, and pays only for the dispatch of its slow tier. No test here has a time budget."""

import contextlib
import dataclasses
import functools
import threading

import jax
import numpy as np
import PIL.Image
import pytest

from fixtures import tiny, trajectory
from param_decomp import parity
from param_decomp.decomposition.training.figures import write_figure
from param_decomp.decomposition.training.loop import SlowTier, train
from param_decomp.decomposition.training.renderer import Renderer
from param_decomp.decomposition.training.state import Settings, initial_state
from param_decomp.decomposition.training.step import make_train_step
from param_decomp.decomposition.training.summary import BINS, summarize
from param_decomp.decomposition.unstacked import Unstacked

from .. import witness

pytestmark = pytest.mark.xdist_group("pinned-steps")

STEP, inputs = trajectory.pinned_step("unstacked"), trajectory.unstacked_inputs
# Only a guard against hangs.
PATIENCE = 120


def loop(renderer, slow_every=3, on_first=True, steps_done=0, step=STEP):
    tier = SlowTier(Unstacked, renderer, slow_every, on_first)
    return functools.partial(train, step, slow_tier=tier, steps_done=steps_done)


@contextlib.contextmanager
def held_shut(render, capacity=64):
    """A renderer that renders nothing until the block ends."""
    release = threading.Event()

    def held(step, summary):
        assert release.wait(PATIENCE), "The loop waited for the renderer."
        render(step, summary)

    with Renderer(held, capacity) as renderer:
        try:
            yield renderer
        finally:
            release.set()


@pytest.mark.slow
def test_training_lowers_faithfulness_and_both_reconstructions():
    config = dataclasses.replace(tiny.CONFIG, num_hidden_layers=1)
    # More components than the matrices have rank, so that V U can reach W.
    sizes = {"layers.0.self_attn.o_proj": 20, "layers.0.mlp.up_proj": 20}
    model, rng = tiny.draw_model(np.random.default_rng(0), config, sizes), np.random.default_rng(1)
    state = jax.jit(lambda: initial_state(model, Settings(), length=6, key=jax.random.key(0)))()
    target, batches = tiny.on_device((model.target, [tiny.draw_tokens(rng, (8, 6)) for _ in range(300)]))

    _, history = train(make_train_step(Unstacked, Settings()), target, state, batches)
    terms = np.array([metrics.terms for metrics in jax.device_get(history)])
    faithfulness, _, stochastic, adversarial = terms[-20:].mean(axis=0) / terms[:5].mean(axis=0)
    assert faithfulness < 0.05 and stochastic < 0.5 and adversarial < 0.5


@pytest.mark.slow
@pytest.mark.sweep_after(2)
@pytest.mark.parametrize(
    "cadence, expected",
    [
        ({"on_first": False}, [3, 6]),
        ({"on_first": True}, [1, 3, 6]),
        ({"on_first": True, "slow_every": 1}, [1, 2, 3, 4, 5, 6, 7]),
        ({"on_first": True, "steps_done": 7}, [9, 12]),
    ],
)
def test_the_tier_fires_on_its_cadence(cadence, expected):
    fired = []
    with held_shut(lambda step, summary: fired.append(step)) as renderer:
        loop(renderer, **cadence)(*inputs(7))
    assert fired == expected


def test_a_cadence_of_zero_is_refused():
    with pytest.raises(ValueError, match="slow_every must be at least 1"):
        loop(None, slow_every=0)


def test_the_loop_finishes_with_the_renderer_held_shut_and_every_png_arrives_once_it_is_released(tmp_path):
    with held_shut(functools.partial(write_figure, tmp_path)) as renderer:
        state, history = loop(renderer)(*inputs(7))
        assert state.step == len(history) == 7
        assert list(tmp_path.iterdir()) == []

    files = sorted(tmp_path.iterdir())
    assert [file.name for file in files] == ["step-000001.png", "step-000003.png", "step-000006.png"]
    titles = set()
    for step, file in zip((1, 3, 6), files, strict=True):
        with PIL.Image.open(file) as image:
            assert (image.format, image.text["Title"]) == ("PNG", f"Step {step}")
            titles.add(np.array(image)[:30].tobytes())
    assert len(titles) == 3


def test_the_dispatch_time_is_reported_while_nothing_is_rendered():
    rendered = []
    with held_shut(lambda step, summary: rendered.append(step)) as renderer:
        timing = parity.time_dispatch(loop(renderer), *inputs(3))
        assert rendered == []
    print(timing)
    assert 0 < timing.dispatch <= timing.completion and timing.recompiles == 0 and rendered


def test_the_loop_never_waits_for_the_device_though_its_renderer_does():
    read, donated = [], []

    def step(target, state, tokens):
        # On jax 0.8, freeing a donated array that is still pending waits for it, whatever the loop does.
        donated.append(state)
        return STEP(target, state, tokens)

    with Renderer(lambda step, summary: read.append(jax.device_get(summary)), capacity=64) as renderer:
        parity.assert_nonblocking(loop(renderer, step=step), *inputs(7))
    assert read


class Inline:
    """A twin of `Renderer` that does its work inside the loop."""

    def __init__(self, render):
        self.submit = render


def test_a_twin_that_waits_inside_the_loop_fails_at_that_line():
    def wait(step, summary):
        jax.block_until_ready(summary)

    with pytest.raises(parity.DispatchError, match=r"jax.block_until_ready\(summary\)"):
        parity.assert_nonblocking(loop(Inline(wait)), *inputs(1))


@pytest.mark.slow
def test_a_twin_that_renders_inside_the_loop_fails(tmp_path):
    with pytest.raises(parity.DispatchError, match=r"figures\.py"):
        parity.assert_nonblocking(loop(Inline(functools.partial(write_figure, tmp_path))), *inputs(1))


def test_the_steady_loop_compiles_nothing():
    target, state, batches = inputs(8)
    with Renderer(lambda step, summary: jax.device_get(summary)) as renderer:
        state, _ = loop(renderer)(target, state, batches[:1])
        with parity.max_compiles(0):
            state, _ = loop(renderer, steps_done=1)(target, state, batches[1:])
    assert state.step == 8


def test_a_summary_survives_the_donation_of_its_state_and_describes_its_own_step():
    summaries = {}
    with held_shut(summaries.__setitem__) as renderer:
        loop(renderer)(*inputs(7))
    target, state, batches = inputs(3)
    state, _ = train(STEP, target, state, batches)
    parity.assert_close(summaries[3], summarize(Unstacked, target, state, batches[-1]), rtol=0, atol=0)


def test_a_summary_holds_the_density_mean_and_histogram_of_the_importances():
    target, state, (tokens,) = inputs(1)
    _, site_inputs = witness.forward(Unstacked(target, state.components), tokens, {})
    logits = witness.importance_logits(state.ci_fn, site_inputs)
    importances = {site: z.clip(0, 1).astype(np.float32) for site, z in logits.items()}
    expected = {
        "density": {site: (ci > 0).mean(axis=(0, 1), dtype=np.float32) for site, ci in importances.items()},
        "mean_importance": {site: ci.mean(axis=(0, 1)) for site, ci in importances.items()},
        "histogram": np.histogram(np.dstack(list(importances.values())), BINS, (0, 1))[0].astype(np.int32),
    }
    parity.assert_close(vars(summarize(Unstacked, target, state, tokens)), expected)


def test_a_renderers_error_stops_the_loop():
    def broken(step, summary):
        raise OSError("the disk is full")

    with Renderer(broken, capacity=1) as renderer, pytest.raises(OSError, match="rendering step 1"):
        loop(renderer)(*inputs(7))
