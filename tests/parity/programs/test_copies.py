import dataclasses
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity

consume = jax.jit(lambda tree: jax.tree.map(lambda x: x[::-1] if x.ndim else x + 1, tree), donate_argnums=0)


def test_a_copy_can_be_donated_and_keeps_each_type():
    tree = {
        "weights": jnp.arange(3.0, dtype=jnp.bfloat16),
        "weak": jnp.asarray(2.0),
        "keys": jax.random.split(jax.random.key(0, impl="rbg")),
    }
    copy = parity.fresh(tree)
    assert jax.tree.map(jax.typeof, copy) == jax.tree.map(jax.typeof, tree)
    assert [x.committed for x in copy.values()] == [x.committed for x in tree.values()]
    parity.assert_close(copy, tree, rtol=0, atol=0)
    consume(copy)
    assert all(x.is_deleted() for x in copy.values())
    assert not any(x.is_deleted() for x in tree.values())


def test_numpy_arrays_are_copied_and_other_leaves_pass_through():
    @dataclasses.dataclass
    class Batch:
        tokens: np.ndarray
        extras: tuple

    batch = Batch(np.arange(3), ("text", 7, None, jnp.tanh))
    copy = parity.fresh(batch)
    copy.tokens[:] = 0
    assert batch.tokens.tolist() == [0, 1, 2]
    assert copy.extras == batch.extras


def test_a_copy_does_not_follow_the_numpy_memory_behind_an_array():
    memory = np.zeros(256, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][:64]
    copy = parity.fresh(jax.device_put(aligned)).block_until_ready()
    aligned[:] = 1
    assert not copy.any()


def test_leaves_that_shared_a_buffer_still_do():
    x = jnp.arange(3.0)
    a, b, c = (leaf.unsafe_buffer_pointer() for leaf in parity.fresh([x, jax.device_put(x), x + 0]))
    assert a == b
    assert len({a, c, x.unsafe_buffer_pointer()}) == 3


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Param(jnp.ones((2, 3)))
        self.head = self.embed


def test_tied_nnx_weights_stay_tied():
    model = Tied()
    copy = parity.fresh(model)
    copy.embed[...] = jnp.zeros((2, 3))
    assert copy.head is copy.embed
    assert model.head[...].all()


def test_an_equinox_model_is_copied_as_it_is():
    model = eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    copy = parity.fresh(model)
    assert eqx.tree_equal(copy, model)
    copy.layers[0].weight.delete()
    assert not model.layers[0].weight.is_deleted()


def test_a_deleted_array_is_named():
    state = {"params": [jnp.ones(2), jnp.zeros(2)]}
    state["params"][1].delete()
    with pytest.raises(parity.DonationError, match=r"\['params'\]\[1\]"):
        parity.fresh(state)


@pytest.mark.slow
def test_an_array_that_awaits_a_host_callback_can_be_copied(pytester):
    script = pytester.makepyfile("""
        import jax, jax.numpy as jnp
        from param_decomp.parity import fresh

        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 20_000, lambda i, x: jnp.sin(x), x))
        echo = jax.jit(lambda x: jax.pure_callback(lambda x: x, x, x))
        for _ in range(2):
            fresh(echo(slow(jnp.ones(2048))))
    """)
    assert pytester.run(sys.executable, script, timeout=300).ret == 0


@pytest.mark.slow
@pytest.mark.parity_devices(2)
def test_a_sharded_copy_keeps_its_sharding():
    mesh = Mesh(np.array(jax.devices()), ("data",))
    tree = [jax.device_put(jnp.arange(4.0), NamedSharding(mesh, spec)) for spec in (P("data"), P())]
    copy = parity.fresh(tree)
    assert all(a.sharding.is_equivalent_to(b.sharding, 1) for a, b in zip(copy, tree, strict=True))
    consume(copy)
    assert [x.tolist() for x in tree] == [[0, 1, 2, 3]] * 2
