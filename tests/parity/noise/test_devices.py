import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import raises_finding

pytestmark = [pytest.mark.parity_devices(4), pytest.mark.filterwarnings("error:no noise could be")]
RNG = np.random.default_rng(0)
X, W = (RNG.standard_normal(shape).astype(np.float32) for shape in ((8, 64), (64, 8)))


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,))


def whole(x, w):
    return jax.nn.relu(x @ w / 8)


def split(x, w, scale=8):
    def shard(x, w):
        partial = x @ w / scale
        return jax.nn.relu(lax.psum(partial, "d"))

    return jax.jit(jax.shard_map(shard, mesh=mesh(), in_specs=(P(None, "d"), P("d")), out_specs=P()))(x, w)


def test_a_sum_across_devices_is_noise_on_either_side():
    assert parity.assert_parity(split, whole, X, W, grad=True).ok
    assert 0 < parity.assert_parity(whole, split, X, W, grad=True).used < 1


def test_a_fault_inside_shard_map_fails_and_is_located():
    with pytest.raises(parity.Mismatch, match="partial = x @ w / scale"):
        parity.assert_parity(lambda x, w: split(x, w, 8.001), split, X, W)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_inputs_are_measured_and_compared(kind):
    with jax.set_mesh(mesh(kind)):
        x, w = (jax.device_put(a, NamedSharding(mesh(kind), spec)) for a, spec in ((X, P("d")), (W, P())))
        assert parity.assert_parity(
            lambda x, w: jnp.maximum(x / 8 @ w, 0), jax.jit(whole), x, w, grad=True
        ).ok
        assert parity.measure(whole, x, W).compare(whole(x, W) * 1.0001).verdict == "fail"
        assert parity.assert_close(x, X).ok


def test_replicas_that_disagree_fail_and_name_their_devices():
    def unreduced(x):
        return jax.shard_map(jnp.sum, mesh=mesh(), in_specs=P("d"), out_specs=P(), check_vma=False)(x)

    first_replica = lambda x: jnp.sum(x[:2])
    for pair in ((unreduced, first_replica), (first_replica, unreduced)):
        with raises_finding(
            Kind.UNREADABLE, problem=re.compile(rf"replicas that disagree.*{jax.devices()[3]} holds")
        ):
            parity.assert_parity(*pair, X)
