"""A suite of tests that a careless recorder would break. All of them pass without the review."""

import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive
from model import W, X, dense
from numpy.testing import assert_allclose

from param_decomp import parity


def test_a_donated_buffer_is_reused():
    state = jnp.asarray(X) + 1
    assert_allclose(state, X + 1)  # sound
    address = state.unsafe_buffer_pointer()
    new = jax.jit(lambda x: x * 2, donate_argnums=0)(state)
    assert state.is_deleted() and new.unsafe_buffer_pointer() == address
    assert_allclose(new, (X + 1) * 2)  # sound


def test_arrays_are_freed():
    gc.collect()
    count, output = len(jax.live_arrays()), dense(X, W)
    reference = weakref.ref(output)
    del output
    assert reference() is None and len(jax.live_arrays()) <= count


def test_a_function_is_traced_and_compiled_once(caplog):
    traces = []
    function = jax.jit(lambda x: traces.append(1) or x + 3)
    with jax.log_compiles():
        function(X)
        assert_allclose(function(X), X + 3)  # sound
    assert traces == [1] and caplog.text.count("Finished XLA compilation") == 1


def test_a_mesh_can_be_set():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], ("d",))):
        x, spec = jax.device_put(jnp.asarray(X) + 1, jax.P("d")), jax.P("d")
        output = jax.jit(jax.shard_map(lambda x: x * 2, in_specs=spec, out_specs=spec))(x)
        assert_allclose(output, (X + 1) * 2)  # sound


def test_strict_modes():
    x = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        jax.jit(jnp.negative, donate_argnums=0)(x)
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        jnp.log(-1.0)


def test_an_effect_happens_once(request):
    def note(x):
        with open("effects.txt", "a") as file:
            file.write("once\n")
        return x

    assert_allclose(io_callback(note, jax.ShapeDtypeStruct(X.shape, X.dtype), X) + 1, X + 1)  # unmeasured


def test_a_primitive_that_cannot_be_traced():
    twice = Primitive("twice")
    twice.def_impl(lambda x: x * 2)
    assert_allclose(twice.bind(jnp.asarray(X)), X * 2)  # unmeasured


def test_an_array_that_cannot_be_recorded():
    fp8_ops = pytest.importorskip("flax.linen.fp8_ops", exc_type=ImportError)
    extended = jax.lax.convert_element_type(jnp.ones(2), fp8_ops.fp32_max_grad)
    assert jax.lax.convert_element_type(extended, jnp.float32).tolist() == [1, 1]


def test_our_own_checks_make_no_assertions():
    with pytest.raises(parity.Mismatch):
        parity.assert_parity(lambda x: x * 2 + 1e-3, lambda x: x * 2 + 1e-2, X)


def test_a_ref():
    ref = jax.new_ref(jnp.asarray(X))
    ref[...] += 1
    assert_allclose(ref[...], X + 1)  # unmeasured


def test_wrapped_functions_are_still_themselves():
    class Holder:
        convert = np.asarray

    assert Holder().convert([1]).tolist() == [1]
    for function in (np.array, np.allclose, assert_allclose):
        assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
