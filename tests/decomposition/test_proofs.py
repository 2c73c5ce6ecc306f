"""The unstacked model is proved equal to the stacked one on the case of every pin. Nothing is compiled."""

import pytest

from fixtures import forwards, tiny, trajectory
from param_decomp.decomposition.conversion import unstack_components
from param_decomp.decomposition.training.state import convert_state
from param_decomp.parity.engine.rules.table import definition_of
from param_decomp.parity.programs.calls import Call
from param_decomp.parity.programs.trace import trace
from param_decomp.parity.proofs.prove import prove

both_dtypes = pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.sweep)])


def attempt(candidate, reference, args, grad=False):
    return prove(*(trace(Call(fn, args, grad), definition_of) for fn in (candidate, reference)))


def unstacked(function):
    return lambda *args: function(*forwards.unstacking(*args))


@pytest.mark.sweep
@both_dtypes
@pytest.mark.parametrize("routed", [(), forwards.ROUTED], ids=["all live", "routed subset"])
def test_the_four_forwards_are_proved(routed, dtype):
    args = forwards.inputs(dtype, routed + forwards.UNROUTED if routed else tiny.SIZES, routed)
    proof = attempt(unstacked(forwards.four_forwards), forwards.four_forwards, args)
    assert proof.proved, proof


@pytest.mark.slow
@both_dtypes
def test_the_gradients_are_proved(dtype):
    masked_output = lambda model, tokens, masks: model.masked_output(tokens, masks)
    args = forwards.gradients._choose_pin({"dtype": dtype}).case().args
    proof = attempt(unstacked(masked_output), masked_output, args, grad=True)
    assert proof.proved, proof


@pytest.mark.sweep
def test_the_train_steps_are_proved():
    stacked, other = (trajectory.rollout_of(trajectory.pinned_step(x)) for x in trajectory.LAYOUTS)

    def reference(*args):
        state, outs = stacked(*args)
        return convert_state(state, unstack_components), outs

    proof = attempt(lambda *args: other(*trajectory.unstacking(*args)), reference, trajectory.inputs())
    assert proof.proved, proof
