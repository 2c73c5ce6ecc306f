"""Accelerators as data: the built-in rows, and those of `[tool.parity.devices]`.

docs/accelerators.md gives the source of each figure.
"""

import dataclasses
import re
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from .errors import UnusableError
from .settings import Settings, parse_table, suggestion

SIMULATED_DEVICE = "PARITY_DEVICE"
"""The environment variable that names the device to simulate."""

# The names of JAX's dot algorithms that a device may use for a float32 product.
_Algorithm = Literal[
    "F32_F32_F32",
    "TF32_TF32_F32",
    "TF32_TF32_F32_X3",
    "F16_F16_F32",
    "BF16_BF16_F32",
    "BF16_BF16_F32_X3",
    "BF16_BF16_F32_X6",
    "BF16_BF16_F32_X9",
]
_Operands = Literal["tf32", "bfloat16", "float16", "float8"]
_FunctionName = Literal[
    "exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos", "tan", "sqrt", "rsqrt", "cbrt",
    "erf", "sinh", "cosh", "asinh", "acosh", "atanh", "pow",
]  # fmt: skip
_Precision = Annotated[_Algorithm | None, Meta(description=f"one of {', '.join(get_args(_Algorithm))}")]


class BlockSum(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a tensor core adds: so many exact products and the running sum at once.

    Each is truncated to `bits` fraction bits below the largest exponent, and their sum to `sum_bits`.
    The upper limits are what the simulation can add exactly in two float32 halves.
    """

    terms: Annotated[int, Meta(ge=1, le=64)]
    bits: Annotated[int, Meta(ge=1, le=27)]
    sum_bits: Annotated[int, Meta(ge=1, le=23)] = 23


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """One device's arithmetic. It is a plain value, so it can be part of a cache's key."""

    name: str
    description: str = ""
    platform: str = "cuda"
    # Words in the `device_kind` that JAX gives the real device.
    kinds: tuple[str, ...] = ()
    # The algorithm of a float32 product at each of JAX's precisions.
    default: str = "F32_F32_F32"
    high: str = "F32_F32_F32"
    highest: str = "F32_F32_F32"
    # By the operands' format. Products of any other are added as on a CPU.
    blocks: tuple[tuple[str, BlockSum], ...] = ()
    # The largest error of float32 functions. Any other is as on a CPU.
    ulps: tuple[tuple[str, float], ...] = ()
    has_float64: bool = True
    flushes_float16: bool = False
    is_simulated: bool = False

    def at_least(self, precision: str) -> "Accelerator":
        """Return this device as it is when no product may be less precise than a `matmul_precision`."""
        if precision in ("highest", "float32"):
            return dataclasses.replace(self, default=self.highest, high=self.highest)
        return (
            dataclasses.replace(self, default=self.high) if precision in ("high", "tensorfloat32") else self
        )

    def __str__(self) -> str:
        return f"a simulated {self.name}" if self.is_simulated else self.name


def _gpu(name: str, kinds: tuple[str, ...], half: BlockSum, **others: BlockSum) -> Accelerator:
    blocks = {"bfloat16": half, "float16": half, **others}
    tf32 = "TF32_TF32_F32"
    return Accelerator(name, f"NVIDIA {kinds[0]}", "cuda", kinds, tf32, tf32, blocks=tuple(blocks.items()))


def _tpu(version: str, kinds: tuple[str, ...], **ulps: float) -> Accelerator:
    passes = "BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"
    return Accelerator(
        f"tpu-{version}", f"TPU {version}", "tpu", kinds, *passes, ulps=tuple(ulps.items()), has_float64=False
    )


# Tensor cores are from Khattak and Mikaitis (arXiv 2512.07004), and the ulps from JAX's page on accuracy.
_BUILT_IN = (
    _gpu("a100", ("A100",), BlockSum(8, 24), tf32=BlockSum(4, 24)),
    _gpu("h100", ("H100", "H200"), BlockSum(16, 25), tf32=BlockSum(8, 25), float8=BlockSum(32, 13, 13)),
    _tpu("v5e", ("v2", "v3", "v4", "v5 lite", "v5e"), exp=116, log=4030, tanh=1365, logistic=243),
    _tpu("v5p", ("v5", "v5p"), exp=109.5, log=62, tanh=92, logistic=124),
    _tpu("v6e", ("v6 lite", "v6e"), exp=64.5, log=2.5, tanh=1.5, logistic=65),
)


class _DeviceRow(msgspec.Struct):
    """One table of `[tool.parity.devices]`, as the user may write it."""

    like: Annotated[str | None, Meta(description="the name of another device")] = None
    description: Annotated[str, Meta(description="a string")] = ""
    platform: Annotated[Literal["cuda", "rocm", "tpu"] | None, Meta(description="cuda, rocm or tpu")] = None
    kinds: Annotated[
        tuple[Annotated[str, Meta(min_length=1)], ...], Meta(description='a list of names, such as ["L40S"]')
    ] = ()
    default: _Precision = None
    high: _Precision = None
    highest: _Precision = None
    blocks: Annotated[
        dict[_Operands, BlockSum],
        Meta(
            description=f"a table that gives {', '.join(get_args(_Operands))} or some of them "
            "{ terms = 1 to 64, bits = 1 to 27, sum_bits = 1 to 23 }"
        ),
    ] = msgspec.field(default_factory=dict)
    ulps: Annotated[
        dict[_FunctionName, Annotated[float, Meta(ge=0, le=2**20)]],
        Meta(
            description=f"a table of numbers from 0 to 2^20, for any of {', '.join(get_args(_FunctionName))}"
        ),
    ] = msgspec.field(default_factory=dict)
    has_float64: Annotated[bool | None, Meta(description="true or false")] = None
    flushes_float16: Annotated[bool | None, Meta(description="true or false")] = None


def accelerators(settings: Settings) -> dict[str, Accelerator]:
    """Return the built-in devices and the project's own, by name."""
    rows = {device.name: device for device in _BUILT_IN}
    for name, table in settings.devices.items():
        where = f"{settings.root / 'pyproject.toml'}: [tool.parity.devices.{name}]"
        if name in rows or not re.fullmatch(r"\w[\w.+-]*", name):
            raise UnusableError(
                f"{where}: {name!r} cannot name a device. Use letters, digits and hyphens, "
                "and a name that no built-in device has."
            )
        row = parse_table(table, _DeviceRow, where)
        if row.like is not None and row.like not in rows:
            raise UnusableError(
                f"{where}: no earlier device is named {row.like!r}. {suggestion(row.like, [*rows])}"
            )
        base = rows[row.like] if row.like else Accelerator(name)
        fields = {key: x for key, x in msgspec.structs.asdict(row).items() if x is not None and key != "like"}
        fields |= {key: tuple((dict(getattr(base, key)) | fields[key]).items()) for key in ("blocks", "ulps")}
        rows[name] = dataclasses.replace(base, name=name, **fields)
    return rows


def simulated_device(name: str, settings: Settings) -> Accelerator:
    """Return the device of that name, set up to be simulated."""
    rows = accelerators(settings)
    if name not in rows:
        raise UnusableError(f"No device is named {name!r}. {suggestion(name, [*rows])}")
    return dataclasses.replace(rows[name], is_simulated=True)


def recognise_device(platform: str, kind: str, settings: Settings) -> Accelerator:
    """Find the row for a real device.

    Of the rows whose `kinds` occur in its `device_kind`, the longest match wins.

    One that no row names gets the least exact arithmetic that is known for its platform.
    """
    rows, is_tpu = accelerators(settings), platform == "tpu"
    matches = [
        (len(word), number, device)
        for number, device in enumerate(rows.values())
        for word in device.kinds
        if (device.platform == "tpu") == is_tpu and re.search(rf"\b{re.escape(word)}\b", kind, re.IGNORECASE)
    ]
    if matches:
        return max(matches, key=lambda match: match[:2])[2]
    if is_tpu:
        return dataclasses.replace(rows["tpu-v5e"], name=f"{kind} (taken for a tpu-v5e)")
    blocks = tuple((dict(rows["h100"].blocks) | dict(rows["a100"].blocks)).items())
    return dataclasses.replace(rows["a100"], name=f"{kind} (taken for an a100)", blocks=blocks)
