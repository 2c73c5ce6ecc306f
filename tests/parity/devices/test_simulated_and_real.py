"""Checks under a simulated device, and on a real one for which the simulation stands in."""

import contextlib
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from param_decomp import parity
from param_decomp.parity.accelerators import accelerators, recognise_device
from param_decomp.parity.checks.check import check, one_check
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.checks.standards import standard_of
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.devices.simulation import present_device
from param_decomp.parity.engine import host
from param_decomp.parity.engine.arithmetic import Arithmetic
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.engine.quirks import Simulation, quirks_of
from param_decomp.parity.errors import UnusableError
from param_decomp.parity.reports.findings import Kind
from param_decomp.parity.settings import settings
from tests.parity.findings import assert_warns, containing, has_finding, raises_finding

from ..engine.programs import program_of

X, W = (jnp.asarray(x, jnp.float32) / 4 for x in np.random.default_rng(0).normal(size=(2, 16, 16)))
OPTIONS = Options()
RBG, UNSAFE_RBG = (jax.random.key(0, impl=name) for name in ("rbg", "unsafe_rbg"))


def layer(x, w):
    return jnp.tanh(x @ w)


def transposed(x, w):
    return jnp.tanh(w.T @ x.T).T


def faintly_wrong(x, w):
    return layer(x, w) * 1.00005


def pinned(candidate, reference, standard):
    """Give the report of a pin's check. Without a reference, the pin is frozen."""
    return check(
        *(fn and Side(fn, (X, W), OPTIONS, present_device()) for fn in (candidate, reference)), standard
    )


@pytest.fixture(scope="module")
def recorded():
    """`layer` as a pin from a CPU holds it."""
    return dataclasses.replace(standard_of(Side(layer, (X, W), OPTIONS)), is_pinned=True)


class TestSimulated:
    def test_a_long_bfloat16_product_passes_on_tensor_cores(self, simulate):
        a, b = jnp.asarray(np.random.default_rng(0).normal(size=(2, 8, 4096)), jnp.bfloat16)
        product = lambda a, b: jnp.dot(a, b.T, preferred_element_type=jnp.float32)
        simulate("h100")
        report = parity.assert_parity(lambda a, b: product(b, a).T, product, a, b)
        assert report.looser > 3 and report.used > 0.05 and report.simulated == "h100"

    @pytest.mark.parametrize("device, precision", [("tpu-v5e", "highest"), ("h100", "default")])
    def test_a_pin_gets_a_looser_limit_and_its_formula_does_not(
        self, simulate, recorded, without_diagnosis, device, precision
    ):
        simulate(device, precision)
        report = pinned(transposed, layer, recorded)
        assert report.ok and not report.weakened and 100 < report.looser < 5000
        assert Kind.LOOSER_ON_DEVICE in report.kinds
        assert pinned(faintly_wrong, layer, recorded).verdict == "fail"

    @pytest.mark.parametrize("reference", [None, faintly_wrong], ids=["frozen", "edited"])
    def test_without_the_pinned_reference_the_candidate_lends_the_noise_and_is_marked(
        self, simulate, recorded, reference
    ):
        simulate("tpu-v5e")
        report = pinned(transposed, reference, recorded)
        assert report.ok and Kind.CANDIDATES_DEVICE_NOISE in report.kinds

    def test_a_frozen_pin_lends_no_noise_to_a_product_that_asks_for_less(self, simulate, recorded):
        simulate("h100")
        report = pinned(lambda x, w: jnp.tanh(jnp.dot(x, w, precision="default")), None, recorded)
        assert report.verdict == "fail" and "multiplies in TF32" in str(report)

    def test_a_function_that_the_device_computes_badly_is_named_with_the_remedy(self, simulate):
        def candidate(x):
            grown = jnp.exp(x)
            return grown * 2

        simulate("tpu-v5p")
        with pytest.raises(parity.Mismatch, match=r"(?s)109\.5 ulps.*grown = jnp.exp.*AccuracyMode.HIGHEST"):
            parity.assert_parity(candidate, lambda x: 2 * lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST), X)

    def test_no_accuracy_is_offered_for_a_function_that_ignores_it(self, simulate):
        highest = lax.AccuracyMode.HIGHEST
        simulate("tpu-v6e")
        with pytest.raises(parity.Mismatch, match=r"computes logistic .* 65\.5 ulps") as caught:
            parity.assert_parity(
                lambda x: lax.logistic(x, accuracy=highest),
                lambda x: 1 / (1 + lax.exp(-x, accuracy=highest)),
                X,
            )
        assert "AccuracyMode" not in caught.value.report.divergence.hints[0]

    def test_under_fixed_tolerances_both_sides_make_the_devices_errors(self, simulate):
        simulate("h100", "default")
        assert parity.assert_parity(lambda x, w: layer(x, w), layer, X, W, rtol=0, atol=0).simulated
        with pytest.raises(parity.Mismatch, match="multiplies in TF32"):
            parity.assert_parity(jnp.matmul, lambda x, w: np.asarray(x) @ np.asarray(w), X, W, rtol=1e-5)

    def test_an_algorithm_that_a_cpu_lacks_runs(self, simulate):
        product = lambda x, w: {"y": jnp.dot(x, w, precision="TF32_TF32_F32"), "label": "tf32"}
        with pytest.raises(ValueError, match="not supported"):
            parity.assert_parity(product, product, X, W)
        simulate("a100")
        assert len(parity.assert_parity(product, product, X, W).leaves) == 2

    def test_a_slip_after_an_algorithm_that_a_cpu_lacks_is_located(self, simulate):
        product = lambda x, w: jnp.dot(x, w, precision="F16_F16_F32", preferred_element_type=jnp.float32)
        args = X.astype(jnp.float16), W.astype(jnp.float16)
        simulate("h100")
        with pytest.raises(parity.Mismatch) as caught:
            parity.assert_parity(
                lambda *xs: jnp.sin(product(*xs) + 2), lambda *xs: jnp.sin(product(*xs) + 3), *args
            )
        assert caught.value.report.divergence.confirmed

    def test_the_devices_branch_of_platform_dependent_is_taken(self, simulate):
        forked = lambda x: lax.platform_dependent(x, tpu=jnp.cos, default=jnp.sin)
        simulate("h100")
        parity.assert_parity(forked, jnp.sin, X)
        simulate("tpu-v6e")
        with pytest.raises(parity.Mismatch):
            parity.assert_parity(forked, jnp.sin, X)

    @pytest.mark.parametrize(
        "candidate, reason",
        [
            (lambda x: np.asarray(x) * 2, Kind.CANDIDATE_UNTRACEABLE),
            (lambda x: jax.pure_callback(lambda x: x * 2, jax.typeof(x), x), Kind.NO_RULE_TO_SIMULATE),
            (lambda x: (x.astype(jnp.float64) * 2).astype(x.dtype), Kind.DEVICE_LACKS_FLOAT64),
            (lambda x: x * 2 + 0 * lax.approx_max_k(x, 1)[0], Kind.DIFFERS_BY_BACKEND),
        ],
    )
    def test_what_cannot_be_simulated_says_why(self, simulate, candidate, reason):
        simulate("tpu-v5e")
        with jax.enable_x64(True):
            report = parity.assert_parity(candidate, lambda x: x * 2, X)
        assert not report.simulated and reason in report.kinds and report.unsimulated in str(report)


def on_real(name, fn):
    """A function that traces as `fn`, and whose calls give what that device would."""

    def call(*args):
        if isinstance(args[0], jax.core.Tracer):
            return fn(*args)
        program = program_of(fn, *args)
        simulation = Simulation(program.block, quirks_of(program.block, accelerators(settings())[name]))
        return CompiledRun(program, Arithmetic(simulation=simulation))()[0]

    return call


@pytest.fixture
def plug_in(monkeypatch, simulate):
    """A function that makes JAX name another device as its first. The CPU stays the host."""
    local_devices = jax.local_devices

    def plug(platform, kind, precision="highest"):
        device = types.SimpleNamespace(platform=platform, device_kind=kind)
        monkeypatch.setattr(
            jax, "local_devices", lambda backend=None: local_devices() if backend else [device]
        )
        simulate("", precision)

    return plug


class TestReal:
    @pytest.mark.parametrize(
        "name, device", [("h100", ("gpu", "NVIDIA H100", "default")), ("tpu-v5e", ("tpu", "TPU v5 lite"))]
    )
    def test_correct_code_passes_and_a_faint_bug_fails(
        self, plug_in, recorded, without_diagnosis, name, device
    ):
        right, wrong, reference = (on_real(name, fn) for fn in (transposed, faintly_wrong, layer))
        plug_in(*device)
        assert (
            dataclasses.replace(parity.measure(right, X, W), standard=recorded).compare(right(X, W)).verdict
            == "fail"
        )
        assert not parity.assert_parity(right, reference, X, W).simulated
        assert parity.measure(reference, X, W).compare(layer(X, W)).ok
        with raises_finding(Kind.ANOTHER_FORMULA):
            parity.assert_parity(wrong, reference, X, W)
        report = pinned(right, reference, recorded)
        assert report.ok and report.looser > 100 and not report.weakened
        assert pinned(right, None, recorded).weakened
        assert all(pinned(wrong, other, recorded).verdict == "fail" for other in (reference, None))

    def test_a_lower_precision_is_located(self, plug_in):
        plug_in("gpu", "NVIDIA A100")
        lower = on_real("a100", lambda x, w: jnp.dot(x, w, precision="default"))
        with pytest.raises(parity.Mismatch, match="where a100 multiplies in TF32"):
            parity.assert_parity(lower, jnp.matmul, X, W)

    def test_only_a_program_that_needs_no_device_moves_to_the_host(self, plug_in):
        kernel = lambda x: jax.pure_callback(np.tanh, jax.typeof(x), x)
        assert host.host_for(program_of(jnp.tanh, X)) is None
        plug_in("gpu", "NVIDIA H100")
        assert host.host_for(program_of(jnp.tanh, X)).platform == "cpu"
        assert host.host_for(program_of(kernel, X)) is None

    @pytest.mark.parametrize(
        "fn, stays_on",
        [
            (lambda x: x + jax.random.uniform(RBG), "gpu tpu"),
            (lambda x: x + jax.random.key_data(jax.random.fold_in(UNSAFE_RBG, 1))[0], "gpu tpu"),
            (lambda x: x + jax.random.uniform(jax.random.key(0)), ""),
            (lambda x: lax.approx_min_k(x, 3), "tpu"),
            (jnp.linalg.eigh, "gpu tpu"),
            (lambda x: lax.map(lambda y: lax.linalg.eigh(y)[0], x[None]), "gpu tpu"),
            (jnp.linalg.eigvalsh, ""),
            (jnp.linalg.svd, "gpu tpu"),
            (jnp.linalg.svdvals, ""),
            (lambda x: jnp.argsort(x, stable=False), "gpu tpu"),
            (jnp.argsort, ""),
            (lambda x: lax.platform_dependent(x, cuda=jnp.cos, default=jnp.sin), "gpu"),
            (lambda x: lax.platform_dependent(x, cpu=jnp.cos, default=jnp.sin), "gpu tpu"),
            (jnp.diagonal, ""),
        ],
    )
    def test_what_the_host_would_compute_differently_stays(self, plug_in, fn, stays_on):
        program = program_of(fn, X)
        for device in (("gpu", "NVIDIA H100"), ("tpu", "TPU v4")):
            plug_in(*device)
            assert (host.host_for(program) is None) == (device[0] in stays_on)

    @pytest.mark.slow
    @pytest.mark.parity_devices(2)
    @pytest.mark.parametrize("is_set", [True, False])
    @pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
    def test_a_mesh_of_one_device(self, plug_in, axis_type, is_set):
        """The second CPU device stands for the GPU."""
        mesh = jax.sharding.Mesh(np.array(jax.devices()[1:]), ("d",), axis_types=(axis_type,))
        x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("d")))
        steps = lambda scale: (
            lambda x: lax.fori_loop(0, 50, lambda _, h: jnp.sin(h * 0.5) + scale * x, x).sum(1)
        )
        plug_in("gpu", "NVIDIA H100")
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            assert not parity.assert_parity(steps(2.0), steps(2.0), x).weakened
            with pytest.raises(parity.Mismatch) as caught:
                parity.assert_parity(steps(3.0), steps(2.0), x)
        assert caught.value.report.divergence.line

    @pytest.mark.filterwarnings("error")
    def test_a_gpu_without_tf32_loses_no_precision(self, plug_in):
        plug_in("gpu", "Tesla T4")
        check = lambda: parity.assert_parity(
            jnp.matmul, lambda x, w: jnp.dot(x, w, precision="highest"), X, W
        )
        assert assert_warns(Kind.LOWER_PRECISION_REQUESTED, check).ok

    def test_an_unknown_device_draws_a_warning_whose_remedy_ends_it(self, plug_in, tmp_path):
        plug_in("gpu", "NVIDIA L4")
        check = lambda: parity.assert_parity(jnp.negative, jnp.negative, X)
        (warning,) = assert_warns(Kind.UNKNOWN_DEVICE, check, device="NVIDIA L4", like="a100").warnings
        (tmp_path / "pyproject.toml").write_text(f"[tool.parity.devices]\n{warning.rpartition(': ')[2]}")
        assert not recognise_device("gpu", "NVIDIA L4", settings(tmp_path)).taken_for

    def test_a_kernel_that_takes_no_float32_is_never_given_any(self, plug_in):
        seen = set()

        def attention(x):
            return jax.pure_callback(lambda x: (seen.add(x.dtype.name), x + x)[1], jax.typeof(x), x)

        plug_in("gpu", "NVIDIA H100")
        report = parity.assert_parity(attention, attention, X.astype(jnp.bfloat16))
        assert seen == {"bfloat16"} and Kind.NO_WIDE_RUN in report.kinds

    def test_a_program_that_cannot_leave_a_tpu_is_not_run_in_float64(self, plug_in):
        placed = lambda x: jnp.tanh(jax.device_put(x, jax.devices()[0]))
        plug_in("tpu", "TPU v4")
        assert has_finding(
            parity.assert_parity(placed, placed, X),
            Kind.NO_WIDE_RUN,
            reason=containing("cannot leave the TPU"),
        )

    def test_atomics_are_no_reason_to_refuse_a_reference_and_randomness_is(self, plug_in):
        rng, terms = np.random.default_rng(0), np.asarray(W[:, :8]).repeat(32, 0) * 1e4
        terms = np.concatenate([terms, terms[:, :1] - terms[:, :1].mean()], 1)
        unordered = lambda x: np.asarray(x)[rng.permutation(len(x))].sum(0)
        with raises_finding(Kind.NOT_REPEATABLE, parity.Inconclusive), one_check():
            standard_of(Side(unordered, (terms,), OPTIONS))
        plug_in("gpu", "NVIDIA H100")
        (caveat,) = standard_of(Side(unordered, (terms,), OPTIONS, present_device())).caveats
        assert caveat.kind is Kind.REFERENCE_UNTRACEABLE
        with raises_finding(Kind.NOT_REPEATABLE, parity.Inconclusive):
            parity.assert_parity(jnp.sum, lambda x: unordered(x) * rng.uniform(0.99, 1), terms)

    def test_a_simulation_is_refused_on_it(self, plug_in, simulate):
        plug_in("gpu", "NVIDIA H100")
        simulate("tpu-v5e")
        with pytest.raises(UnusableError, match="JAX_PLATFORMS=cpu"):
            parity.assert_parity(layer, layer, X, W)
