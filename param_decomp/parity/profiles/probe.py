"""The program that preflight runs under a profile: it describes the machine and hashes the canary's bits."""

import hashlib
import importlib.metadata
import math
import sys
from collections.abc import Callable
from typing import Any

from ..processes import machine
from ..processes.child import Link
from ..settings import settings


def canary() -> dict[str, str]:
    """Run a few small programs and return a hash of each result.

    They are chosen so that every profile changes some.
    """
    import jax
    import jax.numpy as jnp

    x, y = _values(4096), _values(4096)[::-1]
    programs: dict[str, tuple[Callable[..., Any], *tuple[Any, ...]]] = {
        # One matmul is not enough: two machines may agree on one shape and differ on the next.
        "small matmul": (jnp.matmul, _values(8, 16), _values(16, 8)),
        "deep matmul": (jnp.matmul, _values(8, 8192), _values(8192, 8)),
        "large matmul": (jnp.matmul, _values(128, 512), _values(512, 128)),
        "multiply-add": (lambda a, b: a * b + a, x, y),
        "division": (lambda a, b: a / (jnp.abs(b) + 1) / 3, x, y),
        "functions": (lambda a: jnp.stack([jnp.tanh(a), jnp.exp(a), jax.lax.rsqrt(jnp.abs(a) + 1)]), x),
        "softmax": (jax.nn.softmax, _values(16, 100)),
        "long sums": (lambda a: jnp.concatenate([a.sum(0), a.sum(1), a.sum()[None]]), _values(16384, 64)),
    }
    # Checks set their own precision, so JAX_DEFAULT_MATMUL_PRECISION must not move the canary either.
    with jax.default_matmul_precision(settings().matmul_precision):
        results = {name: jax.device_get(jax.jit(f)(*args)) for name, (f, *args) in programs.items()}
    return {name: hashlib.sha256(result.tobytes()).hexdigest()[:16] for name, result in results.items()}


def _values(*shape: int) -> Any:
    """Return scattered float32 values in [-2, 2).

    They are made from integers, so every machine has the same.
    """
    import numpy as np

    index = np.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    # Knuth's multiplicative hash, cut to the 24 bits that a float32 holds exactly.
    bits = (index * index * np.uint64(2654435761) >> np.uint64(7)) % np.uint64(2**24)
    return (bits.astype(np.float32) / np.float32(2**22) - np.float32(2)).reshape(shape)


if __name__ == "__main__":
    versions = {name: importlib.metadata.version(name) for name in sys.argv[1:]}
    Link().send("probe", machine=versions | machine.describe(), canary=canary())
