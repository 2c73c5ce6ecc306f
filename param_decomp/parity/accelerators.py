"""Accelerators as data: the built-in rows, and those of `[tool.parity.devices]`.

docs/internals/accelerators.md gives the source of each figure.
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
    "erf", "erfc", "erf_inv", "sinh", "cosh", "asinh", "acosh", "atanh", "log2", "pow", "reciprocal",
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
    # Whether a float8 product at the default precision keeps its whole sum in the tensor core.
    has_fast_float8: bool = True
    is_simulated: bool = False
    # For a real device that no row names, the row whose arithmetic it is assumed to have.
    taken_for: str = ""

    def at_least(self, precision: str) -> "Accelerator":
        """Return this device as it is when no product may be less precise than a `matmul_precision`."""
        if precision in ("highest", "float32"):
            return dataclasses.replace(self, default=self.highest, high=self.highest, has_fast_float8=False)
        if precision in ("high", "tensorfloat32"):
            return dataclasses.replace(self, default=self.high, has_fast_float8=False)
        return self

    def __str__(self) -> str:
        return f"a simulated {self.name}" if self.is_simulated else self.name


# The largest float32 errors in ulps, from JAX's docs/accuracy.md at 031068b. Its revision ce79c7d has far
# larger ones for log1p and asinh on v5p and v6e, and for acosh and atanh on v6e. Those depend on the release,
# so the larger stand here.
_ULPS_COLUMNS = "gpu", "v5e", "v5p", "v6e", "7x"
_ULPS = {
    "exp":        (2,    116,    109.5,  64.5,  65),
    "exp2":       (69,   141.5,  133,    90,    90),
    "expm1":      (1.5,  1772,   1357.5, 3.5,   3.5),
    "log":        (1,    4030.5, 62,     2.5,   2.5),
    "log1p":      (1,    4034,   2082,   2049,  3),
    "log2":       (2,    5159,   57.5,   2.5,   2.5),
    "tanh":       (5.5,  1365.5, 92,     1.5,   1.5),
    "logistic":   (4,    243,    124,    65.5,  64),
    "sinh":       (3,    1794,   1332.5, 59,    59.5),
    "cosh":       (2.5,  93.5,   99,     59,    59.5),
    "asinh":      (2,    4034.5, 2082,   2049,  3.5),
    "acosh":      (2.5,  4031,   61,     984,   5),
    "atanh":      (3.5,  2183.5, 43,     1025,  3.5),
    "reciprocal": (1,    198,    40,     1.5,   1.5),
    "erf":        (6.5,  7.5,    8.5,    1.5,   1.5),
    "erfc":       (66.5, 145,    157,    124.5, 125),
    "erf_inv":    (65,   427,    65.5,   65,    65.5),
}  # fmt: skip


def _published_ulps(column: str) -> tuple[tuple[str, float], ...]:
    return tuple((name, row[_ULPS_COLUMNS.index(column)]) for name, row in _ULPS.items())


def _gpu(kinds: tuple[str, ...], **blocks: BlockSum) -> Accelerator:
    """Return a GPU's row. It multiplies float32 in TF32 if its tensor cores take that."""
    algorithm = "TF32_TF32_F32" if "tf32" in blocks else "F32_F32_F32"
    return Accelerator(
        kinds[0].lower(),
        f"NVIDIA {kinds[0]}",
        "cuda",
        kinds,
        default=algorithm,
        high=algorithm,
        blocks=tuple(blocks.items()),
        ulps=_published_ulps("gpu"),
    )


def _tpu(version: str, kinds: tuple[str, ...]) -> Accelerator:
    passes = "BF16_BF16_F32", "BF16_BF16_F32_X3", "BF16_BF16_F32_X6"
    ulps = _published_ulps(version)
    return Accelerator(
        f"tpu-{version}", f"TPU {version}", "tpu", kinds, *passes, ulps=ulps, has_float64=False
    )


# These two are from Khattak and Mikaitis (arXiv 2512.07004).
_A100 = {"bfloat16": BlockSum(8, 24), "float16": BlockSum(8, 24), "tf32": BlockSum(4, 24)}
_H100 = {
    "bfloat16": BlockSum(16, 25),
    "float16": BlockSum(16, 25),
    "tf32": BlockSum(8, 25),
    "float8": BlockSum(32, 13, 13),
}
# This one is assumed: half of an A100's block, with no bit beyond float32's. Only float16 has tensor cores.
_BEFORE_A100 = {"float16": BlockSum(4, 23)}

_BUILT_IN = (
    _gpu(("T4", "T4G"), **_BEFORE_A100),
    _gpu(("V100", "V100S"), **_BEFORE_A100),
    _gpu(("A100", "A800"), **_A100),
    _gpu(("H100", "H800"), **_H100),
    _gpu(("H200", "GH200"), **_H100),
    _gpu(("B200", "GB200"), **_H100),  # Its tensor cores are assumed to be an H100's.
    _tpu("v5e", ("v2", "v3", "v4", "v5 lite", "v5e")),
    _tpu("v5p", ("v5", "v5p")),
    _tpu("v6e", ("v6 lite", "v6e")),
    _tpu("7x", ("TPU7x", "7x")),
)
# Their arithmetic is that of the t4 or the h100, so a run over all devices has no need of them.
_REPEATS = ("v100", "h200", "b200")
# The names of NVIDIA's GPUs from before the A100, and of AMD's from before the MI300 or for desktops.
_WITHOUT_TF32 = re.compile(
    r"\b(?:GTX?|TITAN|Quadro(?! RTX A)|RTX 20[678]0|MX\d+|CMP [345]0HX|Xavier|Tegra|PG50\d"
    r"|(?:[KMPT]|G[PV]|V)\d+[A-Z]{0,2}|MI[12]?\d\d[A-Z]?|Radeon (?:RX|PRO|VII))\b",
    re.IGNORECASE,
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


def distinct_accelerators(settings: Settings) -> dict[str, Accelerator]:
    """Return one built-in device for each arithmetic, and all of the project's own."""
    return {name: device for name, device in accelerators(settings).items() if name not in _REPEATS}


def simulated_device(name: str, settings: Settings) -> Accelerator:
    """Return the device of that name, set up to be simulated."""
    rows = accelerators(settings)
    if name not in rows:
        raise UnusableError(f"No device is named {name!r}. {suggestion(name, [*rows])}")
    return dataclasses.replace(rows[name], is_simulated=True)


def recognise_device(platform: str, kind: str, settings: Settings) -> Accelerator:
    """Find the row for a real device.

    Of the rows whose `kinds` occur in its `device_kind`, the longest match wins. A device that no row names
    gets the least exact arithmetic that is known for its platform, without TF32 if it is too old for that.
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
        like = rows["tpu-v5e"]
    elif _WITHOUT_TF32.search(kind):
        like = rows["t4"]
    else:
        like = dataclasses.replace(rows["a100"], blocks=tuple((_H100 | _A100).items()))
    return dataclasses.replace(like, name=kind, taken_for=like.name)
