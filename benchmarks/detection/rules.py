"""How other tools judge one leaf. `got` and `ref` are widened; `exact` is from a double-precision run."""

from collections.abc import Callable

import numpy as np

Rule = Callable[[np.ndarray, np.ndarray, np.ndarray, str], bool]

# (rtol, atol), from torch.testing._comparison._DTYPE_PRECISIONS.
_TORCH = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "complex64": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
    "complex128": (1e-7, 1e-7),
}
DOUBLE = ("float64", "complex128")


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.abs(x) ** 2)))


def chex(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    """The defaults of `chex.assert_trees_all_close`."""
    return np.allclose(got, ref, rtol=1e-6, atol=0)


def torch_testing(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    """The defaults of `torch.testing.assert_close`."""
    return np.allclose(got, ref, *_TORCH.get(dtype, (0, 0)))


def dynamo(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    """`torch._dynamo.utils.same`, given a float64 reference, at its default tolerance of 1e-4."""
    multiplier = 3 if dtype in ("float16", "bfloat16") or ref.size < 1000 else 2
    return np.allclose(got, ref, 1e-4, 1e-4) or rms(got - exact) <= multiplier * rms(ref - exact) + 1e-5


def flash_attention(got: np.ndarray, ref: np.ndarray, exact: np.ndarray, dtype: str) -> bool:
    """At most twice the reference's own largest error."""
    return bool(np.abs(got - exact).max() <= 2 * np.abs(ref - exact).max())


def peers(dtype: str) -> dict[str, Rule]:
    """The rules that apply to a dtype. FlashAttention's needs a wider one to compare with."""
    rules: dict[str, Rule] = {"chex": chex, "torch.testing": torch_testing, "torch dynamo": dynamo}
    return rules if dtype in DOUBLE else rules | {"FlashAttention": flash_attention}
