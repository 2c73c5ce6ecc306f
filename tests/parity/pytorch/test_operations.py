"""A recorded call, replayed in JAX, gives what PyTorch gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from param_decomp import parity
from param_decomp.parity.checks.sides import Side
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.engine.arithmetic import PLAIN
from param_decomp.parity.engine.compiled import CompiledRun
from param_decomp.parity.programs.pytorch import recorder
from param_decomp.parity.programs.pytorch.operations import OPERATIONS
from param_decomp.parity.programs.trace import Untraceable
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, has_finding, raises_finding

A, B = np.random.default_rng(0).normal(size=(2, 2, 4, 6, 6)).astype(np.float32)
ONE_ARGUMENT = """neg relu sigmoid erf erfc exp exp2 expm1 sin cos tan sinh cosh tanh atan asinh floor ceil
    trunc round sign abs isnan isinf logical_not"""
POSITIVE = "rsqrt lgamma digamma log log2 log10 log1p sqrt reciprocal acosh"
TWO_ARGUMENTS = """add sub rsub mul div atan2 maximum minimum remainder fmod floor_divide eq ne lt le gt ge
    logical_and logical_or logical_xor"""


def each(names, *tensors):
    return [getattr(torch, name)(*tensors) for name in names.split()]


def ids(a):
    return (a.detach().abs() * 3).long() % 4


def in_place(a, b):
    x = a * 1
    row, flat, turned = x[1], x.view(-1), x.permute(3, 1, 0, 2)
    row.mul_(3)
    x[0, :, 1:3] = b[0, :, :2]
    flat[::7] += 1
    turned.add_(b.permute(3, 1, 0, 2))
    x[0, 0].diagonal().zero_()
    y = torch.empty(6, 6)
    y.copy_(x[0, 1]).t_()
    y[0].fill_(x[1, 1, 1, 1])
    return x, row, flat, turned, y, x.unfold(3, 2, 2), x.as_strided((3, 3), (5, 2), 4)


def attention(a, b):
    mask = torch.ones(6, 6, dtype=torch.bool).tril(-1)  # Its first row is empty.
    return (
        F.scaled_dot_product_attention(a, b, a),
        F.scaled_dot_product_attention(a, b[:, :2], a[:, :2], is_causal=True, enable_gqa=True, scale=0.3),
        F.scaled_dot_product_attention(a, b, a, mask),
        F.scaled_dot_product_attention(a[0], b[0], a[0, ..., :3], mask),
    )


def batch_norm(a, b):
    mean, variance, weight = torch.zeros(4), torch.ones(4), b[0, :, 0, 0]
    trained = F.batch_norm(a, mean, variance, weight, weight + 1, training=True, momentum=0.3)
    return trained, mean, variance, F.batch_norm(a, mean.clone(), variance.clone(), weight)


DIFFERENTIABLE = {
    "moves": lambda a, b: [
        *(
            a.reshape(8, -1),
            a[None].squeeze(0),
            a[:1].expand(3, -1, -1, -1),
            a[0, 0].t(),
            a.permute(2, 0, 3, 1),
        ),
        *(a.transpose(1, -1).contiguous(), a[:, 1:-1, ::2], a[:, -1], a.flip(1), a.repeat(1, 2, 1, 1)),
        *(*a.split(4, -1), *a.split([1, 3], 1), *a.unsafe_split(1), *a.unbind(1), a.roll(2, 2), a.tril()),
        *(torch.cat([torch.zeros(0), a, b], 1), torch.stack([a, b], 2), F.pad(a, (1, -2, 0, 1), value=2)),
        *(
            torch.where(a > 0, a, b),
            a.masked_fill(b > 0, 3),
            a.half().float(),
            F.pad(a, (1, 2, 2, 0), "reflect"),
        ),
    ],
    "indices": lambda a, b: [
        *(F.embedding(ids(b)[0, 0], a[0, 0]), a.index_select(1, ids(b)[0, 0, 0]), a[:, ids(b)[0, 0], 1]),
        F.embedding(ids(b)[0], a[0, 0], padding_idx=1, scale_grad_by_freq=True),
        *(a[b > 0], a.masked_select(b[0] > 0), a.gather(1, ids(b)[:, :2]), a.scatter_add(1, ids(b), b)),
        *(
            a.scatter(2, ids(b)[:, :, :1], b[:, :, :1]),
            a.index_put((ids(b)[0, 0, 0] % 2,), b[0], accumulate=True),
        ),
        *(*a.sort(2, descending=True), *a.topk(2, 1), *a.topk(2, largest=False), *a.max(1), a.min()),
    ],
    "in place": in_place,
    "reductions": lambda a, b: [
        *(a.sum(), a.sum((1, 2), keepdim=True), a.mean(-1), a.prod(0), a.amax(1), a.amin((0, 1))),
        *(a.var(2), *torch.var_mean(a, 1, correction=0), a.std(), a.norm(dim=1), a.logsumexp(1), a.cumsum(2)),
        *(a.softmax(1), a.log_softmax(-1), F.normalize(a), F.cross_entropy(a, ids(b)[:, 0], ignore_index=1)),
    ],
    "products": lambda a, b: [
        *(
            a @ b,
            a[0, 0] @ b[0, 0],
            a[0, 0] @ b[0, 0, 0],
            a[0, 0, 0] @ b[0, 0, 0],
            F.linear(a, b[0, 0], b[1, 0, 0]),
        ),
        *(torch.baddbmm(a[0], a[1], b[0], beta=0.5, alpha=2), torch.addmv(a[0, 0, 0], b[0, 0], a[1, 0, 0])),
        torch.view_as_real(torch.view_as_complex(a.view(-1, 2)) * torch.complex(*b.view(2, -1)).conj()),
    ],
    "activations": lambda a, b: [
        *(F.gelu(a), F.gelu(a, approximate="tanh"), F.silu(a), F.leaky_relu(a), F.elu(a), F.softplus(a)),
        *(a.clamp(-1, 0.5), a.clamp_min(0), a.clamp_max(0), a**2, a.abs() ** 0.3, 2**a, a.add(b, alpha=0.3)),
    ],
    "norms": lambda a, b: [
        *(
            F.layer_norm(a, (6, 6), b[0, 0], b[0, 1]),
            F.layer_norm(a, (6,)),
            F.group_norm(a, 2),
            F.rms_norm(a, (6,)),
        ),
        *batch_norm(a, b),
    ],
    "resizing": lambda a, b: [
        *(F.interpolate(a, (9, 5), mode=mode) for mode in ("bilinear", "bicubic")),
        F.interpolate(a, (1, 11), mode="bicubic", align_corners=True),
        F.interpolate(a[0], scale_factor=1.7, mode="linear"),
        F.interpolate(a[None], scale_factor=(0.6, 2, 1.3), mode="trilinear"),
        *(F.interpolate(a, scale_factor=scale, mode="bilinear") for scale in (1.1, (1.1, 2.0))),
    ],
    "attention": attention,
    "convolutions": lambda a, b: [
        F.conv2d(a, b[:, :2, :3, :2], b[0, :2, 0, 0], stride=2, padding=(1, 2), dilation=(1, 2), groups=2),
        F.conv1d(a[0], b[0, :, :, :3].transpose(0, 1).reshape(4, 6, 3), padding=1),
        F.conv_transpose2d(a, b[0, :, None, :3, :3].repeat(1, 3, 1, 1), None, 2, 1, 1, groups=2),
        *(F.max_pool2d(a, 3, 2, 1), F.max_pool2d(a, 3, 2, ceil_mode=True), F.avg_pool2d(a, 3, 2, 1)),
        F.conv2d(a.detach(), b.detach()[..., :3, :3], b[0, :2, 0, 0]),
        *(F.adaptive_avg_pool2d(a, 1), F.adaptive_avg_pool2d(a, 3)),
    ],
}
FORWARD_ONLY = {
    "elements": lambda a, b: [
        *each(ONE_ARGUMENT, a),
        *each(POSITIVE, 1 + a.abs()),
        *each("asin acos atanh erfinv", a.tanh() * 0.9),
        *each(TWO_ARGUMENTS, a, b),
        *each("bitwise_and bitwise_or bitwise_xor", ids(a), ids(b)),
        *(~ids(a), ids(a) / 2, (-ids(a)).div(2, rounding_mode="trunc"), a.div(b, rounding_mode="floor")),
        *((a > 1).any(1), (a > -1).all(), a.argmax(1), a.argmin(), a.cumprod(1), a.view(torch.int32)),
    ],
    "nearest": lambda a, b: [
        *(
            F.interpolate(a, (9, 5)),
            F.interpolate(a, scale_factor=2.1),
            F.interpolate(a[0], scale_factor=1.1),
        ),
        F.interpolate(a[None], scale_factor=2.1, mode="nearest-exact"),
    ],
    "ties": lambda a, b: [
        *(*ids(a).float().topk(3), *ids(a).to(torch.uint8).topk(2, 1, largest=False), *a.log().topk(2)),
        *(
            *(a * 0).topk(2),
            *ids(a).sort(descending=True),
            *ids(a)[0, 0, 0, :1].byte().topk(1, largest=False),
        ),
    ],
    "edges": lambda a, b: [
        *(a.log().sign(), torch.any(a > 1, dim=()), torch.all(a > 1, dim=()), *torch._foreach_pow(0.9, [a])),
        *(a[:0].softmax(0).sum(), a.sum().gather(0, ids(b).min()), *a.sum().sort(), *a.sum().topk(1)),
        *(ids(a)[0].baddbmm(ids(a)[1], ids(b)[0], beta=0.6, alpha=2.2), (ids(a) - 1) ** (ids(b) - 2)),
    ],
    "out=": lambda a, b: [torch.add(a.detach(), b.detach(), out=torch.empty(n)) for n in (a.shape, 0)],
    "numbers": lambda a, b: (torch.tensor([a.sum().item(), b.mean().item()]), a.max().item()),
}


def hashed(a):
    wide = (ids(a) + 7) * torch.tensor(2**31 + 11) * 1000003
    filled = ids(a).masked_fill(a > 0, torch.iinfo(torch.int64).max)
    return (
        (wide ^ wide[0]) % 97,
        wide * 1e-15 * a,
        filled.amin(-1).clamp(max=9),
        ids(a) & (2**40 - 2),
        a * 2**40,
    )


def replayed(function, *args, grad=False):
    """The program of a PyTorch function, once its replay has been held to PyTorch's own results."""
    side = Side(parity.from_torch(function), args, Options(grad))
    expected = side.expected()
    program = side.program(expected)
    actual = dict(zip(program.names, CompiledRun(program, PLAIN)(), strict=True))
    for path, (name, value) in expected.items():
        scale = np.abs(value[np.isfinite(value)].astype(float)).max(initial=1)
        assert (actual[path].dtype, actual[path].shape) == (value.dtype, value.shape), name
        np.testing.assert_allclose(actual[path], value, rtol=0, atol=2e-5 * scale, err_msg=name)
    return program


def unfollowed(program):
    return {op.name for op in program.block.walk() if "." in op.name}


@pytest.mark.parametrize("kind", [*DIFFERENTIABLE, *FORWARD_ONLY])
def test_every_kind_of_operation_is_replayed(kind):
    program = replayed((DIFFERENTIABLE | FORWARD_ONLY)[kind], A, B)
    assert not unfollowed(program)
    assert set(program.names) == program.computed_paths


@pytest.mark.slow
@pytest.mark.parametrize("kind", DIFFERENTIABLE)
def test_its_backward_pass_is_replayed_too(kind):
    program = replayed(DIFFERENTIABLE[kind], A, B, grad=True)
    assert unfollowed(program) <= {"aten._adaptive_avg_pool2d_backward", "aten.masked_scatter"}


def test_integers_beyond_32_bits_are_left_to_pytorch():
    assert {"aten.mul", "aten.remainder", "aten.amin"} <= unfollowed(replayed(hashed, A))


def test_a_gradient_that_pytorch_knows_to_be_zero_is_read():
    assert not jax.grad(lambda a: parity.from_torch(torch.sgn)(a).sum())(A).any()


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_dtype_that_jax_lacks_is_named():
    with pytest.raises(Untraceable, match="JAX has no arrays like this .* torch.complex32"):
        replayed(lambda a: a.chalf().real, A)


def test_a_decomposition_that_gives_other_values_is_not_used(monkeypatch):
    monkeypatch.setitem(torch._decomp.decomposition_table, torch.ops.aten.elu.default, lambda x, *_: x)
    assert unfollowed(replayed(lambda a: F.elu(a), A)) == {"aten.elu"}


def test_half_precision_rounds_the_numbers_that_pytorch_rounds():
    def function(x, c):
        return [
            *(x + 1.3, x - 1.3, 1.3 - x, x * 1.3, x / 1.3, x**1.3, 1.3**x, x % 1.3, x.fmod(1.3), x >= 1.3),
            *(
                x + c,
                x * c,
                c * x,
                x / c,
                c / x,
                x % c,
                x <= c,
                c < x,
                x + (200 * x).long(),
                x * (200 * x).long(),
            ),
        ]

    x = jnp.asarray(np.linspace(1, 4, 384), jnp.bfloat16)
    side = Side(parity.from_torch(function), (x, np.float32(1.3037)), Options())
    program = side.program(expected := side.expected())
    for path, actual in zip(program.names, CompiledRun(program, PLAIN)(), strict=True):
        np.testing.assert_array_equal(actual, expected[path].value, expected[path].name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32], ids=["rounds them too", "keeps them"])
def test_a_port_passes_whatever_it_does_to_those_numbers(dtype):
    normalise = lambda x: (x - 0.485) / 0.229
    x = jnp.asarray(np.linspace(0, 1, 256), jnp.bfloat16)
    port = lambda x: normalise(x.astype(dtype)).astype(x.dtype)
    assert not parity.assert_parity(port, parity.from_torch(normalise), x).weakened


def in_bfloat16(module, x):
    program = parity.from_torch(module.bfloat16())
    x = jnp.asarray(x, jnp.bfloat16 if x.dtype.kind == "f" else None)
    return parity.assert_parity(program.apply, program.apply, program.weights, x, grad=True)


@pytest.mark.parametrize(
    ("module", "x"),
    [
        (nn.LayerNorm(8), np.random.default_rng(0).normal(size=(800, 8))),
        (nn.BatchNorm1d(16, track_running_stats=False), np.random.default_rng(0).normal(1, size=(800, 16))),
        (nn.Embedding(4, 32), np.arange(600) % 4),
    ],
    ids=["layer norm", "batch norm", "embedding"],
)
def test_a_kernel_that_rounds_to_half_precision_on_the_way_has_that_noise(module, x):
    assert not in_bfloat16(module, x).weakened


def test_such_a_kernel_without_a_row_for_it_still_sets_the_tolerance_and_is_named():
    report = in_bfloat16(nn.AvgPool2d(7, 1), np.random.default_rng(0).normal(size=(1, 2, 14, 14)))
    assert len(report.weakened) == 1
    assert has_finding(report, Kind.PYTORCH_SUMS_COARSELY, name="gradient of args[1]")


def test_a_replay_that_is_far_off_in_half_precision_is_not_taken_for_rounding(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "tanh", lambda out, x: 1.2 * jnp.tanh(x))
    assert has_finding(
        in_bfloat16(nn.Tanh(), A), Kind.REFERENCE_UNTRACEABLE, reason=containing("do not give its")
    )


def test_a_side_with_an_operation_that_stays_narrow_is_not_taken_for_the_truth():
    with raises_finding(Kind.ROUNDING_DOES_NOT_EXPLAIN):
        parity.assert_parity(lambda a: 1.01 * jnp.i0(a), parity.from_torch(torch.special.i0), A)


def test_the_examples_use_every_row_of_the_table(monkeypatch):
    used = set()
    watched = {name: lambda *_, name=name, **__: used.add(name) for name in OPERATIONS}
    monkeypatch.setattr(recorder, "OPERATIONS", watched)
    logged = recorder.Recorder._run_and_record

    def log(self, op, args, kwargs, written, in_jax=None):
        if in_jax:
            in_jax()
        return logged(self, op, args, kwargs, written, in_jax)

    monkeypatch.setattr(recorder.Recorder, "_run_and_record", log)
    a, b = (torch.tensor(x, requires_grad=True) for x in (A, B))
    with recorder.Recorder(str, None):
        for function in FORWARD_ONLY.values():
            function(a, b)
        for function in DIFFERENTIABLE.values():
            sum(x.sum() for x in function(a, b) if x.requires_grad).backward()
    assert set(OPERATIONS) - used == set()


def test_a_recurrent_layer_is_followed_step_by_step():
    torch.manual_seed(0)
    lstm = nn.LSTM(6, 5)
    assert not unfollowed(replayed(lstm, A[0]))
    assert torch.backends.mkldnn.enabled


def test_an_operation_without_a_row_runs_in_pytorch():
    function = lambda a, b: (torch.special.i0(a) + b, *F.max_pool2d(a, 2, return_indices=True))
    assert unfollowed(replayed(function, A, B)) == {"aten.i0", "aten.max_pool2d_with_indices"}


def test_the_replay_keeps_to_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert not unfollowed(replayed(lambda a, b: a * ids(b) + b[0], A, B))
