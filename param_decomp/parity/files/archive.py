"""The zip container of `.npz` files and pins."""

import contextlib
import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from .limits import UNPACKED_BYTES, Damaged
from .npy import read_npy

MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
# A member's CRC leaves the zip's own tables uncovered, so a pin's comment is a digest of all before it.
_SEAL = b"sha256:"
_SEAL_LENGTH = len(_SEAL) + 64
_EMPTY_LENGTH = 22
# Deflate's best: a run of 258 bytes in two bits.
_BEST_RATIO = 1032
# What zipfile lets out when its input is damaged. RuntimeError is for an encrypted member.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError)


def pack(members: Mapping[str, bytes]) -> bytes:
    """A sealed zip that depends on `members` alone: no clock, no owner, no version of zlib."""
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = bytes(_SEAL_LENGTH)
        for name, content in members.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # Unix, on Windows too.
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)
    body = stream.getvalue()[:-_SEAL_LENGTH]
    return body + _seal(body)


def verify_seal(content: bytes, archive: zipfile.ZipFile) -> None:
    """Refuse a pin in which any bit has changed. One that a zip tool repacked has only its CRCs."""
    body, seal = memoryview(content)[:-_SEAL_LENGTH], content[-_SEAL_LENGTH:]
    is_repacked = not archive.comment and content.endswith(b"\0\0")  # The length of its comment.
    if not is_repacked and seal != _seal(body):
        raise Damaged("its checksum does not match, so it has changed since it was written")


@contextlib.contextmanager
def unpacking(stream: IO[bytes], size: int) -> Iterator[zipfile.ZipFile]:
    """The archive in a stream of `size` bytes, once its table of contents has proved plausible."""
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
    """A member's stream and size. Damage met while reading it is reported under its name."""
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
    """The array in a member."""
    with member(archive, name) as (stream, size):
        return read_npy(stream, size)


def _seal(body: bytes | memoryview) -> bytes:
    return _SEAL + hashlib.sha256(body).hexdigest().encode()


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
        unpacked += entry.file_size * is_deflated
    if sum(entry.compress_size for entry in members) > size:
        raise Damaged("its members claim more bytes than the file holds")
    if unpacked > UNPACKED_BYTES:
        raise Damaged(
            f"it unpacks to {unpacked:,} bytes, past the limit of {UNPACKED_BYTES >> 30} GiB",
            "Save it without compression, or in several files.",
        )
