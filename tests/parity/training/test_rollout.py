import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity


def add(state, batch):
    return jax.tree.map(lambda x: x + batch, state), state["w"].sum()


keeping = jax.jit(add)
donating = jax.jit(add, donate_argnums=0)
BATCHES = [np.float32(1), np.float32(2), np.float32(3)]


def build():
    return {"w": jnp.arange(2.0), "m": jnp.zeros(2)}


def names(error):
    return set(re.findall(r"(?:state|outs|batches)\[\S+\]", str(error.value)))


@pytest.mark.parametrize("step", [add, keeping, donating])
@pytest.mark.parametrize("source", [build(), build, jax.jit(build), jax.tree_util.Partial(build)])
def test_a_rollout_returns_the_last_state_and_each_out(step, source):
    state, outs = parity.rollout(step, source, iter(BATCHES))
    assert (state["w"].tolist(), state["m"].tolist()) == ([6, 7], [6, 6])
    assert outs == [1, 3, 7]


def test_one_batch_can_be_donated_at_every_step():
    batch = jnp.ones(2)
    step = jax.jit(lambda state, batch: (state + batch, 2 * batch), donate_argnums=(0, 1))
    assert parity.rollout(step, batch, [batch] * 3)[0].tolist() == [4, 4]
    assert batch.tolist() == [1, 1]


def test_numpy_state_and_batches_survive_a_step_that_writes_to_them():
    def step(state, batch):
        state += batch
        batch[:] = 0
        return state, None

    state, batch = np.zeros(2), np.ones(2)
    assert parity.rollout(step, state, [batch, batch])[0].tolist() == [2, 2]
    assert not state.any() and batch.all()


def test_a_rollout_can_be_traced_and_differentiated():
    last = lambda state, batches: parity.rollout(donating, state, batches)[1][-1]
    assert jax.jit(last)(build(), BATCHES) == 7
    assert jax.jit(lambda batches: last(build, batches))(jnp.array(BATCHES)) == 7
    assert jax.grad(last, argnums=1)(build(), BATCHES) == [2, 2, 0]


@pytest.mark.parametrize("alias", [lambda x: x, jax.device_put], ids=["the array", "another handle on it"])
def test_a_builder_that_hands_out_shared_buffers_is_stopped_before_it_loses_them(alias):
    weights, key = jnp.arange(2.0), jax.random.key(0)
    with pytest.raises(parity.DonationError, match="same buffers on every call") as caught:
        parity.rollout(
            pytest.fail, lambda: {"w": alias(weights), "m": jnp.zeros(2), "k": alias(key)}, BATCHES
        )
    assert names(caught) == {"state['w']", "state['k']"}
    assert weights.tolist() == [0, 1]


def test_a_cached_builder_is_stopped():
    with pytest.raises(parity.DonationError, match="same buffers on every call"):
        parity.rollout(donating, functools.cache(build), BATCHES)


def test_a_builder_may_read_shared_numpy_arrays():
    memory = np.zeros(64, np.float32)
    aligned = memory[(-memory.ctypes.data % 64) // 4 :][:2]
    state, _ = parity.rollout(donating, lambda: {"w": jax.device_put(aligned), "m": aligned}, BATCHES)
    assert state["w"].tolist() == [6, 6]
    assert not memory.any()


def test_one_array_at_two_leaves_is_an_error_only_if_it_is_donated():
    x = jnp.zeros(2)
    assert parity.rollout(keeping, {"w": x, "m": x}, BATCHES)[1] == [0, 2, 6]
    with pytest.raises(parity.DonationError, match="Step 0") as caught:
        parity.rollout(donating, {"w": x, "m": x}, BATCHES)
    assert names(caught) == {"state['w']", "state['m']"}
    assert not x.is_deleted()


def test_a_step_that_ties_two_leaves_is_caught_at_the_next_step():
    def step(state, batch):
        state, out = donating(state, batch)
        return {"w": state["w"], "m": state["w"]}, out

    with pytest.raises(parity.DonationError, match="Step 1") as caught:
        parity.rollout(step, build, BATCHES)
    assert names(caught) == {"state['w']", "state['m']"}


def test_an_out_that_the_next_step_would_delete_is_named():
    def step(state, batch):
        state, _ = donating(state, batch)
        return state, {"weights": state["w"]}

    with pytest.raises(parity.DonationError) as caught:
        parity.rollout(step, build, BATCHES)
    assert names(caught) == {"state['w']", "outs[0]['weights']"}


def test_a_step_that_returns_what_it_donated_is_named():
    with pytest.raises(parity.DonationError, match="deleted after step 0") as caught:
        parity.rollout(lambda state, batch: (state, donating(state, batch)[1]), build, BATCHES)
    assert names(caught) == {"state['w']", "state['m']"}


def test_deleted_inputs_are_named():
    state = build()
    state["m"].delete()
    for source in state, lambda: build() | {"m": state["m"]}:
        with pytest.raises(parity.DonationError, match=r"state\['m'\]"):
            parity.rollout(donating, source, BATCHES)
    with pytest.raises(parity.DonationError, match=r"batches\[1\]"):
        parity.rollout(donating, build, [1.0, state["m"]])


def test_models_are_states_although_they_are_callable():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    step = eqx.filter_jit(lambda by, model: jax.tree.map(lambda x: x * by, model), donate="all-except-first")
    doubled, _ = parity.rollout(lambda model, by: (step(by, model), None), model, [jnp.float32(2)])
    assert (doubled.weight == 2 * model.weight).all()

    norm, forward = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), nnx.jit(lambda norm, x: norm(x))
    last, _ = parity.rollout(lambda norm, x: (norm, forward(norm, x)), norm, [jnp.ones((2, 1))] * 2)
    assert (last.mean[0], norm.mean[0]) == (0.75, 0)


def test_a_state_that_cannot_be_copied_is_not_changed_in_silence():
    class Trainer:
        def __init__(self):
            self.weights = build()

        def step(self, batch):
            self.weights, out = keeping(self.weights, batch)
            return self, out

    with pytest.raises(TypeError, match=r"changed state\.weights, inside a Trainer"):
        parity.rollout(Trainer.step, Trainer(), BATCHES)
    with pytest.raises(TypeError, match=r"changed args\[0\]\.weights, inside a Trainer"):
        parity.measure(lambda trainer: trainer.step(1.0)[1], Trainer())
    assert parity.rollout(Trainer.step, Trainer, BATCHES)[1] == [1, 3, 7]


def test_misuse_is_explained():
    with pytest.raises(TypeError, match=r"must return a pair \(state, out\), but returned a dict"):
        parity.rollout(lambda state, batch: state, build, BATCHES)
    for batches in {"x": BATCHES}, 3:
        with pytest.raises(TypeError, match="one batch per step"):
            parity.rollout(add, build, batches)


@pytest.mark.slow
@pytest.mark.parity_devices(2)
def test_sharded_faults_are_named_and_never_crash():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    state = jax.device_put(build(), sharding)
    assert parity.rollout(donating, state, BATCHES)[1] == [1, 3, 7]
    for step, source, message in [
        (donating, lambda: state, "same buffers"),
        (donating, {"w": state["w"], "m": state["w"]}, "several leaves"),
        (lambda state, batch: (state, donating(state, batch)[1]), state, "deleted after step 0"),
    ]:
        with pytest.raises(parity.DonationError, match=message):
            parity.rollout(step, source, BATCHES)
    assert state["w"].tolist() == [0, 1]


def test_a_later_step_cannot_change_an_earlier_out():
    metrics = {}

    def in_place(state, batch):
        state["w"] += batch
        metrics.update(w=state["w"], batch=float(batch))
        return state, metrics

    _, outs = parity.rollout(in_place, {"w": np.zeros(1)}, BATCHES)
    assert [(out["w"].item(), out["batch"]) for out in outs] == [(1, 1), (3, 2), (6, 3)]


def test_a_method_of_a_model_can_build_the_state():
    class Model(eqx.Module):
        w: jax.Array

        def init(self):
            return {"w": self.w + 1}

    state, _ = parity.rollout(donating, Model(jnp.zeros(())).init, BATCHES)
    assert state["w"] == 7


def test_a_partial_that_takes_a_batch_is_a_state():
    model = jax.tree_util.Partial(lambda w, x: w * x, jnp.asarray(2.0))
    _, outs = parity.rollout(lambda model, x: (model, model(x)), model, BATCHES)
    assert outs == [2, 4, 6]


def test_a_builder_that_needs_arguments_is_refused():
    with pytest.raises(TypeError, match=r"lambda: init\(key\)"):
        parity.rollout(donating, lambda key: {"w": jax.random.normal(key)}, BATCHES)
