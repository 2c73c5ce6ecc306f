"""A `PinRecord` as the bytes of one `.npz` file, and back. docs/internals/pins.md specifies it.

The `_Stored` classes are the manifest's schema, in the order in which it is written. A field whose default
is `UNSET` is optional and is written only when it is set, so adding one changes no existing pin's bytes.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import math
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, Meta, Struct, UnsetType

from ..comparison.host import Keys
from ..comparison.tolerances import Options
from ..comparison.trees import Leaf, Leaves
from ..comparison.trees import Path as TreePath
from ..errors import Damaged, PinError
from ..noise.levels import Cause, LeafNoise, Levels, Noise, Standing, UnknownOp
from ..reports import wording
from ..reports.findings import Finding, Kind
from ..verdict.standard import Standard, TableSummary, WideResult
from .disk import open_file
from .entries import (
    ARRAY_KINDS,
    NESTING,
    EntryKind,
    PinEntry,
    as_leaves,
    dtype_and_shape,
    extended_dtype,
    numeric_dtype,
    output_entries,
    raw_array,
)
from .npz import ZIP_MAGICS, encode_npy, member, member_array, open_archive, pack, verify_checksum
from .summaries import InputSummary

FORMAT = 3
MANIFEST = "parity-pin.json"
# A leaf takes about 200 bytes, so this is room for 300,000 of them.
MANIFEST_BYTES = 64 << 20

# Relative noise above this is a fifth of a float16 roundoff, and over a thousand of float32's.
_COARSE = 1e-4

T = TypeVar("T")
# Puts an array in the archive, and returns the name of its member.
_Store = Callable[[np.ndarray], str]
# Takes the names of a member and of its dtype, and returns the array.
_Fetch = Callable[[str, str], np.ndarray]
_SPELLED: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "bytes": bytes.fromhex}


@dataclasses.dataclass(frozen=True)
class PinRecord:
    """All that a pin's file holds. `from_elsewhere` says that the outputs came from `expected=`."""

    inputs: tuple[PinEntry, ...]
    outputs: tuple[PinEntry, ...]
    noise: Noise | None
    caveats: tuple[Finding, ...] = ()
    options: Options = dataclasses.field(default_factory=Options)
    from_elsewhere: bool = False
    x64: bool = False
    machine: Mapping[str, str] = dataclasses.field(default_factory=dict)
    wide: WideResult | None = None
    trail: bytes = b""
    # The reference is PyTorch code, which no check runs. A `standalone` file needs no generator.
    pytorch: bool = False
    standalone: bool = False
    # That of the file which it was read from. Files are always written in the latest.
    format: int = FORMAT
    # The versions of other libraries than those in `machine` that may have made the inputs.
    libraries: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Where the inputs are not stored, the `code_digest` of the JAX reference that made the outputs.
    program: str | None = None
    # The versions of the packages, beside those in `machine`, that the reference's trace passed through.
    traced_libraries: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def standard(self) -> Standard:
        """The outputs and their noise, as the checks take them."""
        expected = as_leaves(self.outputs)
        return Standard(expected, self.noise, self.wide, self.caveats, is_pinned=True, trail=self.trail)

    @property
    def is_from_reference(self) -> bool:
        """Whether the outputs were made by a reference that a check may run."""
        return not (self.from_elsewhere or self.pytorch)

    @functools.cached_property
    def has_inputs(self) -> bool:
        """Whether the inputs' values are stored, and not only their summaries."""
        return not any(isinstance(entry.value, InputSummary) for entry in self.inputs)


_StoredPath = Annotated[tuple[str | int, ...], Meta(min_length=1, max_length=NESTING)]
_StoredShape = Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=64)]  # NumPy's most axes.
_StoredTolerance = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_StoredFloat = Annotated[str, Meta(pattern="^(b?float16|float32)$")]
# Measured limits lie well inside this range. A far larger one would let any candidate pass.
_StoredSigmas = Annotated[float, Meta(ge=1, le=100)]


class _StoredEntry(Struct):
    path: _StoredPath
    name: str
    kind: EntryKind
    value: bool | int | float | str | dict[str, str] | UnsetType | None = UNSET
    dtype: str | UnsetType = UNSET
    shape: _StoredShape | UnsetType = UNSET
    weak: bool | UnsetType = UNSET
    same_as: _StoredPath | UnsetType = UNSET
    summary: InputSummary | UnsetType = UNSET
    member: str | UnsetType = UNSET


class _StoredLevels(Struct):
    array: str  # A key of `_StoredNoise.arrays`.
    base: Annotated[int, Meta(ge=-(2**14), le=2**14)]  # In quarter octaves, past the range of float64.


class _StoredLeafNoise(Struct):
    path: tuple[str | int, ...]
    sigma: _StoredLevels | None
    noisy: int
    rms_limit: _StoredSigmas
    relative: float
    standing: Standing
    reach: _StoredLevels | None
    decisions: tuple[str, ...]
    causes: tuple[Cause, ...] | UnsetType = UNSET
    # Before format 3 the first two were given for all leaves at once, and the last as a note.
    element_limit: _StoredSigmas | UnsetType = UNSET
    coarse: bool | UnsetType = UNSET
    unchecked: int | UnsetType = UNSET


class _StoredAbout(Struct):
    format: Literal[1]
    leaves: list[_StoredLeafNoise]
    unknown: tuple[UnknownOp, ...] | UnsetType = UNSET
    # Formats 1 and 2 have these.
    element_limit: _StoredSigmas | UnsetType = UNSET
    notes: tuple[str, ...] | UnsetType = UNSET
    coarse: bool | UnsetType = UNSET


class _StoredArray(Struct):
    member: str
    dtype: str


class _StoredNoise(Struct):
    about: _StoredAbout
    arrays: dict[str, _StoredArray]


class _StoredWide(Struct):
    outputs: list[_StoredEntry]
    noise: _StoredNoise
    constants: tuple[tuple[Annotated[float, Meta(gt=0)], _StoredFloat], ...]
    tables: TableSummary


class _StoredOptions(Struct):
    grad: bool
    rtol: _StoredTolerance | None
    atol: _StoredTolerance | None
    allow_nan: bool
    allow_less_precise: bool | Annotated[float, Meta(ge=1)] | UnsetType = UNSET


class _StoredFormat(Struct):
    """All that the manifests of every format have in common."""

    format: Annotated[int, Meta(ge=1)]


class _StoredManifest(_StoredFormat):
    machine: dict[str, str]
    x64: bool
    options: _StoredOptions
    from_elsewhere: bool
    notes: tuple[str, ...]
    inputs: list[_StoredEntry]
    outputs: list[_StoredEntry]
    noise: _StoredNoise | None
    weakened: tuple[str, ...] | UnsetType = UNSET
    where: list[_StoredEntry] | UnsetType = UNSET
    wide: _StoredWide | UnsetType = UNSET
    trail: str | UnsetType = UNSET
    pytorch: bool | UnsetType = UNSET
    standalone: bool | UnsetType = UNSET
    libraries: dict[str, str] | UnsetType = UNSET
    program: str | UnsetType = UNSET
    traced_libraries: dict[str, str] | UnsetType = UNSET


def encode(record: PinRecord) -> bytes:
    """Make the file's content. The same record gives the same bytes."""
    members: dict[str, bytes] = {}
    names: dict[bytes, str] = {}

    def store(array: np.ndarray) -> str:
        is_extended = extended_dtype(array.dtype.name) is not None
        content = encode_npy(array.view(f"u{array.itemsize}") if is_extended else array)
        # A frozen weight is both an input and a part of the final state, and is stored once.
        name = names.setdefault(hashlib.sha256(content).digest(), f"{len(names)}.npy")
        members[name] = content
        return name

    options = record.options
    manifest = _StoredManifest(
        format=FORMAT,
        machine=dict(sorted(record.machine.items())),
        x64=record.x64,
        options=_StoredOptions(
            options.grad,
            options.rtol,
            options.atol,
            options.allow_nan,
            _stored_factor(options.allow_less_precise),
        ),
        from_elsewhere=record.from_elsewhere,
        notes=wording.sentences(record.caveats, wording.NOTES),
        inputs=[_stored_entry(entry, store) for entry in record.inputs],
        outputs=[_stored_entry(entry, store) for entry in record.outputs],
        noise=None if record.noise is None else _stored_noise(record.noise, store),
        weakened=wording.sentences(record.caveats, wording.WEAKENINGS) or UNSET,
        trail=store(np.frombuffer(record.trail, np.uint8)) if record.trail else UNSET,
        pytorch=record.pytorch or UNSET,
        standalone=record.standalone or UNSET,
        libraries=dict(sorted(record.libraries.items())) or UNSET,
        program=record.program or UNSET,
        traced_libraries=dict(sorted(record.traced_libraries.items())) or UNSET,
    )

    def stored_leaves(leaves: Leaves) -> list[_StoredEntry]:
        return [_stored_entry(entry, store) for entry in output_entries(leaves)]

    if options.where:
        manifest.where = stored_leaves({path: Leaf("where", mask) for path, mask in options.where.items()})
    if wide := record.wide:
        outputs = as_leaves(record.outputs)
        values = stored_leaves({path: Leaf(outputs[path].name, value) for path, value in wide.values.items()})
        manifest.wide = _StoredWide(values, _stored_noise(wide.noise, store), wide.constants, wide.tables)
    # msgspec's own encoder spells floats and non-ASCII text otherwise, which would change a pin's bytes.
    text = json.dumps(manifest, default=_set_fields, allow_nan=False, separators=(",", ":")).encode()
    if len(text) > MANIFEST_BYTES:
        raise PinError(
            f"The manifest would take {len(text):,} bytes, past the limit of {MANIFEST_BYTES >> 20} MiB. "
            "Pass long lists of Python numbers as arrays."
        )
    return pack({MANIFEST: text} | members)


def decode(content: bytes) -> PinRecord:
    """Read the record in a file's content, with read-only arrays. Raises `Damaged`."""
    if not content.startswith(ZIP_MAGICS):
        raise Damaged("it is not a pin, which is a zip archive")
    with open_archive(io.BytesIO(content), len(content)) as archive:
        manifest = _read_manifest(archive)
        verify_checksum(content, archive)

        @functools.cache
        def fetch(name: str, dtype_name: str) -> np.ndarray:
            array, dtype = read(name), extended_dtype(dtype_name)
            return array.view(dtype) if dtype is not None and array.dtype == f"u{dtype.itemsize}" else array

        @functools.cache
        def read(name: str) -> np.ndarray:
            array = member_array(archive, name)
            array.flags.writeable = False
            return array

        inputs = tuple(_entry(stored, fetch) for stored in manifest.inputs)
        outputs = tuple(_entry(stored, fetch) for stored in manifest.outputs)
        noise = None if manifest.noise is None else _noise(manifest.noise, fetch)
        masks = {entry.path: entry.value for entry in (_entry(x, fetch) for x in manifest.where or ())}
        wide = _wide(manifest.wide, outputs, noise, fetch) if manifest.wide else None
        trail = read(manifest.trail).tobytes() if manifest.trail else b""
    _require_trees(inputs, outputs)
    if not all(isinstance(mask, np.ndarray) and mask.dtype == bool for mask in masks.values()):
        raise Damaged("its masks are not boolean arrays")
    options = Options(**_set_fields(manifest.options), where=masks)
    old_notes = manifest.noise and manifest.noise.about.notes
    caveats = (
        *(Finding(Kind.STORED_NOTE, text=text) for text in (*manifest.notes, *(old_notes or ()))),
        # Earlier formats give reasons there. What those cost is now worked out by each check, and said by it.
        *(
            Finding(Kind.STORED_WEAKENING if manifest.format >= 3 else Kind.STORED_NOTE, text=text)
            for text in manifest.weakened or ()
        ),
    )
    record = PinRecord(
        inputs,
        outputs,
        noise,
        caveats,
        options,
        manifest.from_elsewhere,
        manifest.x64,
        manifest.machine,
        wide,
        trail,
        manifest.pytorch is True,
        manifest.standalone is True,
        manifest.format,
        manifest.libraries or {},
        manifest.program or None,
        manifest.traced_libraries or {},
    )
    return (
        _with_coarse_leaves(record, manifest.noise.about.coarse)
        if manifest.noise and record.format < 3
        else record
    )


def _with_coarse_leaves(record: PinRecord, is_any_coarse: bool | UnsetType) -> PinRecord:
    """Work out which leaves are in half precision. An earlier format says at most whether any is."""
    assert record.noise is not None
    half = {"float16", "bfloat16"}
    dtypes = {entry.path: entry.dtype for entry in record.outputs}
    has_half = not half.isdisjoint(entry.dtype for entry in (*record.inputs, *record.outputs))

    def is_coarse(path: TreePath, leaf: LeafNoise) -> bool:
        wide = record.wide and record.wide.noise.leaves.get(path)
        if is_any_coarse is False or dtypes.get(path) in half:
            return is_any_coarse is not False
        if leaf.sigma is None or leaf.reach:  # Half precision may reach it through a decision.
            return is_any_coarse is True or has_half
        # A leaf that half precision does not reach has the same noise in the wide run.
        return leaf.relative > (2 * wide.relative if wide else _COARSE)

    coarse = {path for path, leaf in record.noise.leaves.items() if is_coarse(path, leaf)}
    leaves = {p: dataclasses.replace(x, is_coarse=p in coarse) for p, x in record.noise.leaves.items()}
    wide, caveats = record.wide, record.caveats
    if wide:
        wide = dataclasses.replace(wide, values={p: x for p, x in wide.values.items() if p in coarse})
    elif coarse and is_any_coarse is UNSET:
        caveats = (*caveats, Finding(Kind.PIN_WITHOUT_WIDE_RESULT))
    return dataclasses.replace(record, noise=Noise(leaves), wide=wide, caveats=caveats)


def read_pin(file: Path, remedy: str = "Restore it from version control.") -> PinRecord:
    """Read the record in a pin's file, for one use."""
    __tracebackhide__ = True
    with open_file(file, remedy) as (stream, _):
        return decode(stream.read())


def _stored_factor(factor: float) -> bool | float | UnsetType:
    return UNSET if factor == 1 else True if math.isinf(factor) else factor


def _set_fields(stored: Struct) -> dict[str, Any]:
    return {key: value for key, value in msgspec.structs.asdict(stored).items() if value is not UNSET}


def _read_manifest(archive: zipfile.ZipFile) -> _StoredManifest:
    if MANIFEST not in archive.namelist():
        raise Damaged(
            "it has no manifest, so it is not a pin",
            "Keep it outside pins/, read it with parity.load, and pin its outputs with Case(expected=...).",
        )
    with member(archive, MANIFEST) as (stream, size):
        if size > MANIFEST_BYTES:
            raise Damaged(f"the manifest takes {size:,} bytes, past the limit of {MANIFEST_BYTES >> 20} MiB")
        text = stream.read(size)
    try:
        manifest = json.loads(text)
    except RecursionError:
        raise Damaged("its manifest is nested too deeply") from None
    except ValueError:
        raise Damaged("its manifest is not JSON") from None
    version = _convert(manifest, _StoredFormat).format
    if version > FORMAT:
        raise Damaged(
            f"it has pin format {version}, which is newer than the format {FORMAT} that this version reads",
            "Upgrade param-decomp-parity.",
        )
    return _convert(manifest, _StoredManifest)


def _convert(manifest: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(manifest, kind)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:  # JSON can spell a lone surrogate.
        raise Damaged(f"its manifest is not valid ({error})") from None


def _stored_entry(entry: PinEntry, store: _Store) -> _StoredEntry:
    stored = _StoredEntry(entry.path, entry.name, entry.kind)
    if entry.is_array:
        stored.dtype, stored.shape = entry.dtype, entry.shape
        stored.weak, stored.same_as = entry.weak or UNSET, entry.same_as or UNSET
        if isinstance(entry.value, InputSummary):
            stored.summary = entry.value
        else:
            stored.member = store(raw_array(entry.value))
    elif entry.kind not in ("list", "dict"):
        stored.value = _to_json(entry.value)
    return stored


def _entry(stored: _StoredEntry, fetch: _Fetch) -> PinEntry:
    path, name, kind = stored.path, stored.name, stored.kind
    if kind in ("list", "dict"):
        return PinEntry(path, name, kind)
    if kind not in ARRAY_KINDS:
        return PinEntry(path, name, kind, _from_json(stored))
    if stored.dtype is UNSET or stored.shape is UNSET:
        raise Damaged(f"its manifest gives the array {name} no 'dtype' or no 'shape'")
    same_as = None if stored.same_as is UNSET else stored.same_as
    entry = PinEntry(path, name, kind, None, stored.dtype, stored.shape, stored.weak is True, same_as)
    if stored.summary is not UNSET:
        return dataclasses.replace(entry, value=stored.summary)
    if stored.member is UNSET:
        raise Damaged(f"its manifest gives the array {name} neither a 'member' nor a 'summary'")
    array = fetch(stored.member, entry.dtype)
    is_keys = entry.dtype.startswith("key<") and array.dtype == np.uint32 and array.ndim > 0
    value = Keys(array, entry.dtype[4:-1]) if is_keys else array
    if dtype_and_shape(value) != (entry.dtype, entry.shape):
        raise Damaged(f"{name} is not the {entry.signature} that its manifest promises")
    return dataclasses.replace(entry, value=value)


def _to_json(value: Any) -> Any:
    """Convert a value for JSON. Complex numbers, bytes, NaN and infinity are spelled out under their type."""
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return {type(value).__name__: repr(value)}
    return value


def _from_json(stored: _StoredEntry) -> Any:
    match stored.kind, stored.value:
        case "named" | "opaque", str(called):
            return called
        case "dtype", str(name) if (dtype := numeric_dtype(name)) is not None:
            return dtype
        case "python", dict(spelled):
            with contextlib.suppress(KeyError, ValueError):
                ((spelling, text),) = spelled.items()
                return _SPELLED[spelling](text)
        case "python", value if value is not UNSET:
            return value
    raise Damaged(f"its manifest gives {stored.name} no valid 'value'")


def _stored_noise(noise: Noise, store: _Store) -> _StoredNoise:
    arrays: dict[str, _StoredArray] = {}

    def stored_levels(name: str, levels: Levels | None) -> _StoredLevels | None:
        if levels is None:
            return None
        arrays[name] = _StoredArray(store(levels.codes), levels.codes.dtype.name)
        return _StoredLevels(name, levels.base)

    leaves = [
        _StoredLeafNoise(
            path=path,
            sigma=stored_levels(f"sigma{number}", leaf.sigma),
            noisy=leaf.noisy,
            rms_limit=leaf.rms_limit,
            relative=leaf.relative,
            standing=leaf.standing,
            reach=stored_levels(f"reach{number}", leaf.reach),
            decisions=leaf.decisions,
            causes=leaf.causes or UNSET,
            element_limit=leaf.element_limit,
            coarse=leaf.is_coarse or UNSET,
            unchecked=leaf.unchecked or UNSET,
        )
        for number, (path, leaf) in enumerate(sorted(noise.leaves.items(), key=lambda item: repr(item[0])))
    ]
    return _StoredNoise(_StoredAbout(1, leaves, noise.unknown_ops or UNSET), arrays)


def _noise(stored: _StoredNoise, fetch: _Fetch) -> Noise:
    arrays = {name: fetch(array.member, array.dtype) for name, array in stored.arrays.items()}

    def levels(named: _StoredLevels | None) -> Levels | None:
        if named is None:
            return None
        if named.array not in arrays or arrays[named.array].dtype not in (np.uint8, np.uint16):
            raise Damaged(f"its noise has no array {named.array!r} of uint8 or uint16")
        return Levels(arrays[named.array], named.base)

    def element_limit(leaf: _StoredLeafNoise) -> float:
        if not (limit := leaf.element_limit or about.element_limit):
            raise Damaged("its noise gives a leaf no 'element_limit'")
        return limit

    about = stored.about
    leaves = {
        leaf.path: LeafNoise(
            sigma=levels(leaf.sigma),
            noisy=leaf.noisy,
            element_limit=element_limit(leaf),
            rms_limit=leaf.rms_limit,
            relative=leaf.relative,
            standing=leaf.standing,
            reach=levels(leaf.reach),
            decisions=leaf.decisions,
            causes=leaf.causes or (),
            is_coarse=leaf.coarse is True,
            unchecked=leaf.unchecked or 0,
        )
        for leaf in about.leaves
    }
    return Noise(leaves, about.unknown or ())


def _wide(
    stored: _StoredWide, outputs: tuple[PinEntry, ...], coarse: Noise | None, fetch: _Fetch
) -> WideResult:
    entries, noise = tuple(_entry(entry, fetch) for entry in stored.outputs), _noise(stored.noise, fetch)
    shapes = {entry.path: entry.shape for entry in outputs if entry.is_array}
    for entry in entries:
        leaves = [side.leaves.get(entry.path) if side else None for side in (coarse, noise)]
        is_array = isinstance(entry.value, np.ndarray) and shapes.get(entry.path) == entry.shape
        if not is_array or not all(leaf and leaf.fits(entry.value) for leaf in leaves):
            raise Damaged(f"its wide result for {entry.name} does not fit that output or its noise")
    return WideResult({entry.path: entry.value for entry in entries}, noise, stored.constants, stored.tables)


def _require_trees(inputs: tuple[PinEntry, ...], outputs: tuple[PinEntry, ...]) -> None:
    """Require that inputs form one tree, parents first, and that outputs are distinct leaves with values."""
    if not inputs or (inputs[0].path, inputs[0].kind) != (("args",), "list"):
        raise Damaged("its manifest lists no arguments")
    seen = {inputs[0].path: inputs[0]}
    for entry in inputs[1:]:
        parent = seen.get(entry.path[:-1])
        is_placed = parent is not None and parent.kind in ("list", "dict") and entry.path not in seen
        first = entry if entry.same_as is None else seen.get(entry.same_as)
        if not is_placed or first is None or (first.kind, first.signature) != (entry.kind, entry.signature):
            raise Damaged(f"its manifest gives {entry.name} no valid place among the inputs")
        seen[entry.path] = entry
    are_leaves = all(
        e.kind not in ("list", "dict") and not isinstance(e.value, InputSummary) for e in outputs
    )
    if not are_leaves or len({entry.path for entry in outputs}) < len(outputs):
        raise Damaged("its manifest lists invalid outputs")
