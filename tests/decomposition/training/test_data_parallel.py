"""The data-parallel step holds the trajectory that was pinned on one device."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fixtures import trajectory
from param_decomp import parity
from param_decomp.decomposition.training import step as step_module
from param_decomp.decomposition.training.step import make_train_step

pytestmark = pytest.mark.slow


def placed(tree, mesh, *axes):
    """Every process holds the whole of `tree`, and gives each of its devices that device's share."""
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    if all(device.process_index == jax.process_index() for device in mesh.devices.flat):
        return jax.device_put(tree, sharding)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, np.array(x).__getitem__), tree
    )


def data_parallel(layout, devices):
    """The step on the first `devices` devices, and a check of it against the pin, with the inputs placed."""
    mesh = Mesh(np.array(jax.devices()[:devices]), ("data",))
    assert mesh.size == devices
    step = make_train_step(trajectory.LAYOUTS[layout], trajectory.SETTINGS, mesh=mesh)

    def place(target, state, batches):
        return *placed((target, state), mesh), placed(batches, mesh, "data")

    def check():
        candidate = lambda *inputs: trajectory.rollout_of(step)(*place(*inputs))
        return trajectory.three_steps.check(candidate, convert=trajectory.CONVERT[layout])

    return step, place, check


@pytest.mark.parity_devices(4)
@pytest.mark.parametrize(
    "layout, devices",
    [
        pytest.param("unstacked", 1, marks=pytest.mark.sweep),
        pytest.param("unstacked", 2, marks=pytest.mark.sweep),
        ("stacked", 4),
    ],
)
def test_the_step_holds_the_pin_on_any_number_of_devices(layout, devices):
    step, place, check = data_parallel(layout, devices)
    check()
    if layout == "stacked":
        target, state, (tokens, *_) = place(*trajectory.inputs())
        assert len(tokens.addressable_shards[0].data) == 1
        parity.assert_donates(step, target, state, tokens, donated=(1,))
        parity.assert_collectives_agree(step, target, state, tokens)


@pytest.mark.sweep
@pytest.mark.parity_devices(4)
def test_a_sum_of_gradients_in_place_of_their_mean_fails(monkeypatch, without_diagnosis):
    monkeypatch.setattr(step_module, "_combined", jax.lax.psum)
    with pytest.raises(parity.Mismatch, match="gradient_norms"):
        data_parallel("unstacked", 2)[2]()


@pytest.mark.parity_devices(4)
def test_a_batch_that_the_devices_cannot_share_is_refused():
    target, state, batches = trajectory.inputs()
    with pytest.raises(ValueError, match="4 rows cannot be split evenly over 3 devices"):
        data_parallel("stacked", 3)[0](target, state, batches[0])


def check_in_this_rank():
    report = data_parallel("unstacked", jax.device_count())[2]()
    return jax.process_count(), report.verdict


def test_the_step_holds_the_pin_on_two_processes():
    assert parity.run_processes(check_in_this_rank, 2, timeout=600) == [(2, "pass")] * 2
