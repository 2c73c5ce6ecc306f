"""Fuzz the pin and array readers: each mutated file must load the right values or give `PinError`.

    python fuzz/readers.py --seconds 300 --seed 0

It runs under a cap on memory and on the time per file, and is no part of CI. A file that breaks a reader
is saved under --keep, and the exit status is 1. Linux and macOS only.
"""

import argparse
import collections
import dataclasses
import io
import json
import random
import resource
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import psutil
import safetensors.numpy

from param_decomp import parity
from param_decomp.parity.files.arrays import read_arrays
from param_decomp.parity.files.description import describe_arrays, describe_pin
from param_decomp.parity.files.diff import DiffOptions, diff_files
from param_decomp.parity.files.npz import pack
from param_decomp.parity.files.pin_format import MANIFEST
from param_decomp.parity.regen.content import record_case

MEMORY_BYTES = 1 << 30
SECONDS_PER_FILE = 5
EDGES = [0, 1, 0x7F, 0xFF, 0xFFFF, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1]
TOKENS = [
    b"-1",
    b"1e999",
    b"9" * 30,
    b"()",
    b"[[[[",
    b"None",
    b"'O'",
    b"'<U9'",
    b"'V0'",
    b"'(2,)f4'",
    b"\\",
    b'"',
]
VALUES: list[Any] = [None, True, -1, 0, 2**70, 1.5, float("nan"), "", "0.npy", "bfloat16", "key<fry>", "jax"]
VALUES += ["dict", "python", "dtype", [], [0], [2**40] * 3, ["args"], ["output"], [[]], {}, {"float": "x"}]
W = jnp.linspace(-1, 1, 12).reshape(3, 4)
ARGS = {"w": W, "tied": W, "half": np.asarray(W, ml_dtypes.bfloat16)}, jax.random.key(0), 0.5, jnp.tanh


@dataclasses.dataclass(frozen=True)
class Seed:
    """A good file. One without a checksum cannot notice a changed value, and need only fail cleanly."""

    name: str
    content: bytes
    has_checksum: bool


def reference(params: Any, key: Any, scale: float, activation: Any) -> Any:
    y = activation(params["w"] @ params["w"].T * scale)
    return {"y": y, "top": y.argmax(), "key": key, "half": params["half"] * 2, "steps": 3}


def seeds() -> list[Seed]:
    def saved(save: Callable[..., None], *args: Any, **arrays: Any) -> bytes:
        save(stream := io.BytesIO(), *args, **arrays)
        return stream.getvalue()

    w = np.array(W)
    arrays = {"w": w.T, "big": w.astype(">f8"), "text": np.array(["é"]), "row": np.ones(2, "i2,f4")}
    tensors = {"w": w, "half": w.astype(ml_dtypes.bfloat16), "mask": w > 0}
    return [
        Seed("npy", saved(np.save, w), False),
        Seed("npy-record", saved(np.save, arrays["row"]), False),
        Seed("safetensors", safetensors.numpy.save(tensors), False),
        Seed("npz", saved(np.savez, **arrays), True),
        Seed("npz-compressed", saved(np.savez_compressed, **arrays), True),
        Seed("pin", record_case(parity.Case(reference, *ARGS), None).content, True),
        Seed(
            "pin-summaries",
            record_case(parity.Case(reference, *ARGS, store_inputs=False), None).content,
            True,
        ),
    ]


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        # Headers and tables lie at the two ends, so those get most of the attention.
        near = min(len(data), 200)
        at = rng.choice([rng.randint(0, len(data)), rng.randint(0, near), len(data) - rng.randint(0, near)])
        match rng.randrange(6):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                width = rng.choice([1, 2, 4, 8])
                data[at : at + width] = struct.pack("<Q", rng.choice(EDGES))[:width]
            case 2:
                del data[at : at + rng.choice([1, 8, len(data)])]
            case 3:
                data[at:at] = rng.randbytes(rng.randint(1, 8))
            case 4:
                token = rng.choice(TOKENS)
                data[at : at + len(token)] = token
            case _:
                source = rng.randint(0, len(data))
                data[at : at + 32] = data[source : source + 32]
    return bytes(data)


def mutate_members(content: bytes, rng: random.Random) -> bytes:
    """A change inside an archive whose checksums are then made right, so that it reaches the parsers."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    if MANIFEST not in members or rng.random() < 0.2:
        name = rng.choice(list(members))
        members[name] = mutate_bytes(members[name], rng)
    else:
        manifest = json.loads(members[MANIFEST])
        slots = list(_slots(manifest))
        parent, key = rng.choice(slots)
        other, other_key = rng.choice(slots)
        parent[key] = rng.choice([rng.choice(VALUES), json.loads(json.dumps(other[other_key]))])
        if rng.random() < 0.2:
            del parent[key]
        members[MANIFEST] = json.dumps(manifest).encode()
    if MANIFEST in members:
        return pack(members)
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return stream.getvalue()


def _slots(node: Any) -> Any:
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from _slots(node[key])


def bits(arrays: dict[str, np.ndarray]) -> Any:
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in arrays.items()}


def try_file(file: Path, good: Path, must_be_right: bool) -> str:
    """Use the file in every way that a user can. Any exception but `PinError` is a finding."""
    try:
        loaded = parity.load(file)
        if must_be_right and bits(loaded) != bits(parity.load(good)):
            raise AssertionError("a damaged file loaded other values")
        contents = read_arrays(file)
        assert describe_pin(contents.record) if contents.record else describe_arrays(contents.arrays)
        assert str(diff_files(good, file, DiffOptions(any_dtype=True)))
        if contents.record:
            parity.frozen(file).check(lambda *_: reference(*ARGS))
    except parity.PinError:
        return "refused"
    except (parity.Mismatch, parity.Inconclusive):
        pass
    return "loaded"


def _too_slow(*_: object) -> None:
    raise SystemError(f"one file took over {SECONDS_PER_FILE} seconds of CPU")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=60, help="CPU time to spend")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, default=Path(".cache/fuzz"), help="where findings go")
    options = parser.parse_args()
    rng, corpus = random.Random(options.seed), seeds()
    if sys.platform == "linux":
        cap = psutil.Process().memory_info().vms + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    signal.signal(signal.SIGPROF, _too_slow)
    warnings.simplefilter("error")
    # A mutated manifest may list an argument among the outputs. That is a valid pin, and rightly warned of.
    warnings.filterwarnings("ignore", "JAX cannot follow an update in place")
    counts: collections.Counter[str] = collections.Counter()
    places: set[str] = set()
    end, slowest = time.process_time() + options.seconds, 0.0
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mutant")
        for seed in corpus:
            Path(folder, seed.name).write_bytes(seed.content)
        while (start := time.process_time()) < end:
            seed = rng.choice(corpus)
            is_resealed = seed.has_checksum and rng.random() < 0.5
            file.write_bytes((mutate_members if is_resealed else mutate_bytes)(seed.content, rng))
            signal.setitimer(signal.ITIMER_PROF, SECONDS_PER_FILE)
            try:
                counts[try_file(file, Path(folder, seed.name), seed.has_checksum and not is_resealed)] += 1
            except Exception as error:
                counts["findings"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                if (place := f"{seed.name}-{type(error).__name__}-{frame.lineno}") not in places:
                    places.add(place)
                    options.keep.mkdir(parents=True, exist_ok=True)
                    (options.keep / place).write_bytes(file.read_bytes())
                    print(f"{options.keep / place}\n{traceback.format_exc(-3)}")
            signal.setitimer(signal.ITIMER_PROF, 0)
            slowest = max(slowest, time.process_time() - start)
    print(f"{counts.total():,} files: {dict(counts)}; the slowest took {slowest:.2f} s")
    return int(counts["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
