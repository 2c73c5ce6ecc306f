"""NumPy's files: one array as `.npy`, and the zip that holds those in an `.npz` file or a pin.

`np.load` alone will not do: it allocates whatever a header claims, and fails on float8_e5m2.
"""

import contextlib
import hashlib
import io
import math
import re
import sys
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

import ml_dtypes
import numpy as np
from numpy.lib import format as npy_format

from ..errors import Damaged

NPY_MAGIC = npy_format.MAGIC_PREFIX
# A plain array's header takes 128 bytes, and one with many named fields may pass np.load's 10,000.
_HEADER_BYTES = 1 << 16
# The magic, the version and the header's length take at most this many bytes before the header.
_PREAMBLE_BYTES = 12
# np.save describes float8_e5m2, and no other dtype, as a float of one byte, which it cannot read back.
_E5M2 = re.compile(rb"(?s).{10,12}\{'descr': '([<|]f1)'")
# What NumPy lets out when a header, which it evaluates as a Python literal, is damaged.
_NPY_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
    SyntaxError,
    tokenize.TokenError,
)

# What the compressed members of one archive may unpack to. Uncompressed data is bounded by its file.
UNPACKED_BYTES = 8 << 30
ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
# A member's CRC leaves the zip's own tables uncovered, so a pin's comment is a digest of all before it.
_CHECKSUM_PREFIX = b"sha256:"
_CHECKSUM_LENGTH = len(_CHECKSUM_PREFIX) + 64
_EMPTY_LENGTH = 22  # A zip without members is only its end record.
# Deflate cannot compress by more than this, which is a run of 258 bytes in two bits.
_BEST_RATIO = 1032
# What zipfile lets out when its input is damaged. RuntimeError is for an encrypted member.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


def encode_npy(array: np.ndarray) -> bytes:
    """Encode an array as `.npy` in C order, so that equal values give equal bytes."""
    stream = io.BytesIO()
    npy_format.write_array(stream, np.asarray(array, order="C"), allow_pickle=False)
    return stream.getvalue()


def read_npy(stream: IO[bytes], size: int) -> np.ndarray:
    """Read the array in a stream of `size` bytes, in its saved dtype, byte order and layout."""
    start = stream.read(_PREAMBLE_BYTES + _HEADER_BYTES)
    if e5m2 := _E5M2.match(start):
        as_integers = start[: e5m2.start(1)] + b"|u1" + start[e5m2.end(1) :] + stream.read()
        floats: np.ndarray = read_npy(io.BytesIO(as_integers), size).view(ml_dtypes.float8_e5m2)
        return floats
    stream.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # NumPy warns of a header that Python 2 wrote.
            _require_loadable(io.BytesIO(start), size)
            array: np.ndarray = npy_format.read_array(
                stream, allow_pickle=False, max_header_size=_HEADER_BYTES
            )
    except _NPY_ERRORS:
        raise Damaged(
            f"the header was cut short, is past the limit of {_HEADER_BYTES >> 10} KiB, "
            "or is not one that NumPy writes"
        ) from None
    if not _is_unicode(array):
        raise Damaged("its strings are not valid Unicode")
    return array


def _require_loadable(start: IO[bytes], size: int) -> None:
    """Refuse, from its header alone, an array that is pickled or is not the size of its file."""
    # Version 3 differs from 2 only in how the names of fields are encoded, which changes no size.
    is_first = npy_format.read_magic(start) == (1, 0)
    read_header = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
    shape, _, dtype = read_header(start, max_header_size=_HEADER_BYTES)
    if any(side < 0 for side in shape) or dtype.subdtype is not None:
        raise Damaged("the header is not one that NumPy writes")
    if dtype.hasobject:
        raise Damaged(
            "it holds pickled Python objects, which are never loaded because they can run code",
            "Where you trust the file, load it with NumPy and save each array under a key of its own.",
        )
    claimed, held = math.prod(shape) * dtype.itemsize, size - start.tell()
    if claimed != held:
        cause = "it was cut short" if claimed > held else "more was appended, or the header is wrong"
        raise Damaged(
            f"the header claims {dtype}{list(shape)}, or {claimed:,} bytes, but {held:,} follow: {cause}"
        )


def _is_unicode(array: np.ndarray) -> bool:
    """Return whether an array's strings are valid Unicode.

    Python fails with a SystemError on reading one that is not.
    """
    if array.dtype.names:
        return all(_is_unicode(array[name]) for name in array.dtype.names)
    if array.dtype.kind != "U" or not array.nbytes:
        return True
    characters = np.ascontiguousarray(array).view(np.dtype("u4").newbyteorder(array.dtype.byteorder))
    return bool(characters.max() <= sys.maxunicode)


def pack(members: Mapping[str, bytes]) -> bytes:
    """Build a zip that ends in its own checksum.

    Its bytes depend on `members` alone, and not on the clock, the owner or the version of zlib.
    """
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = bytes(_CHECKSUM_LENGTH)
        for name, content in members.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, on Windows too.
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)
    body = stream.getvalue()[:-_CHECKSUM_LENGTH]
    return body + _checksum(body)


def verify_checksum(content: bytes, archive: zipfile.ZipFile) -> None:
    """Refuse a pin in which any bit has changed. One that a zip tool repacked has only its CRCs."""
    body, checksum = memoryview(content)[:-_CHECKSUM_LENGTH], content[-_CHECKSUM_LENGTH:]
    is_repacked = not archive.comment and content.endswith(b"\0\0")  # The length of its comment.
    if not is_repacked and checksum != _checksum(body):
        raise Damaged("its checksum does not match, so it has changed since it was written")


@contextlib.contextmanager
def open_archive(stream: IO[bytes], size: int) -> Iterator[zipfile.ZipFile]:
    """Open the archive in a stream of `size` bytes, provided that its table of contents is plausible."""
    try:
        archive = zipfile.ZipFile(stream)
    except _ZIP_ERRORS:
        raise Damaged(
            "the zip's table of contents is missing or broken; it may have been cut short"
        ) from None
    with archive:
        _require_plausible(archive.infolist(), size)
        yield archive


@contextlib.contextmanager
def member(archive: zipfile.ZipFile, name: str) -> Iterator[tuple[IO[bytes], int]]:
    """Open a member, and yield its stream and size.

    Damage that is met while reading it is reported under its name.
    """
    try:
        entry = archive.getinfo(name)
    except KeyError:
        raise Damaged(f"its member {name!r} is missing") from None
    try:
        with archive.open(entry) as stream:
            yield stream, entry.file_size
    except Damaged as damage:
        raise Damaged(f"in {name!r}, {damage.cause}", damage.remedy) from None
    except _ZIP_ERRORS as error:
        raise Damaged(f"its member {name!r} is damaged ({error or 'cut short'})") from None


def member_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the array in a member."""
    with member(archive, name) as (stream, size):
        return read_npy(stream, size)


def member_array_or_bytes(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read the array in a member.

    As in `np.load`, a member that is not a `.npy` file gives its bytes, here as an array without axes.
    """
    with member(archive, name) as (stream, size):
        is_array = stream.read(len(NPY_MAGIC)) == NPY_MAGIC
        stream.seek(0)
        return read_npy(stream, size) if is_array else np.array(stream.read())


def _checksum(body: bytes | memoryview) -> bytes:
    return _CHECKSUM_PREFIX + hashlib.sha256(body).hexdigest().encode()


def _require_plausible(members: list[zipfile.ZipInfo], size: int) -> None:
    if len({entry.filename for entry in members}) < len(members):
        raise Damaged("two of its members have one name")
    # zipfile trusts the table's stated size, so a wrong one hides some members or all of them.
    if min(entry.header_offset for entry in members) != 0 if members else size > _EMPTY_LENGTH:
        raise Damaged("the zip's table of contents is broken")
    unpacked = 0
    for entry in members:
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Damaged(f"its member {entry.filename!r} is compressed in a way that NumPy never uses")
        is_deflated = entry.compress_type == zipfile.ZIP_DEFLATED
        if entry.file_size > entry.compress_size * (_BEST_RATIO if is_deflated else 1):
            raise Damaged(f"its member {entry.filename!r} claims more bytes than the file holds")
        # A comment's length is not checked by zipfile, and a wrong one swallows the members after it.
        if b"PK\x01\x02" in entry.comment + entry.extra:
            raise Damaged("the zip's table of contents is broken")
        if is_deflated:
            unpacked += entry.file_size
    if sum(entry.compress_size for entry in members) > size:
        raise Damaged("its members claim more bytes than the file holds")
    if unpacked > UNPACKED_BYTES:
        raise Damaged(
            f"it unpacks to {unpacked:,} bytes, past the limit of {UNPACKED_BYTES >> 30} GiB",
            "Save it without compression, or in several files.",
        )
