import collections
import concurrent.futures
import gc
import inspect
import itertools
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity
from param_decomp.parity.errors import UnusableError

loss_of = jax.jit(lambda x: jnp.square(x).sum())
halve = jax.jit(lambda x: x / 2, donate_argnums=0)


@pytest.fixture
def x():
    return jnp.arange(4.0)


def spin_until_ready(loss):
    while not loss.is_ready(): time.sleep(0.001)  # noqa: E701  # fmt: skip


WAITS = {
    "float": lambda loss: float(loss),
    "item": lambda loss: loss.item(),
    "if": lambda loss: 1 if loss > 0 else 0,
    "print": lambda loss: print(loss),
    "format": lambda loss: f"{loss:.3f}",
    "device_get": lambda loss: jax.device_get({"loss": loss}),
    "jax.block_until_ready": lambda loss: jax.block_until_ready(loss),
    "asarray": lambda loss: np.asarray(loss),
    "block_until_ready": lambda loss: loss.block_until_ready(),
    "with the GIL held": lambda loss: loss.unsafe_buffer_pointer(),
}
SLOW_TO_SETTLE = ("block_until_ready", "with the GIL held")


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW_TO_SETTLE)) for kind in WAITS]
)
def test_a_wait_is_named_by_its_line(kind, x):
    with pytest.raises(parity.DispatchError) as caught:
        parity.assert_nonblocking(lambda x: WAITS[kind](loss_of(x)), x)
    assert f"  at {__file__}:{WAITS[kind].__code__.co_firstlineno} " in str(caught.value)
    assert inspect.getsource(WAITS[kind]).strip() in str(caught.value)
    assert "Reading an array waits" in str(caught.value)


@pytest.mark.slow
def test_polling_is_a_wait(x):
    with pytest.raises(parity.DispatchError, match="while not loss.is_ready"):
        parity.assert_nonblocking(lambda x: spin_until_ready(loss_of(x)), x)


@pytest.mark.slow
def test_waiting_for_a_thread_that_waits_is_a_wait(x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        parity.assert_nonblocking(lambda x: pool.submit(float, loss_of(x)), x)
        with pytest.raises(parity.DispatchError, match=r"\.result\(\)"):
            parity.assert_nonblocking(lambda x: pool.submit(lambda: float(loss_of(x))).result(), x)


def test_a_wait_shows_on_numpy_arguments_and_closed_over_arrays(x):
    parity.assert_nonblocking(lambda batch: loss_of(batch / batch.max()), np.arange(4.0))
    with pytest.raises(parity.DispatchError):
        parity.assert_nonblocking(lambda batch: float(loss_of(batch)), np.arange(4.0))
    with pytest.raises(parity.DispatchError):
        parity.assert_nonblocking(lambda: float(loss_of(x)))


def test_a_donating_function_passes_and_leaves_its_argument_alive(x):
    calls = []
    parity.assert_nonblocking(lambda x: calls.append(loss_of(halve(x))), x)
    assert [float(loss) for loss in calls[:2]] == [14 / 4] * 2
    assert x.tolist() == [0, 1, 2, 3]


def test_a_read_that_does_not_recur_is_not_excused_as_a_stall(x):
    readers = iter([id, float])
    with pytest.raises(parity.DispatchError):
        parity.assert_nonblocking(lambda x: next(readers, id)(loss_of(x)), x)


def test_reading_an_earlier_result_and_sending_a_large_batch_do_not_wait(x):
    earlier, batch = loss_of(x).block_until_ready(), np.ones(10**6 + 1, "float32")[1:]
    parity.assert_nonblocking(lambda: (float(earlier), loss_of(batch), jax.device_put(batch)))


def test_a_slow_function_that_never_waits_passes(x):
    parity.assert_nonblocking(lambda x: (time.sleep(0.4), loss_of(x)), x)


@pytest.mark.parametrize("stalls", [{1}, {1, 2, 3, 4, 5}], ids=["once", "once warm"])
def test_a_stall_is_not_a_wait(stalls, x):
    calls = itertools.count()
    parity.assert_nonblocking(lambda x: (time.sleep(0.4 * (next(calls) in stalls)), loss_of(x)), x)
    assert next(calls) >= 2


def test_filter_jit_is_blamed_and_the_way_round_it_works(x):
    model = eqx.nn.MLP(4, 2, 4, 1, key=jax.random.key(0))
    with pytest.raises(parity.DispatchError, match=r"equinox.filter_jit always waits.*jax\.jit"):
        parity.assert_nonblocking(eqx.filter_jit(lambda model, x: model(x)), model, x)
    arrays, static = eqx.partition(model, eqx.is_array)
    parity.assert_nonblocking(jax.jit(lambda arrays, x: eqx.combine(arrays, static)(x)), arrays, x)


def test_a_mutating_nnx_step_passes(x):
    norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    parity.assert_nonblocking(nnx.jit(lambda norm, x: norm(x)), norm, x.reshape(2, 2))
    assert not norm.mean[...].any()


def repeat(times, x):
    for _ in range(times):
        x = loss_of(x)


def test_30_dispatches_pass(x):
    parity.assert_nonblocking(repeat, 30, x)


@pytest.mark.slow
def test_a_full_queue_is_named_as_the_cause(x):
    with pytest.raises(parity.DispatchError, match="32 computations"):
        parity.assert_nonblocking(repeat, 40, x)


def test_an_error_in_the_held_call_comes_through_and_frees_the_device(x):
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        parity.assert_nonblocking(lambda x: (loss_of(x), 1 / (1 - next(calls))), x)
    assert loss_of(x) == 14


def test_the_callers_strict_settings_do_not_disturb_the_check(x):
    loss_of(x)
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"):
        parity.assert_nonblocking(loss_of, x)


def test_no_garbage_collection_can_use_up_a_hold(x):
    collecting = []
    parity.assert_nonblocking(lambda x: collecting.append(gc.isenabled()), x)
    assert collecting[:2] == [True, False] and gc.isenabled()


def test_a_setting_that_makes_every_call_wait_is_named(x):
    with jax.debug_nans(True), pytest.raises(UnusableError, match="jax_debug_nans on"):
        parity.assert_nonblocking(loss_of, x)


def test_another_backend_is_refused(x, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(UnusableError, match="JAX_PLATFORMS=cpu"):
        parity.assert_nonblocking(loss_of, x)


@pytest.mark.slow
@pytest.mark.parity_devices(4)
def test_sharded_arguments_and_other_devices_are_held_too(x):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    for placed in jax.device_put(x, NamedSharding(mesh, P("data"))), jax.device_put(x, jax.devices()[2]):
        parity.assert_nonblocking(lambda x: [loss_of(x) for _ in range(5)], placed)
        with pytest.raises(parity.DispatchError, match="float"):
            parity.assert_nonblocking(lambda x: float(loss_of(x)), placed)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        placed = jax.device_put(x, P("data"))
        parity.assert_nonblocking(loss_of, placed)
        with pytest.raises(parity.DispatchError, match="float"):
            parity.assert_nonblocking(lambda x: float(loss_of(x)), placed)


def test_a_wait_that_no_other_thread_sees_is_still_named_by_its_line(x, monkeypatch):
    # A thread that asks for the others' frames gets only its own.
    monkeypatch.setattr(sys, "_current_frames", lambda: collections.defaultdict(sys._getframe))

    def log(x):
        loss = loss_of(x)
        seen = memoryview(loss)
        return [seen, len("afterwards")]

    earlier = sys.gettrace()
    with pytest.raises(parity.DispatchError, match=r"at .* in log: seen = memoryview\(loss\)"):
        parity.assert_nonblocking(log, x)
    assert sys.gettrace() is earlier
