"""The kinds of stage that programs are made of, each with its rewrites and mutations as lines of code.

The lines read and assign `x`, of shape [time, width]. In them `{c}` is the stage's constant, `{w}` its weight
and `{n}` the width. Arithmetic on constants alone is done by Python, in float64.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Kind:
    """One operation: its usual code, other code that equals it, and code that does not."""

    code: str
    rewrites: dict[str, str]
    mutations: dict[str, str]
    constants: tuple[float, ...] = ()
    weight: Literal["matrix", "bias", "gain"] | None = None
    has_epsilon: bool = False
    reduces: bool = False

    @property
    def constant_mutations(self) -> dict[str, float]:
        """The factors by which a mutation may multiply the constant."""
        if self.has_epsilon:
            return {"epsilon times 10": 10, "epsilon times 100": 100}
        return {"constant off by 3%": 1.03, "constant off by 0.3%": 0.997} if self.constants else {}


def _scan(update: str, rows: str = "x") -> str:
    return f"x = lax.scan(lambda m, row: ({update},) * 2, jnp.zeros_like(x[0]), {rows})[1]"


def _loop(update: str) -> str:
    return (
        "m, rows = jnp.zeros_like(x[0]), []\n"
        f"for row in x:\n    m = {update}\n    rows.append(m)\n"
        "x = jnp.stack(rows)"
    )


_CENTRE = "d = x - x.mean(-1, keepdims=True)\n"
_MEAN_SQUARE = "(x * x).mean(-1, keepdims=True)"
_AVERAGE = "{c} * m + (1 - {c}) * row"
_EPSILONS = (1e-6, 1e-5, 1e-3)

KINDS = {
    "matmul": Kind(
        "x = x @ {w}",
        rewrites={
            "transposed": "x = ({w}.T @ x.T).T",
            "split": "x = x[:, :4] @ {w}[:4] + x[:, 4:] @ {w}[4:]",
            "reversed": "x = x[:, ::-1] @ {w}[::-1]",
            "einsum": "x = jnp.einsum('ti,io->to', x, {w})",
        },
        mutations={"wrong axis": "x = x @ {w}.T", "dropped term": "x = x[:, 1:] @ {w}[1:]"},
        weight="matrix",
    ),
    "bias": Kind(
        "x = x + {w}",
        rewrites={"commuted": "x = {w} + x"},
        mutations={"sign": "x = x - {w}", "dropped term": "pass"},
        weight="bias",
    ),
    "layer norm": Kind(
        _CENTRE + "x = d / jnp.sqrt(x.var(-1, keepdims=True) + {c}) * {w}",
        rewrites={
            "rsqrt": _CENTRE + "x = d * lax.rsqrt(x.var(-1, keepdims=True) + {c}) * {w}",
            "spelt out": _CENTRE + "x = d / jnp.sqrt((d * d).mean(-1, keepdims=True) + {c}) * {w}",
        },
        mutations={
            "n - 1": _CENTRE + "x = d / jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + {c}) * {w}",
            "wrong axis": _CENTRE + "x = d / jnp.sqrt(x.var(0, keepdims=True) + {c}) * {w}",
            "dropped term": "x = x / jnp.sqrt(x.var(-1, keepdims=True) + {c}) * {w}",
            "epsilon outside": _CENTRE + "x = d / (jnp.sqrt(x.var(-1, keepdims=True)) + {c}) * {w}",
        },
        constants=_EPSILONS,
        weight="gain",
        has_epsilon=True,
    ),
    "rms norm": Kind(
        "x = x * (1 / jnp.sqrt(" + _MEAN_SQUARE + " + {c})) * {w}",
        rewrites={
            "rsqrt": "x = x * lax.rsqrt(" + _MEAN_SQUARE + " + {c}) * {w}",
            "spelt out": "x = x * {w} / jnp.sqrt((x * x).sum(-1, keepdims=True) / {n} + {c})",
        },
        mutations={
            "n - 1": "x = x * (1 / jnp.sqrt((x * x).sum(-1, keepdims=True) / ({n} - 1) + {c})) * {w}",
            "dropped term": "x = x * (1 / jnp.sqrt(" + _MEAN_SQUARE + ")) * {w}",
        },
        constants=_EPSILONS,
        weight="gain",
        has_epsilon=True,
    ),
    "tanh gelu": Kind(
        "x = nn.gelu(x, approximate=True)",
        rewrites={"spelt out": "x = 0.5 * x * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * (x + 0.044715 * x**3)))"},
        mutations={
            "other gelu": "x = nn.gelu(x, approximate=False)",
            "sibling": "x = x * nn.sigmoid(1.702 * x)",
        },
    ),
    "exact gelu": Kind(
        "x = nn.gelu(x, approximate=False)",
        rewrites={"spelt out": "x = 0.5 * x * lax.erfc(-x / 2**0.5)"},
        mutations={"other gelu": "x = nn.gelu(x, approximate=True)"},
    ),
    "silu": Kind(
        "x = nn.silu(x)",
        rewrites={"sigmoid": "x = x * nn.sigmoid(x)", "spelt out": "x = x / (1 + jnp.exp(-x))"},
        mutations={"sibling": "x = nn.gelu(x)", "sign": "x = x * nn.sigmoid(-x)"},
    ),
    "soft cap": Kind(
        "x = {c} * jnp.tanh(x / {c})",
        rewrites={"reciprocal": "x = {c} * jnp.tanh(x * (1 / {c}))"},
        mutations={"dropped term": "x = jnp.tanh(x / {c})"},
        constants=(1.3, 3.0, 5.0),
    ),
    "tanh": Kind(
        "x = jnp.tanh(x)",
        rewrites={"odd": "x = -jnp.tanh(-x)"},
        mutations={"sibling": "x = x / (1 + jnp.abs(x))"},
    ),
    "softmax": Kind(
        "x = nn.softmax(x, axis=-1)",
        rewrites={
            "spelt out": "e = jnp.exp(x - x.max(-1, keepdims=True))\nx = e / e.sum(-1, keepdims=True)",
            "reversed": "x = nn.softmax(x[:, ::-1], axis=-1)[:, ::-1]",
        },
        mutations={"wrong axis": "x = nn.softmax(x, axis=0)", "sign": "x = nn.softmax(-x, axis=-1)"},
    ),
    "residual": Kind(
        "x = x + {c} * jnp.tanh(x @ {w})",
        rewrites={
            "transposed": "x = {c} * jnp.tanh({w}.T @ x.T).T + x",
            "reciprocal": "x = x + jnp.tanh(x @ {w}) / (1 / {c})",
        },
        mutations={
            "sign": "x = x - {c} * jnp.tanh(x @ {w})",
            "dropped term": "x = {c} * jnp.tanh(x @ {w})",
        },
        constants=(0.1, 0.5, 0.7),
        weight="matrix",
    ),
    "multiply": Kind(
        "x = x * {c}",
        rewrites={"reciprocal": "x = x / (1 / {c})", "split constant": "x = x * 0.4 * ({c} / 0.4)"},
        mutations={"sign": "x = x * -{c}"},
        constants=(0.1, 0.3, 0.9, 1.7, 2.5),
    ),
    "divide": Kind(
        "x = x / {c}",
        rewrites={"reciprocal": "x = x * (1 / {c})", "split constant": "x = x / 2 / ({c} / 2)"},
        mutations={"dropped term": "pass"},
        constants=(10, 3, 1.2, 0.7),
    ),
    "multiply twice": Kind(
        "x = x * {c} * 1.1",
        rewrites={"folded constants": "x = x * ({c} * 1.1)", "commuted": "x = x * 1.1 * {c}"},
        mutations={"dropped term": "x = x * {c}"},
        constants=(0.3, 0.6, 1.9),
    ),
    "centre": Kind(
        "x = x - x.mean(0)",
        rewrites={"spelt out": "x = x - x.sum(0) / len(x)", "reversed": "x = x - x[::-1].mean(0)"},
        mutations={
            "wrong axis": "x = x - x.mean(1, keepdims=True)",
            "n - 1": "x = x - x.sum(0) / (len(x) - 1)",
        },
    ),
    "moving average": Kind(
        _loop(_AVERAGE),
        rewrites={"scan": _scan(_AVERAGE), "as a step": _loop("m + (1 - {c}) * (row - m)")},
        mutations={"dropped term": _loop("{c} * m + row"), "sign": _loop("{c} * m - (1 - {c}) * row")},
        constants=(0.6, 0.8, 0.9),
    ),
    "recurrence": Kind(
        _scan("jnp.tanh({c} * m + row)"),
        rewrites={"loop": _loop("jnp.tanh({c} * m + row)")},
        mutations={
            "reversed time": _scan("jnp.tanh({c} * m + row)", "x[::-1]") + "[::-1]",
            "sign": _scan("jnp.tanh(row - {c} * m)"),
        },
        constants=(0.3, 0.5, 0.9),
    ),
    "cumsum": Kind(
        "x = jnp.cumsum(x, axis=0)",
        rewrites={
            "scan": _scan("m + row"),
            "product": "x = jnp.tri(len(x), dtype=x.dtype) @ x",
        },
        mutations={
            "wrong axis": "x = jnp.cumsum(x, axis=1)",
            "dropped term": "x = jnp.cumsum(x, axis=0) - x",
        },
    ),
    "clip": Kind(
        "x = jnp.clip(x, -{c}, {c})",
        rewrites={
            "spelt out": "x = jnp.minimum(jnp.maximum(x, -{c}), {c})",
            "where": "x = jnp.where(jnp.abs(x) > {c}, jnp.sign(x) * {c}, x)",
        },
        mutations={"dropped term": "x = jnp.minimum(x, {c})"},
        constants=(0.7, 1.0, 1.3),
    ),
    "leaky relu": Kind(
        "x = jnp.where(x > 0, x, {c} * x)",
        rewrites={"maximum": "x = jnp.maximum(x, {c} * x)"},
        mutations={"sibling": "x = jnp.maximum(x, 0)", "sign": "x = jnp.where(x > 0, x, -{c} * x)"},
        constants=(0.01, 0.1, 0.2),
    ),
    "mean": Kind(
        "x = x.mean(-1)",
        rewrites={"spelt out": "x = x.sum(-1) * (1 / {n})", "reversed": "x = x[:, ::-1].mean(-1)"},
        mutations={"n - 1": "x = x.sum(-1) / ({n} - 1)", "sibling": "x = x.sum(-1)"},
        reduces=True,
    ),
    "sum": Kind(
        "x = x.sum(0)",
        rewrites={"reversed": "x = x[::-1].sum(0)", "split": "x = x[:2].sum(0) + x[2:].sum(0)"},
        mutations={"dropped term": "x = x[1:].sum(0)", "sibling": "x = x.mean(0)"},
        reduces=True,
    ),
    "mean square": Kind(
        "x = (x * x).mean()",
        rewrites={"split": "x = (x * x).mean(0).mean()", "spelt out": "x = (x**2).sum() / x.size"},
        mutations={"n - 1": "x = (x * x).sum() / (x.size - 1)", "sibling": "x = x.var()"},
        reduces=True,
    ),
}
