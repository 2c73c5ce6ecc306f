"""Pin format 1: a `Record` as the bytes of one `.npz` file, and back. docs/pins.md specifies it."""

import dataclasses
import functools
import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..comparison.tolerances import Options
from ..errors import PinError
from ..noise.baseline import Baseline
from ..noise.levels import Noise
from .archive import MAGICS, member, member_array, pack, unpacking, verify_seal
from .dtypes import extended
from .entries import Entry, as_leaves
from .limits import MANIFEST_BYTES, Damaged
from .manifest import entry_from_json, entry_to_json, field
from .npy import encode_npy
from .summaries import Summary

FORMAT = 1
MANIFEST = "parity-pin.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """All that a pin's file holds. `from_elsewhere` says that the outputs came from `expected=`."""

    inputs: tuple[Entry, ...]
    outputs: tuple[Entry, ...]
    noise: Noise | None
    notes: tuple[str, ...]
    options: Options
    from_elsewhere: bool
    x64: bool
    machine: Mapping[str, str]

    @functools.cached_property
    def baseline(self) -> Baseline:
        """The outputs and their noise, as the checks take them."""
        return Baseline(as_leaves(self.outputs), self.noise, self.notes)

    @functools.cached_property
    def has_inputs(self) -> bool:
        """Whether the inputs' values are stored, and not only their summaries."""
        return not any(isinstance(entry.value, Summary) for entry in self.inputs)


def encode(record: Record) -> bytes:
    """The file's content. The same record gives the same bytes."""
    members: dict[str, bytes] = {}
    names: dict[bytes, str] = {}

    def store(array: np.ndarray) -> str:
        is_extended = extended(array.dtype.name) is not None
        content = encode_npy(array.view(f"u{array.itemsize}") if is_extended else array)
        # A frozen weight is both an input and a part of the final state, and is stored once.
        name = names.setdefault(hashlib.sha256(content).digest(), f"{len(names)}.npy")
        members[name] = content
        return name

    options = record.options
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "machine": dict(sorted(record.machine.items())),
        "x64": record.x64,
        "options": {key: getattr(options, key) for key in ("grad", "rtol", "atol", "allow_nan")},
        "from_elsewhere": record.from_elsewhere,
        "notes": record.notes,
        "inputs": [entry_to_json(entry, store) for entry in record.inputs],
        "outputs": [entry_to_json(entry, store) for entry in record.outputs],
        "noise": None,
    }
    if record.noise is not None:
        about, arrays = record.noise.pack()
        stored = {key: {"member": store(array), "dtype": array.dtype.name} for key, array in arrays.items()}
        manifest["noise"] = {"about": about, "arrays": stored}
    text = json.dumps(manifest, allow_nan=False, separators=(",", ":")).encode()
    if len(text) > MANIFEST_BYTES:
        raise PinError(
            f"The manifest would take {len(text):,} bytes, past the limit of {MANIFEST_BYTES >> 20} MiB. "
            "Pass long lists of Python numbers as arrays."
        )
    return pack({MANIFEST: text} | members)


def decode(content: bytes) -> Record:
    """The record in a file's content, with read-only arrays. Raises `Damaged`."""
    if not content.startswith(MAGICS):
        raise Damaged("it is not a pin, which is a zip archive")
    with unpacking(io.BytesIO(content), len(content)) as archive:
        manifest = _read_manifest(archive)
        verify_seal(content, archive)

        @functools.cache
        def fetch(name: str, dtype_name: str) -> np.ndarray:
            array, dtype = read(name), extended(dtype_name)
            return array.view(dtype) if dtype is not None and array.dtype == f"u{dtype.itemsize}" else array

        @functools.cache
        def read(name: str) -> np.ndarray:
            array = member_array(archive, name)
            array.flags.writeable = False
            return array

        inputs, outputs = (
            tuple(entry_from_json(fields, fetch) for fields in field(manifest, side, list))
            for side in ("inputs", "outputs")
        )
        noise = None
        if manifest.get("noise", {}) is not None:
            packed = field(manifest, "noise", dict)
            arrays = {
                key: fetch(field(stored, "member", str), field(stored, "dtype", str))
                for key, stored in field(packed, "arrays", dict).items()
            }
            noise = _noise(field(packed, "about", dict), arrays)
    _require_trees(inputs, outputs)
    notes, machine = field(manifest, "notes", list), field(manifest, "machine", dict)
    if not all(isinstance(text, str) for text in (*notes, *machine.values())):
        raise Damaged("its manifest lacks a valid 'notes' or 'machine'")
    flags = field(manifest, "from_elsewhere", bool), field(manifest, "x64", bool)
    return Record(inputs, outputs, noise, tuple(notes), _options(manifest), *flags, machine)


def _read_manifest(archive: zipfile.ZipFile) -> Any:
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
    version = field(manifest, "format", int)
    if version > FORMAT:
        raise Damaged(
            f"it has pin format {version}, which is newer than the format {FORMAT} that this version reads",
            "Upgrade param-decomp-parity.",
        )
    if version < 1:
        raise Damaged("its manifest lacks a valid 'format'")
    return manifest


def _noise(about: dict[str, Any], arrays: dict[str, np.ndarray]) -> Noise:
    try:
        return Noise.unpack(about, arrays)
    except ValueError as error:
        raise Damaged(f"its noise is malformed ({error})") from None


def _options(manifest: Any) -> Options:
    given = field(manifest, "options", dict)
    try:
        return Options(
            field(given, "grad", bool), given["rtol"], given["atol"], field(given, "allow_nan", bool)
        )
    except (KeyError, ValueError, OverflowError):
        raise Damaged("its manifest lacks a valid 'rtol' or 'atol'") from None


def _require_trees(inputs: tuple[Entry, ...], outputs: tuple[Entry, ...]) -> None:
    """Inputs must form one tree, parents first, and outputs must be distinct leaves with values."""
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
    are_leaves = all(e.kind not in ("list", "dict") and not isinstance(e.value, Summary) for e in outputs)
    if not are_leaves or len({entry.path for entry in outputs}) < len(outputs):
        raise Damaged("its manifest lists invalid outputs")
