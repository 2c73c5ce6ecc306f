"""Reading a file with errors that name the cause, and writing one whole or not at all."""

import contextlib
import functools
import os
import secrets
import shlex
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import Damaged, PinError
from ..reports.paths import display_path

_LFS_POINTER = b"version https://git-lfs"
_DRAFT = ".parity-draft"
# No write takes this long, so an older draft was left by a process that was killed.
_ABANDONED_SECONDS = 3600


@contextlib.contextmanager
def open_file(file: Path, remedy: str) -> Iterator[tuple[IO[bytes], int]]:
    """Open a file, and yield its stream and size. Whatever goes wrong with the file becomes a `PinError`."""
    __tracebackhide__ = True
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a pipe could wait forever.
            raise Damaged("it is a folder or a device", "Give the path of a file.")
        with file.open("rb", buffering=0) as stream:
            start = stream.read(len(_LFS_POINTER))
            if not start:
                raise Damaged("it is empty")
            if start == _LFS_POINTER:
                raise Damaged("it is a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`.")
            stream.seek(0)
            yield stream, os.fstat(stream.fileno()).st_size
    except Damaged as damage:
        raise PinError(
            f"Cannot read {display_path(file)}: {damage.cause}. {damage.remedy or remedy}"
        ) from None
    except FileNotFoundError:
        raise PinError(f"Cannot read {display_path(file)}: there is no such file. Check the path.") from None
    except OSError as error:
        raise PinError(f"Cannot read {display_path(file)}: {error.strerror}.") from None
    except MemoryError:
        raise PinError(f"Cannot read {display_path(file)}: it does not fit in memory.") from None


def write_atomically(file: Path, content: bytes) -> None:
    """Leave `file` as it was or with all of `content`, whatever happens and whoever else is writing it."""
    draft = file.with_name(f".{secrets.token_hex(8)}{_DRAFT}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(file.parent)
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())  # Otherwise a power cut could keep the rename and lose the data.
        draft.replace(file)
    except OSError as error:
        raise PinError(
            f"Cannot write {display_path(file)}: {error.strerror}. Nothing was changed. "
            "Make sure that the folder is writable and the disk has room, then run the command again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def regen_command(name: str, *flags: str) -> str:
    """Return the command that regenerates a pin, safe to paste into a shell."""
    return f"`{shlex.join(['parity', 'regen', name, *flags])}`"


# Once for each folder, since listing it for each pin would be quadratic.
@functools.cache
def _remove_abandoned_drafts(folder: Path) -> None:
    for draft in folder.glob(f".*{_DRAFT}"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()
