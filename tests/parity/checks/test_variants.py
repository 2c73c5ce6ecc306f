import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from param_decomp import parity

X = jnp.asarray(np.random.default_rng(0).normal(size=(3, 4)), "float32")


def failure(*args, **options):
    with pytest.raises(parity.Mismatch) as caught:
        parity.assert_variants(*args, **options)
    return str(caught.value)


def test_a_correct_function_passes_with_its_gradients_and_other_leaves():
    modes = []

    def fn(model, x, mode):
        modes.append(mode)
        return {"y": model(x[0]), "mode": mode}

    parity.assert_variants(fn, eqx.nn.Linear(4, 2, key=jax.random.key(0)), X, "eval", grad=True)
    assert len(modes) > 4 and set(modes) == {"eval"}


def test_a_donating_function_leaves_its_argument_alive():
    parity.assert_variants(jax.jit(lambda x: x * 3, donate_argnums=0), X)
    assert not X.is_deleted()


def test_what_an_nnx_model_mutates_is_carried_through_each_variant():
    norm, count = nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(()))

    def fn(norm, x, counts):
        counts["calls"][...] += 1
        return norm(x)

    parity.assert_variants(fn, norm, X, {"calls": count})
    assert not norm.mean[...].any() and count[...] == 0


def test_a_change_to_a_dict_passes_if_it_is_returned_and_is_explained_if_jit_loses_it(without_diagnosis):
    def step(state):
        state["x"] *= 2
        state["log"].append(state.pop("old"))
        return state

    state = {"x": X, "log": [], "old": X + 1}
    parity.assert_variants(step, state, rtol=0, atol=0)
    assert "Return the changed container" in failure(lambda state: step(state)["x"], state, rtol=0, atol=0)


def test_a_change_to_a_ref_is_carried_through_each_variant():
    def add(total, x):
        total[...] += x
        return x

    parity.assert_variants(add, jax.new_ref(X), X, rtol=0, atol=0)


def test_no_variant_leaks_a_tracer():
    with jax.checking_leaks():
        parity.assert_variants(jnp.negative, X, rtol=0, atol=0)


def test_a_function_that_changes_when_traced_fails_as_jitted():
    fn = lambda x: x * (1.01 if isinstance(x, jax.core.Tracer) else 1.1)
    assert failure(fn, X).startswith("jitted variant: fail")


def test_a_function_that_changes_without_jit_fails_as_eager():
    assert failure(lambda x: x * (1.01 if jax.config.jax_disable_jit else 1.1), X).startswith("eager variant")


def test_a_batching_rule_that_mixes_rows_fails_as_vmapped():
    centre = jax.custom_batching.custom_vmap(lambda x: x - x.mean())
    centre.def_vmap(lambda size, batched, x: (x - x.mean(), True))
    assert failure(centre, X).startswith("vmapped variant")


def test_so_does_one_that_takes_the_batchs_maximum_or_its_first_indices():
    scaled = jax.custom_batching.custom_vmap(lambda x: x / jnp.abs(x).max())
    scaled.def_vmap(lambda size, batched, x: (x / jnp.abs(x).max(), True))
    assert failure(scaled, X).startswith("vmapped variant")
    chosen = jax.custom_batching.custom_vmap(lambda x, at: x[at])
    chosen.def_vmap(lambda size, batched, x, at: (x[:, at[0]], True))
    assert failure(chosen, jnp.linspace(1, 2, 5), jnp.array([0, 3])).startswith("vmapped variant")


def test_a_function_that_changes_under_remat_fails_as_rematerialised(monkeypatch):
    monkeypatch.setattr(jax, "checkpoint", lambda f: lambda xs: f([jax.lax.stop_gradient(x) for x in xs]))
    parity.assert_variants(jnp.tanh, X)
    message = failure(jnp.tanh, X, grad=True)
    assert message.startswith("rematerialised variant") and "gradient of args[0]" in message


def test_a_variant_that_cannot_run_is_named():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="from the jitted variant"):
        parity.assert_variants(lambda x: x if x[0, 0] > 0 else -x, X)


def test_noise_that_swamps_the_result_is_inconclusive():
    chaos = lambda x: jax.lax.fori_loop(0, 100, lambda _, x: 3.9 * x * (1 - x), x)
    with pytest.raises(parity.Inconclusive):
        parity.assert_variants(chaos, jnp.linspace(0.1, 0.4, 4))


def test_a_value_is_refused():
    with pytest.raises(TypeError, match="takes a function"):
        parity.assert_variants(X)
