"""`from_torch` as a user meets it."""

import collections
import concurrent.futures
import copy
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, fails_at, has_finding, raises_finding

from . import tiny
from .tiny import IDS

X = np.random.default_rng(0).normal(size=(8, 6)).astype(np.float32)


def linear(**options):
    torch.manual_seed(0)
    return nn.Linear(6, 6, **options)


def dense(weights, x):
    return x @ weights["weight"].T + weights["bias"]


class TestInterface:
    def test_it_takes_and_returns_jax_arrays(self):
        model = tiny.model()
        found = parity.from_torch(model)(jnp.asarray(IDS))
        assert isinstance(found, jax.Array)
        np.testing.assert_array_equal(found, model(torch.tensor(IDS)).detach())

    def test_weights_have_pytorchs_names_and_a_tied_one_stands_once(self):
        model = tiny.model(torch.bfloat16)
        weights = parity.from_torch(model).weights
        assert list(weights) == [name for name in model.state_dict() if name != "head.weight"]
        assert {weight.dtype for weight in weights.values()} == {np.dtype(jnp.bfloat16)}

    def test_apply_uses_the_weights_that_it_is_given_for_every_tied_name(self):
        reference = parity.from_torch(tiny.model())
        assert not reference.apply(reference.weights | {"embed.weight": np.zeros((40, 16), "f4")}, IDS).any()

    def test_call_gets_keywords_and_int64(self):
        call = lambda model, x, *, labels: (F.cross_entropy(model(x), labels), labels + 1)
        loss, labels = parity.from_torch(linear(), call)(X, labels=jnp.zeros(8, jnp.int32))
        assert loss.shape == () and labels.dtype == jnp.int32

    def test_a_model_output_is_read_by_name_or_place_and_its_cache_is_named(self):
        class Output(collections.OrderedDict):
            to_tuple = None

        reference = parity.from_torch(lambda x: Output(logits=x.exp(), cache=object()))
        assert reference(X).logits is not None and reference(X)[0].shape == X.shape
        report = parity.assert_parity(lambda x: {"logits": jnp.exp(x)}, reference, X)
        assert has_finding(report, Kind.PYTORCH_OBJECT_IGNORED, name="output['cache']", type="object")

    def test_a_method_runs_on_a_copy_of_its_module(self):
        assert list(parity.from_torch(linear().forward).weights) == ["weight", "bias"]

    def test_a_bare_module_is_wrapped(self):
        model = linear()
        port = functools.partial(dense, parity.from_torch(model).weights)
        assert not parity.assert_parity(port, model, X).weakened
        assert parity.measure(model, X).compare(port(X))
        assert parity.locate(port, model, X) is None

    def test_a_module_that_wants_numpy_gets_it_through_a_lambda(self):
        class Old(nn.Module):
            def forward(self, x):
                return torch.from_numpy(x).exp()

        with pytest.raises(TypeError, match="expected np.ndarray"):
            parity.assert_parity(jnp.exp, Old(), X)
        assert parity.assert_parity(jnp.exp, lambda x: Old()(x), X).ok

    @pytest.mark.parametrize("is_closed_over", [False, True])
    def test_the_users_module_is_not_changed(self, is_closed_over):
        model = nn.Sequential(linear(), nn.BatchNorm1d(6))
        before = copy.deepcopy(model.state_dict())

        def train(model, x):
            model(x).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
            return model.eval()(x)

        closed = lambda x: (train(model, x), model.train())[0]
        parity.from_torch(*((closed,) if is_closed_over else (model, train)))(X)
        parity.assert_close(dict(model.state_dict()), dict(before), rtol=0, atol=0)
        assert model.training and model[0].weight.grad is None

    @pytest.mark.parametrize(
        "reference, message",
        [
            (tiny.model().train(), r"Dropout is on .*layers.0.dropout, layers.1.dropout.*model.eval\(\)"),
            (lambda ids: F.dropout(ids.float()), r"Dropout is on .*test_from_torch.py:\d+"),
        ],
    )
    def test_dropout_is_named(self, reference, message):
        with pytest.raises(ValueError, match=message):
            parity.from_torch(reference)(IDS)

    @pytest.mark.parametrize(
        "mistake, error, message",
        [
            (lambda ref: ref.apply(X), TypeError, "dict of weights"),
            (lambda ref: ref.apply({"kernel": X}, X), ValueError, "lack weight, bias. They have kernel"),
            (lambda ref: ref.apply(ref.weights | {"bias": X}, X), ValueError, r"bias has the shape \(8, 6\)"),
            (lambda ref: parity.from_torch(linear().double())(X), ValueError, "model is in float64"),
            (lambda ref: jax.jit(ref)(X), TypeError, "cannot go under jax.jit"),
            (lambda ref: parity.from_torch("gpt2"), TypeError, "not a str"),
            (lambda ref: parity.from_torch(linear(), "forward"), TypeError, "call must be a function"),
            (lambda ref: parity.from_torch(lambda: torch.tensor(2**40))(), ValueError, "jax_enable_x64"),
        ],
    )
    def test_a_mistake_is_explained(self, mistake, error, message):
        with pytest.raises(error, match=message):
            mistake(parity.from_torch(linear()))

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_apply_never_runs_on_other_weights_than_those_given(self):
        model = linear()
        for program, message in (
            (parity.from_torch(model, lambda copy, x: model(x)), "through a closure"),
            (parity.from_torch(torch.jit.script(model)), "keeps its own weights"),
        ):
            with pytest.raises(TypeError, match=message):
                program.apply(program.weights, X)


class TestProcess:
    def test_checks_in_threads_leave_each_other_alone(self):
        reference = parity.from_torch(nn.Sequential(linear()), lambda m, x: (time.sleep(0.01), m(x))[1])
        port = lambda w, x: x @ w["0.weight"].T + w["0.bias"]
        check = lambda shift: parity.assert_parity(port, reference.apply, reference.weights, X + shift)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert not any(report.weakened for report in pool.map(check, range(6)))
        assert torch.backends.mha.get_fastpath_enabled()

    def test_a_module_that_another_thread_runs_meanwhile_keeps_its_updates(self):
        norm = nn.BatchNorm1d(6)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            parity.from_torch(lambda x: (pool.submit(norm, torch.tensor(X)).result(), x)[1])(X)
        assert norm.running_mean.any()

    def test_backend_flags_may_be_frozen(self, monkeypatch):
        flags = torch.backends.flags_frozen.__globals__
        monkeypatch.setitem(flags, "__allow_nonbracketed_mutation_flag", False)
        assert torch.backends.flags_frozen()
        assert parity.measure(parity.from_torch(nn.RNN(6, 2), lambda m, x: m(x)[1]), X[:2])
        assert torch.backends.mkldnn.enabled


class TestTolerance:
    def test_an_unstable_port_does_not_widen_its_own_limit(self):
        reference = parity.from_torch(lambda x: F.layer_norm(x, x.shape[-1:]))
        x = 100 + np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)

        def port(x, variance):
            return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(variance(x)[:, None] + 1e-5)

        parity.assert_parity(functools.partial(port, variance=lambda x: x.var(-1)), reference, x)
        one_pass = lambda x: jnp.square(x).mean(-1) - jnp.square(x.mean(-1))
        with raises_finding(Kind.LESS_PRECISE):
            parity.assert_parity(functools.partial(port, variance=one_pass), reference, x)

    @pytest.mark.slow
    def test_bfloat16_hides_no_formula(self):
        reference = parity.from_torch(tiny.model(torch.bfloat16))
        port = functools.partial(tiny.forward, tiny.load(reference.weights))
        assert not parity.assert_parity(port, reference, IDS).weakened
        with raises_finding(Kind.ANOTHER_FORMULA) as caught:
            parity.assert_parity(functools.partial(port, bug=2e-5), reference, IDS)
        assert "# epsilon" in str(caught.value.report.divergence)

    @pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
    def test_an_unknown_operation_is_named_and_costs_only_its_own_precision(self, dtype, without_diagnosis):
        reference, x = parity.from_torch(lambda x: torch.special.i0(x) * 3), jnp.asarray(X, dtype)
        port = lambda x, factor=3: (jnp.i0(x.astype(jnp.float32)) * factor).astype(x.dtype)
        report = parity.assert_parity(port, reference, x)
        assert has_finding(report, Kind.UNKNOWN_OPERATION, place=containing("aten.i0 at test_from_torch.py"))
        assert not report.weakened
        with pytest.raises(parity.Mismatch):
            parity.assert_parity(functools.partial(port, factor=3.0003), reference, x)

    def test_a_detour_through_numpy_is_named(self):
        reference = parity.from_torch(lambda x: torch.from_numpy(np.tanh(x.exp().numpy())))
        report = parity.assert_parity(lambda x: jnp.tanh(jnp.exp(x)), reference, X)
        assert has_finding(
            report,
            Kind.REFERENCE_UNTRACEABLE,
            reason=containing("leaves PyTorch through numpy() at test_from_torch.py"),
        )

    def test_a_number_that_goes_through_python_is_named(self):
        reference = parity.from_torch(lambda x: x * (2 * x.max().item()))
        assert (
            Kind.NUMBER_LEAVES_PYTORCH
            in (parity.assert_parity(lambda x: x * 2 * x.max(), reference, X)).kinds
        )

    def test_a_list_that_is_only_printed_weakens_nothing(self):
        reference = parity.from_torch(lambda x: (x.exp().tolist(), x.tanh())[1])
        assert not parity.assert_parity(jnp.tanh, reference, X).weakened

    def test_a_replay_that_misses_pytorchs_outputs_sets_no_tolerance(self, monkeypatch):
        from param_decomp.parity.programs.pytorch.operations import OPERATIONS

        monkeypatch.setitem(OPERATIONS, "exp", OPERATIONS["sin"])
        report = parity.assert_parity(jnp.exp, parity.from_torch(torch.exp), X)
        assert has_finding(
            report, Kind.REFERENCE_UNTRACEABLE, reason=containing("replayed in JAX, do not give its output")
        )

    def test_each_call_keeps_the_branch_that_it_took(self):
        program = parity.from_torch(lambda x: x.exp() if x.sum() > 0 else x.sin())
        reference = lambda x: program(x) + 2 * program(-x)
        assert not parity.assert_parity(lambda x: jnp.exp(x) - 2 * jnp.sin(x), reference, abs(X)).weakened


class TestGradients:
    @pytest.mark.slow
    def test_the_loader_and_every_weights_gradient_are_checked(self):
        reference = parity.from_torch(tiny.model())
        port = lambda weights, ids: tiny.forward(tiny.load(weights), ids)
        report = parity.assert_parity(port, reference.apply, reference.weights, IDS, grad=True)
        assert len(report.leaves) == 1 + len(reference.weights) and not report.weakened

    def test_a_custom_backward_is_pytorchs_own(self):
        class Halved(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.tanh())
            backward = staticmethod(lambda context, cotangent: cotangent / 2)

        reference = parity.from_torch(lambda x: Halved.apply(x))
        port = lambda x: x / 2 + jax.lax.stop_gradient(jnp.tanh(x) - x / 2)
        assert not parity.assert_parity(port, reference, X, grad=True).weakened
        with fails_at("gradient of args[0]"):
            parity.assert_parity(jnp.tanh, reference, X, grad=True)

    @pytest.mark.filterwarnings("ignore:None of the inputs")
    @pytest.mark.parametrize("is_reentrant", [True, pytest.param(False, marks=pytest.mark.sweep)])
    def test_a_checkpoint_has_them_and_leaves_none_on_the_users_tensors(self, is_reentrant):
        outer, scale = linear(), torch.ones(6, requires_grad=True)
        inner = lambda model, x: model(x) + 0 * outer(x)
        call = lambda model, x: scale * checkpoint(inner, model, x, use_reentrant=is_reentrant)
        reference = parity.from_torch(linear(), call)
        assert not parity.assert_parity(dense, reference.apply, reference.weights, X, grad=True).weakened
        assert scale.grad is None and outer.weight.grad is None

    def test_a_reference_under_no_grad_is_named(self, without_diagnosis):
        with raises_finding(Kind.PYTORCH_WITHOUT_GRADIENT):
            parity.assert_parity(jnp.tanh, parity.from_torch(torch.no_grad()(torch.tanh)), X, grad=True)

    def test_a_candidate_that_makes_a_buffer_of_a_weight_fails(self):
        model = linear()
        bias = model.bias.detach()
        del model.bias
        model.register_buffer("bias", bias)
        program = parity.from_torch(model)
        with pytest.raises(parity.Mismatch) as caught:
            parity.assert_parity(program.apply, dense, program.weights, X, grad=True)
        assert [leaf.name for leaf in caught.value.report.failed_leaves] == ["gradient of args[0]['bias']"]

    def test_a_buffer_has_none(self):
        reference = parity.from_torch(nn.BatchNorm1d(6).eval())

        def port(w, x):
            return (x - w["running_mean"]) / jnp.sqrt(w["running_var"] + 1e-5) * w["weight"] + w["bias"]

        report = parity.assert_parity(port, reference.apply, reference.weights, X, grad=True)
        assert len(report.leaves) == 4
        assert has_finding(report, Kind.BUFFERS_WITHOUT_GRADIENT, names=containing("args[0]['running_mean']"))
