"""The pin file: what goes in comes out, and a bad file is refused with its cause."""

import dataclasses
import getpass
import io
import json
import socket
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from param_decomp import parity
from param_decomp.parity.comparison.host import Keys, to_host
from param_decomp.parity.comparison.tolerances import Options
from param_decomp.parity.comparison.trees import flatten, is_array, rebuild
from param_decomp.parity.errors import Damaged
from param_decomp.parity.files import pin_format
from param_decomp.parity.files.description import describe_pin
from param_decomp.parity.files.entries import input_entries, output_entries
from param_decomp.parity.files.npz import pack
from param_decomp.parity.files.pin_format import FORMAT, MANIFEST, PinRecord, decode, encode
from param_decomp.parity.noise.levels import LeafNoise, Levels, Noise
from param_decomp.parity.pins.arguments import arguments_from_file, restore_arguments
from param_decomp.parity.programs.calls import output_leaves
from tests.parity.pins.project import REPOSITORY

X = np.linspace(0.5, 2, 6, dtype="float32")
double = lambda x: x * 2
NOISE = Noise({("output",): LeafNoise(Levels.of(X * 1e-7), X.size, 10.0, 4.0, 1e-7)})
SUMMARY = {"digest": "", "special": "", "peak": 1.0, "norm": 1.0, "projections": [1.0]}

NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"]
ON_DEVICE = [
    *map(np.dtype, ["?", "i1", "u2", "i4", "f2", "f4", "c8"]),
    *(np.dtype(getattr(ml_dtypes, n)) for n in NARROW[:3]),
]
ON_HOST = [
    *map(np.dtype, ["i8", "u8", "f8", ">f4", "c16", "g", "S3", "M8[s]", "i2,f4"]),
    *(np.dtype(getattr(ml_dtypes, n)) for n in NARROW),
]


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(ON_DEVICE + ON_HOST))
    shape = draw(st.sampled_from([(), (0,), (3,), (2, 3), (2, 0, 1)]))
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    array = (raw % 2 if dtype.kind == "b" else raw).view(dtype).reshape(shape)
    kinds = [lambda a: a, lambda a: a.T, *([jax.device_put] if dtype in ON_DEVICE else [])]
    return draw(st.sampled_from(kinds))(array)


LEAVES = arrays() | st.integers(0, 3).map(jax.random.key) | st.none() | st.booleans() | st.integers()
LEAVES |= st.floats() | st.complex_numbers(allow_nan=False) | st.binary() | st.text().map("a".__add__)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(-1, 2), inner, max_size=3)
    ),
    max_leaves=8,
)


def bits(leaves):
    def of(value):
        value = to_host(value)
        if isinstance(value, Keys):
            return value.impl, of(value.data)
        return (value.dtype, value.shape, value.tobytes()) if is_array(value) else repr(value)

    return {path: of(leaf.value) for path, leaf in leaves.items()}


def record_of(tree):
    inputs, outputs = input_entries((tree,)), output_entries(output_leaves(tree))
    return PinRecord(inputs, outputs, None, (), Options(), False, False, {})


@given(TREES)
def test_any_pytree_round_trips_bit_for_bit(tree):
    content = encode(record_of(tree))
    record = decode(content)
    blank = rebuild(tree, lambda _, leaf: np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else leaf)
    assert bits(record.standard.expected) == bits(output_leaves(tree))
    assert bits(flatten(restore_arguments((blank,), record.inputs))) == bits(flatten((tree,)))
    assert bits(flatten(arguments_from_file(record.inputs))) == bits(flatten((tree,)))
    assert encode(record) == content


@pytest.fixture
def pin(bench):
    return bench.write(lambda: parity.Case(double, jnp.asarray(X)))


def test_numpy_opens_a_pin_without_pickle_and_nothing_in_it_is_private(bench, pin):
    with np.load(bench.file, allow_pickle=False) as archive:
        manifest = json.loads(archive[MANIFEST])
        np.testing.assert_array_equal(archive[manifest["outputs"][0]["member"]], X * 2)
        assert {member.date_time for member in archive.zip.infolist()} == {(1980, 1, 1, 0, 0, 0)}
    words = json.dumps(manifest).replace('"', " ").split()
    assert not {socket.gethostname(), getpass.getuser()} & set(words)
    assert not any(word.startswith("/") for word in words)


def test_equal_arrays_are_stored_once_whatever_their_layout():
    wide = np.arange(10_000.0).reshape(100, 100)
    assert encode(record_of(wide)) == encode(record_of(np.asfortranarray(wide)))
    assert len(encode(record_of([wide, wide.copy()]))) < 1.1 * wide.nbytes


def test_a_flip_in_any_byte_and_a_cut_at_any_length_are_refused():
    content = encode(record_of(X))
    for at in range(len(content)):
        with pytest.raises(Damaged):
            decode(content[:at] + bytes([content[at] ^ (1 << at % 8)]) + content[at + 1 :])
        with pytest.raises(Damaged):
            decode(content[:at])


def edited(content, edit):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members[MANIFEST])
    replacement = edit(manifest)
    return pack(members | {MANIFEST: replacement if isinstance(replacement, bytes) else json.dumps(manifest)})


def not_a_pin(_):
    np.savez(stream := io.BytesIO(), x=X)
    return stream.getvalue()


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda good: b"", "it is empty. Restore it .*`parity regen module/case --accept`"),
        (lambda good: good[:-200], "cut short. Restore it"),
        (lambda good: good.replace(X.tobytes(), X[::-1].tobytes()), "checksum does not match"),
        (
            lambda good: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
            "LFS pointer.*git lfs pull",
        ),
        (lambda good: edited(good, lambda m: m.update(format=4)), "format 4, which is newer.*Upgrade"),
        (lambda good: b"<<<<<<< HEAD\n", "not a pin"),
        (not_a_pin, "no manifest, so it is not a pin"),
    ],
)
def test_a_bad_file_gives_the_cause_and_the_remedy(bench, pin, spoil, message):
    bench.file.write_bytes(spoil(bench.file.read_bytes()))
    with pytest.raises(parity.PinError, match=f"case.npz: .*{message}"):
        pin.check(double)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda m: b"[" * 1_000_000, "nested too deeply"),
        (lambda m: b"\xff{", "not JSON"),
        (lambda m: m["inputs"][1].update(path=["args"] + [0] * 100), r"length <= 100 .*inputs\[1\].path"),
        (lambda m: m["inputs"][1].update(path=["args", 0, 0]), "no valid place"),
        (lambda m: m["inputs"][1].update(shape=[7]), r"not the float32\[7\]"),
        (lambda m: m["inputs"][1].update(member="../x"), "is missing"),
        (lambda m: m["outputs"].append(m["outputs"][0]), "invalid outputs"),
        (lambda m: m["options"].update(rtol=float("inf")), "Expected `float` <= .*options.rtol"),
        (lambda m: m.pop("noise"), "missing required field `noise`"),
        (lambda m: m.update(format=0), ">= 1 .*format"),
        (lambda m: m["inputs"][1].update(kind="\ud800"), "not valid"),
        (lambda m: m["inputs"][1].pop("shape"), "no 'shape'"),
        (lambda m: m["inputs"][1].pop("member"), "neither a 'member'"),
        (lambda m: m["inputs"][1].update(kind="python"), "no valid 'value'"),
        (lambda m: m["inputs"][1].update(kind="python", value={"float": "x"}), "no valid 'value'"),
        (lambda m: m["inputs"][1].update(summary=SUMMARY), "16 projections"),
        (lambda m: m["inputs"][1].update(summary=SUMMARY | {"norm": float("nan")}), "summary.norm"),
        (lambda m: m["noise"]["about"].update(format=2), "noise.about.format"),
        (lambda m: m["noise"]["about"].update(element_limit=float("inf")), "<= 100.*element_limit"),
        (lambda m: m["noise"]["about"].update(leaves=[{}]), r"field `path` .*leaves\[0\]"),
        (lambda m: m["noise"].update(arrays={}), "no array 'sigma0'"),
    ],
)
def test_a_manifest_that_is_wrong_under_a_right_checksum_is_refused(edit, message):
    with pytest.raises(Damaged, match=message):
        decode(edited(encode(dataclasses.replace(record_of(X), noise=NOISE)), edit))


def test_every_committed_pin_is_written_again_in_the_latest_format_with_nothing_lost():
    files = [*REPOSITORY.glob("fixtures/pins/*/*.npz"), *Path(__file__).parent.glob("*.npz")]
    assert len(files) > 2
    for file in files:
        old = decode(file.read_bytes())
        new = decode(content := encode(old))
        assert new.format == FORMAT and encode(new) == content, file
        assert (
            describe_pin(new).splitlines()[1:] == describe_pin(old).splitlines()[1:]
            and new.trail == old.trail
        )


def test_a_field_that_this_version_does_not_know_is_ignored():
    content = encode(record_of(X))
    assert encode(decode(edited(content, lambda m: m["outputs"][0].update(later="1.npy")))) == content


def test_what_could_not_be_read_back_is_not_written(monkeypatch):
    deep = X
    for _ in range(100):
        deep = [deep]
    with pytest.raises(parity.PinError, match="limit of 100 levels"):
        record_of(deep)
    content = encode(record_of(X))
    monkeypatch.setattr(pin_format, "MANIFEST_BYTES", 100)
    with pytest.raises(parity.PinError, match="past the limit"):
        encode(record_of(X))
    with pytest.raises(Damaged, match="past the limit"):
        decode(content)
