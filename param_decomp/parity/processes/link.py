"""A child process's end of its link to the parent, which `child.py` holds.

Events go up as marked lines of JSON on stdout, and requests come down stdin. Those two streams are all
that ssh or a container passes on. When stdin closes the parent has gone, however it went, and so do we.
"""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import sys
import threading
from typing import Any

import psutil

from . import machine, stacks

# Sets an event apart from a login banner or whatever else a command prefix prints.
MARK = b"@parity "
HELLO = "hello"
DUMP = "dump"

if machine.EMULATED_CPU in os.environ:
    # There /proc lists only the emulated cpuinfo, and this is the way around it to the real one.
    psutil.PROCFS_PATH = "/proc/self/root/proc"


class Link:
    """Takes over stdin and stdout. From then on the process reads nothing, and prints to stderr."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._incoming, self._outgoing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        faulthandler.enable()
        stacks.offer()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        """Send an event to the parent."""
        line = json.dumps({"kind": kind, **fields}, default=str).encode()
        self._outgoing.write(b"\n" + MARK + line + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        """Wait for the parent's next request."""
        return self._requests.get()

    def _listen(self) -> None:
        greeted = False
        for line in self._incoming:
            message = json.loads(line)
            if message == HELLO:
                greeted = True
            elif message == DUMP:
                stacks.request(psutil.Process(), pause=0.2)
            else:
                self._requests.put(message)
        # With no greeting, stdin never led to the parent (`docker run` without -i).
        if greeted:
            _end_own_tree()


def _end_own_tree() -> None:
    for descendant in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
