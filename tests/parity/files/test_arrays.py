"""`load`, on other people's files."""

import io
import json
import pickle
import struct
import tracemalloc
import zipfile

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from param_decomp import parity

X = np.arange(6, dtype="float32").reshape(2, 3) / 7
KINDS = {
    "fortran": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "float64": X.astype("float64") / 3,
    "long double": X.astype(np.longdouble) / 3,
    "e5m2": X.astype(ml_dtypes.float8_e5m2),
    "text/é": np.array(["één", "two"]),
    "bytes": np.array([b"a"]),
    "record": np.array([(1, 2.5)], "i2,f8"),
    "0-d": np.array(True),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "données dorées.bin"


def saved(save, *args, **arrays):
    save(stream := io.BytesIO(), *args, **arrays)
    return stream.getvalue()


def npy(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def zipped(members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as written:
        for name, content in members.items():
            written.writestr(name, content)
    return stream.getvalue()


def tensors(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_come_back_as_they_were_saved_whatever_the_file_is_called(file, save):
    file.write_bytes(saved(save, **KINDS))
    loaded = parity.load(str(file))
    assert list(loaded) == list(KINDS)
    for key, array in KINDS.items():
        assert (loaded[key].dtype, loaded[key].shape) == (array.dtype, array.shape)
        assert np.array_equal(loaded[key], array) and loaded[key].flags.writeable
    assert loaded["fortran"].flags.f_contiguous


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version_is_read(file, version):
    file.write_bytes(saved(np.lib.format.write_array, X, version))
    np.testing.assert_array_equal(parity.load(file)["arr_0"], X)


def test_a_header_from_python_2_is_read(file):
    file.write_bytes(npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }", X.tobytes()))
    np.testing.assert_array_equal(parity.load(file)["arr_0"], X)


def test_safetensors_keep_float64_bfloat16_and_float8(file):
    arrays = {"a": X.astype("float64") / 3, "b": X.astype(ml_dtypes.bfloat16), "c": X > 0.3}
    file.write_bytes(safetensors.numpy.save(arrays, {"format": "pt"}))
    assert parity.compare(parity.load(file), arrays, rtol=0, atol=0).ok
    eighths = X.astype(ml_dtypes.float8_e4m3fn)
    header = {"w": {"dtype": "F8_E4M3", "shape": [2, 3], "data_offsets": [0, 6]}}
    file.write_bytes(tensors(header, eighths.tobytes()))
    assert parity.compare(parity.load(file), {"w": eighths}).ok


@pytest.mark.parametrize("space", [" ", "\n\t"])
def test_a_safetensors_header_may_start_with_white_space_as_the_library_allows(file, space):
    header = space + json.dumps({"x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}})
    file.write_bytes(struct.pack("<Q", len(header)) + header.encode() + X.tobytes())
    np.testing.assert_array_equal(safetensors.numpy.load_file(file)["x"], X)
    np.testing.assert_array_equal(parity.load(file)["x"], X)


@pytest.mark.parametrize("note", [b"", b"v2", b"a note that is longer than the start of an array"])
def test_a_member_that_is_not_an_array_gives_its_bytes_as_in_numpy(file, note):
    file.write_bytes(zipped({"x.npy": saved(np.save, X), "note.txt": note}))
    loaded = parity.load(file)
    with np.load(file) as theirs:
        assert list(loaded) == list(theirs)
        assert loaded["note.txt"].item() == theirs["note.txt"] == note
    np.testing.assert_array_equal(loaded["x"], X)


def test_a_pickle_beside_the_arrays_is_only_bytes_as_in_numpy(file):
    file.write_bytes(zipped({"x.npy": saved(np.save, X), "settings.pkl": pickle.dumps(Explosive())}))
    with np.load(file) as theirs:
        assert parity.load(file)["settings.pkl"].item() == theirs["settings.pkl"]


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize(
    "array", [np.ones((300, 300), ml_dtypes.float8_e5m2, order="F"), np.ones(2, [("π", "f4")])]
)
def test_a_npy_file_keeps_float8_e5m2_and_field_names_outside_latin_1(file, array):
    file.write_bytes(saved(np.save, array))
    loaded = parity.load(file)["arr_0"]
    assert (loaded.dtype, loaded.strides, loaded.tobytes()) == (array.dtype, array.strides, array.tobytes())


def test_void_names_the_cause_and_the_option_that_gives_the_dtype(file):
    arrays = {"w": X.astype(ml_dtypes.bfloat16), "q": X.astype(ml_dtypes.float8_e4m3fn)}
    file.write_bytes(saved(np.savez, **arrays))
    with pytest.raises(parity.PinError, match=r"'w' .* raw bytes .*bfloat16.*void_dtype='bfloat16'"):
        parity.load(file)
    with pytest.raises(parity.PinError, match=r"'q' .*void_dtype='float8_e4m3fn'"):
        parity.load(file, void_dtype="bfloat16")
    with pytest.raises(parity.PinError, match="'bf16' is not a dtype"):
        parity.load(file, void_dtype="bf16")
    with pytest.raises(parity.PinError, match="one width"):
        parity.load(file, void_dtype=["int4", "float8_e4m3fn"])
    loaded = parity.load(file, void_dtype=[jax.numpy.bfloat16, "float8_e4m3fn"])
    assert parity.compare(loaded, arrays, rtol=0, atol=0).ok


def test_a_pin_gives_its_inputs_outputs_and_mutations_as_arrays_of_their_own(bench):
    def reference(state, key, scale):
        state["count"] += 1
        return {"same": state["w"], "loss": 0.5}

    state = {"w": X, "count": np.zeros(2, "int32")}
    bench.write(lambda: parity.Case(reference, state, jax.random.key(7), 2, rtol=0, atol=0))
    loaded = parity.load(bench.file)
    loaded["args[0]['w']"][:] = 0
    assert {key: array.tolist() for key, array in loaded.items()} == {
        "args[0]['w']": (X * 0).tolist(),
        "args[0]['count']": [0, 0],
        "args[1]": [0, 7],
        "args[2]": 2,
        "output['same']": X.tolist(),
        "output['loss']": 0.5,
        "args[0]['count'] after the call": [1, 1],
    }


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


HUGE = npy("{'descr': '<f8', 'fortran_order': False, 'shape': (100000, 100000)}", bytes(8))
GOOD = saved(np.savez, x=X)
BAD = {
    "an object array": (saved(np.save, np.array([Explosive()])), "pickled Python objects"),
    "a dict in an npz": (saved(np.savez, params=np.array({"w": Explosive()})), "'params.npy'.*pickled"),
    "a pickle": (pickle.dumps(Explosive()), "it is a pickle"),
    "torch.save": (zipped({"archive/data.pkl": pickle.dumps(Explosive())}), "PyTorch checkpoint"),
    "text": (b"1.0,2.0\n", "not a .npy, .npz or .safetensors file"),
    "spaced text": (b"1.0, 2.0 3.0\n", "not a .npy, .npz or .safetensors file"),
    "a huge claim of float8": (HUGE.replace(b"<f8", b"<f1"), "10,000,000,000 bytes, but 8 follow"),
    "a cut header": (saved(np.save, X)[:40], "cut short"),
    "a huge claim": (HUGE, "80,000,000,000 bytes, but 8 follow"),
    "a huge claim in a zip": (zipped({"x.npy": HUGE}, zipfile.ZIP_DEFLATED), "but 8 follow"),
    "two arrays in one npy": (saved(np.save, X) * 2, "more was appended"),
    "a huge header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "past the limit"),
    "code as a header": (npy("__import__('os')"), "not one that NumPy writes"),
    "a negative shape": (npy("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"), "not one that"),
    "broken text": (saved(np.save, np.array(["a"]))[:-1] + b"\xff", "not valid Unicode"),
    "a cut zip": (GOOD[:-30], "cut short"),
    "a flipped value": (GOOD.replace(X.tobytes(), X[::-1].tobytes()), "'x.npy' is damaged .Bad CRC"),
    "a huge member": (GOOD[:-53] + b"\xff\xff\xff\x7f" + GOOD[-49:], "claim more bytes"),
    "a table of no size": (GOOD[:-10] + bytes(4) + GOOD[-6:], "table of contents is broken"),
    "one key twice": (zipped({"x": saved(np.save, X), "x.npy": saved(np.save, X)}), "one name"),
    "bzip2": (zipped({"x.npy": saved(np.save, X)}, zipfile.ZIP_BZIP2), "NumPy never uses"),
    "a huge safetensors header": (struct.pack("<Q", 2**60) + b"{}", "more than the file holds"),
    "cut safetensors": (safetensors.numpy.save({"x": X})[:-1], "other data than the file holds"),
    "packed floats": (tensors({"x": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}, b"\0"), "F4"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_refused_with_its_cause_and_without_allocating_its_claim(file, kind):
    content, message = BAD[kind]
    file.write_bytes(content)
    load = parity.load
    tracemalloc.start()
    try:
        with pytest.raises(parity.PinError, match=f"dorées.bin: .*{message}"):
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_an_archive_that_unpacks_past_the_limit_is_refused(file):
    file.write_bytes(saved(np.savez_compressed, x=np.zeros(1 << 20)))
    assert parity.load(file)["x"].size == 1 << 20
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=0) as archive:
        archive.writestr("x.npy", bytes(9 << 20))
        archive.getinfo("x.npy").file_size = 9 << 30  # Deflate could pack that much into 9 MiB.
    with pytest.raises(parity.PinError, match="unpacks to 9,663,676,416 bytes"):
        parity.load(file)


def test_a_missing_file_and_a_folder_are_named(file):
    with pytest.raises(parity.PinError, match="no such file"):
        parity.load(file)
    with pytest.raises(parity.PinError, match="a folder"):
        parity.load(file.parent)
