import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity


def update(state, rate):
    return jax.tree.map(lambda x: x * rate, state)


def donating(fn):
    return jax.jit(fn, donate_argnums=0)


step = donating(update)


@pytest.fixture
def state():
    return {"w": jnp.arange(4.0), "m": jnp.ones((2, 2))}


def failure(*args, **options):
    with pytest.raises(parity.DonationError) as caught:
        parity.assert_donates(*args, **options)
    return str(caught.value)


def test_a_donating_step_passes_while_a_numpy_view_of_its_input_is_alive(state):
    view = np.asarray(state["w"])
    parity.assert_donates(step, state, 2.0)
    assert state["w"].tolist() == view.tolist() == [0, 1, 2, 3]


def test_two_donating_implementations_share_one_input_while_a_numpy_view_of_it_is_alive(state):
    view = np.asarray(state["w"])
    divide = donating(lambda state, rate: jax.tree.map(lambda x: x / (1 / rate), state))
    assert parity.assert_parity(divide, step, state, 3.0).ok
    assert state["w"].tolist() == view.tolist() == [0, 1, 2, 3]
    assert not state["m"].is_deleted()


def test_a_mutating_step_with_another_momentum_fails_on_its_statistics():
    def forward(momentum):
        def call(norm, x):
            norm.momentum = momentum
            return nnx.jit(lambda norm, x: norm(x), donate_argnums=0)(norm, x)

        return call

    norm, x = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), jnp.array([[0.3, 1.7], [2.1, -0.4], [1.2, 0.9]])
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_parity(forward(0.5), forward(0.9), norm, x)
    assert {leaf.name.split(".")[1] for leaf in caught.value.report.bad_leaves} == {"mean", "var"}
    assert not norm.mean[...].any()


def test_keys_counters_empty_and_untouched_leaves_pass():
    def advance(state):
        return state | {"key": jax.random.fold_in(state["key"], 1), "count": state["count"] + 1}

    state = {"key": jax.random.key(0), "count": jnp.array(0), "none": jnp.ones(0), "frozen": jnp.ones(3)}
    parity.assert_donates(donating(advance), state)


@pytest.mark.parametrize("fn", [update, jax.jit(update), lambda state, rate: state])
def test_a_step_that_does_not_donate_fails(fn, state):
    message = failure(fn, state, 2.0)
    assert "2 of 2" in message and "The step does not donate it" in message
    assert "args[0]['w']" in message and "args[0]['m']" in message


def test_the_leaf_whose_dtype_changed_is_named_when_another_took_its_buffer():
    narrowing = donating(lambda s: {"a": s["a"].astype("float16"), "b": s["b"] + s["a"]})
    assert "output['a'] is float16[4]" in failure(narrowing, {"a": jnp.ones(4), "b": jnp.zeros(4)})


def viewing(state, rate):
    view = np.asarray(state["w"])
    return step(state, rate), view.size


@pytest.mark.parametrize(
    "fn, reason",
    [
        (donating(lambda s, r: update(s, r) | {"w": s["w"].astype("float16")}), "output['w'] is float16[4]"),
        (donating(lambda s, r: update(s, r) | {"w": s["w"][:2]}), "shape and dtype, float32[4]"),
        (donating(lambda s, r: {"m": s["m"] * r, "w": jnp.full(4, r, "float32")}), "does not use it"),
        (viewing, "holds a view"),
    ],
    ids=["dtype", "shape", "unused", "view"],
)
def test_an_ignored_donation_is_named_with_its_reason(fn, reason, state):
    message = failure(fn, state, 2.0)
    assert reason in message
    assert "args[0]['w']" in message and "args[0]['m']" not in message


def test_a_donation_inside_another_jit_is_named(state):
    assert "heeds the outermost" in failure(jax.jit(lambda s, r: step(s, r)), state, 2.0)


def test_a_numpy_leaf_is_named(state):
    assert "jnp.array:\n  args[0]['w']" in failure(step, state | {"w": np.ones(4, "float32")}, 2.0)


def test_deleting_is_not_reusing(state):
    def wasteful(state):
        new = jax.block_until_ready(update(state, 2.0))
        state["w"].delete()
        return new

    assert "2 of 2" in failure(wasteful, state)


def test_one_buffer_at_two_leaves_names_both(state):
    assert "twice, as args[0]['w'] and args[0]['m']" in failure(step, state | {"m": state["w"]}, 2.0)


def test_a_buffer_both_donated_and_kept_names_both():
    x, scale = jnp.ones(2), donating(lambda x, rates: x * rates[0] * rates[1])
    assert "donated as args[0], but kept as args[1][1]" in failure(scale, x, [x + 1, jax.device_put(x)])
    parity.assert_donates(scale, x + 1, [x, x])


def test_deleted_arrays_are_named(state):
    assert "output[1]['w']" in failure(lambda s, r: (step(s, r), s), state, 2.0)
    state["m"].delete()
    assert "Already deleted: args[0]['m']" in failure(step, state, 2.0)


def test_equinox_donates_all_except_the_first():
    def scale(rate, model):
        arrays, static = eqx.partition(model, eqx.is_array)
        return eqx.combine(update(arrays, rate), static)

    model, rate = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), jnp.float32(2)
    jitted = eqx.filter_jit(scale, donate="all-except-first")
    parity.assert_donates(jitted, rate, model, donated=1)
    assert "1 of 5" in failure(jitted, rate, model, donated=(0, -1))
    assert "args[1].layers[0].weight" in failure(eqx.filter_jit(scale), rate, model, donated=(1,))


def test_equinox_donates_an_optimisers_count_although_a_hidden_result_takes_its_buffer():
    advance = lambda state: {"w": 2 * state["w"], "count": state["count"] + 1}
    state = {"w": jnp.ones(3), "count": jnp.zeros((), "int32")}
    parity.assert_donates(eqx.filter_jit(advance, donate="all"), state)
    assert "2 of 2" in failure(eqx.filter_jit(advance), state)


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Param(jnp.ones((2, 3)))
        self.head = self.embed


def test_a_mutating_nnx_step_donates_its_tied_weights():
    def train(model):
        model.embed[...] *= 2
        return model.head[...].sum()

    model = Tied()
    parity.assert_donates(nnx.jit(train, donate_argnums=0), model)
    assert "The step does not donate it" in failure(nnx.jit(train), model)
    assert model.head[...].sum() == 6


def test_nothing_to_check_is_never_a_pass(state):
    assert "args[1] holds no array" in failure(step, state, 2.0, donated=(0, 1))
    for donated in (), (2,), "state":
        with pytest.raises(ValueError, match="positions among the step's 2"):
            parity.assert_donates(step, state, 2.0, donated=donated)


@pytest.mark.slow
@pytest.mark.parity_devices(2)
def test_sharded_donation(state):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, everywhere = NamedSharding(mesh, P("data")), NamedSharding(mesh, P())
    state = jax.device_put(state, {"w": rows, "m": everywhere})
    parity.assert_donates(step, state, 2.0)
    assert "2 of 2" in failure(jax.jit(update), state, 2.0)
    message = failure(jax.jit(update, donate_argnums=0, out_shardings=everywhere), state, 2.0)
    assert "1 of 2" in message and "set out_shardings to match:\n  args[0]['w']" in message
    assert "donated twice" in failure(step, state | {"m": state["w"]}, 2.0)
    step(state, 2.0)
    assert "Already deleted" in failure(step, state, 2.0)
