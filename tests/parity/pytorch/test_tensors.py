import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from param_decomp import parity
from param_decomp.parity.reports.findings import Kind
from tests.parity.findings import containing, fails_at, has_finding, raises_finding

from ..comparison.test_any_change import require_every_change_to_fail

# PyTorch warns that sparse, nested, quantised and complex32 tensors are in beta or on their way out.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

FIXED = {"rtol": 1e-6, "atol": 0}


@pytest.mark.parametrize(
    "change",
    [lambda a: a.mul_(2), lambda a: a.data.mul_(2), lambda a: a.numpy().fill(2), lambda a: a.unsqueeze_(0)],
)
def test_a_tensor_that_one_side_changes_fails_and_the_callers_is_untouched(change):
    tensor = torch.ones(3)
    sides = [lambda a: (change(a), torch.ones(1))[1], lambda a: torch.ones(1)]
    for candidate, reference in (sides, sides[::-1]):
        with fails_at("args[0]"):
            parity.assert_parity(candidate, reference, tensor)
    assert tensor.tolist() == [1, 1, 1]


def test_a_tensor_that_both_sides_change_alike_is_compared_and_passes():
    def double(a):
        a.mul_(2)

    report = parity.assert_parity(double, double, torch.ones(3), **FIXED)
    assert [leaf.name for leaf in report.leaves] == ["args[0]"]


def test_a_backward_pass_leaves_no_gradient_on_the_callers_tensor():
    def gradient(w):
        (w * w).sum().backward()
        return w.grad

    w = torch.arange(3.0, requires_grad=True)
    parity.assert_parity(gradient, lambda w: 2 * w, w, **FIXED)
    assert w.grad is None


def test_a_copy_keeps_what_a_function_can_see_of_a_tensor():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    weight.grad, weight.decays = torch.full((2, 3), 2.0), False
    grid = torch.arange(24.0).reshape(4, 6)
    tensors = [weight, weight * 2, grid.T, grid[1:, ::2], torch.ones(3).expand(2, 3)]
    tensors += [torch.ones(2, dtype=torch.bfloat16, requires_grad=True), torch.tensor([1j]).conj()]
    with torch.no_grad():
        copies = parity.fresh(tensors)
    for new, old in zip(copies, tensors, strict=True):
        seen = [(type(t), t.dtype, t.stride(), t.requires_grad, t.is_leaf, t.tolist()) for t in (new, old)]
        assert seen[0] == seen[1]
        assert new.data_ptr() != old.data_ptr()
    assert copies[0].decays is False
    copies[1].sum().backward()
    assert copies[0].grad.mul_(2).tolist() == [[4] * 3] * 2
    assert weight.grad.tolist() == [[2] * 3] * 2


def test_tied_tensors_stay_tied():
    weight = torch.nn.Parameter(torch.ones(2, 3))
    embed, head, transposed, other = parity.fresh([weight, weight, weight.detach().T, torch.ones(2, 3)])
    transposed.zero_()
    assert embed is head
    assert not embed.any()
    assert other.all()
    assert weight.all()


def test_a_batch_does_not_take_its_data_set_along():
    batch = torch.empty(1 << 25, dtype=torch.uint8)[:4].fill_(7)
    copy = parity.fresh(batch)
    assert (copy.tolist(), copy.untyped_storage().nbytes()) == ([7] * 4, 4)


def test_a_sparse_argument_is_watched_without_being_made_dense():
    edges = torch.sparse_coo_tensor([[0, 5], [7, 1]], [1.0, 2.0], (10**7, 10**7))
    parity.assert_parity(lambda a: a._values().sum(), lambda a: torch.tensor(3.0), edges, **FIXED)
    small = torch.eye(3).to_sparse_csr()
    with fails_at("args[0]"):
        parity.assert_parity(lambda a: a.values().mul_(2).sum(), lambda a: torch.tensor(6.0), small, **FIXED)
    assert small.values().tolist() == [1, 1, 1]


FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


@pytest.mark.parametrize("name", ["bfloat16", *FLOAT8])
def test_narrow_floats_are_read_in_their_own_dtype(name):
    values = np.array([[0.5, 1], [4, 16]], np.float32)
    tensor = torch.from_numpy(values).to(getattr(torch, name))
    expected = values.astype(getattr(ml_dtypes, name))
    parity.assert_close([tensor.T, tensor[0, 0]], [expected.T, expected[0, 0]], rtol=0, atol=0)
    assert not parity.compare(tensor, expected.T, rtol=0, atol=0).ok


KINDS = {
    "sparse": lambda t: t.to_sparse(),
    "compressed rows": lambda t: t.to_sparse_csr(),
    "negative bit": lambda t: torch.complex(t, -t).conj().imag,
    "quantised": lambda t: torch.quantize_per_tensor(t, 0.5, 0, torch.qint8),
    "complex32": lambda t: t.to(torch.complex32),
    "conjugate bit": lambda t: t.to(torch.complex64).conj(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_tensor_are_compared_by_their_values(kind):
    values = [[0.0, 1.5], [-2.0, 0.0]]
    tensor = KINDS[kind](torch.tensor(values))
    expected = np.array(values, np.complex64 if tensor.is_complex() else np.float32)
    parity.assert_close([tensor, parity.fresh(tensor)], [expected, expected], rtol=0, atol=0)
    assert not parity.compare(tensor, -expected).ok


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "meta device"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "unbind"),
        (lambda: torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "float4_e2m1fn_x2"),
    ],
)
def test_a_tensor_that_cannot_be_read_is_refused_with_the_cause(make, cause):
    with raises_finding(Kind.UNREADABLE, problem=containing(cause)):
        parity.assert_close(make(), jnp.ones(2))


def test_meta_and_nested_arguments_do_not_count_as_changed():
    args = torch.ones(2, device="meta"), torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    report = parity.assert_parity(lambda *_: np.ones(1), lambda *_: np.ones(1), *args, **FIXED)
    assert [leaf.name for leaf in report.leaves] == ["output"]


def test_a_change_to_any_element_of_any_tensor_fails():
    dtypes = [torch.int64, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float64]
    leaves = {str(dtype): lambda v, dtype=dtype: torch.tensor(v).to(dtype) for dtype in dtypes}
    leaves |= {name: lambda v, make=make: make(torch.tensor([v]).float()) for name, make in KINDS.items()}
    require_every_change_to_fail(("deque", list(leaves)), leaves)


def test_a_module_among_the_arguments_may_run_but_not_change_its_buffers():
    run = lambda module, x: module(x)
    x, norm = torch.arange(6.0).reshape(3, 2), torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    assert has_finding(
        parity.assert_parity(run, run, norm.eval(), x, **FIXED), Kind.UNCOPIED_ARGUMENTS, names=["args[0]"]
    )
    with pytest.raises(TypeError, match=r"changed args\[0\].*inside a Sequential"):
        parity.assert_parity(run, run, norm.train(), x, **FIXED)


def test_each_out_of_a_rollout_is_a_tensor_as_it_stood():
    start = torch.zeros(1)
    _, outs = parity.rollout(lambda state, batch: (state.add_(batch), state), start, [1, 1])
    assert [tensor.item() for tensor in (start, *outs)] == [0, 1, 2]


def test_a_tensor_of_nan_or_zeros_is_noted():
    tensors = [torch.full((2,), torch.nan), torch.zeros(2)]
    report = parity.assert_close(tensors, tensors, allow_nan=True)
    assert len(report.notes) == 2 and has_finding(report, Kind.ALL_NAN, name="[0]")
    assert has_finding(report, Kind.BLANK_LEAVES, names=["[1]"])


def test_a_tensor_that_wants_a_gradient_is_not_left_out_silently():
    both = lambda x, tensor: (x * 2, tensor * 2)
    with pytest.raises(TypeError, match=r"args\[1\], which is a PyTorch tensor"):
        parity.assert_parity(both, both, jnp.ones(2), torch.ones(2, requires_grad=True), grad=True)
