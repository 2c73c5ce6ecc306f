"""Where a stuck or crashed process was: asking for its stack, and making it readable."""

import contextlib
import faulthandler
import functools
import os
import re
import signal
import time

import psutil

# Ignored by default, so it can go to a whole tree without harming the processes that do not expect it.
_SIGNAL = getattr(signal, "SIGURG", None)
_THREAD = re.compile(r"^(?:Current thread|Thread|Stack) .*\(most recent call first\):\n((?:  .*\n?)*)", re.M)
_INTERNAL_FRAME = re.compile(
    r'File "(<frozen |<string>|.*/(_pytest|pytest|pluggy|xdist|execnet|parity/(processes|profiles))/'
    r'|.*/(threading|pytest_parity|parity/distributed/(cluster|devices))\.py")'
)


@functools.cache
def enable_dumps() -> None:
    """Print every thread's stack to the current stderr on request, even from inside compiled code."""
    if _SIGNAL is not None:
        faulthandler.register(_SIGNAL, file=os.dup(2), all_threads=True)


def request_dumps(process: psutil.Process, pause: float) -> None:
    """Ask a process and its descendants for their stacks, in turn so that these do not interleave."""
    with contextlib.suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if _SIGNAL is not None:
                    member.send_signal(_SIGNAL)
                    time.sleep(pause)


def requested_dumps(output: str) -> str:
    """Return a process's output from the first stack on, unless that is the stack of a crash."""
    first = _THREAD.search(output)
    return output[first.start() :] if first and "Fatal Python error" not in output else ""


def user_stacks(output: str) -> str:
    """Return the stacks in a process's output, less the frames of pytest and our own; "" if none are left."""
    threads = [
        "\n".join(frame for frame in frames.splitlines() if not _INTERNAL_FRAME.search(frame))
        for frames in _THREAD.findall(output)
    ]
    return "\n".join(f"Stack (most recent call first):\n{frames}" for frames in threads if "File" in frames)
