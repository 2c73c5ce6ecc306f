"""A supervised child process. The parent holds a `Child`, and the child opens a `Link` to talk to it.

Events go up as prefixed lines of JSON on stdout, and requests come down stdin, since those two streams are
all that ssh or a container passes on. When stdin closes the parent has gone, and the child ends itself.
"""

import contextlib
import faulthandler
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from ..errors import UnusableError
from . import machine, stacks

Event = dict[str, Any]

# Sets an event apart from a login banner or whatever else a command prefix prints.
_EVENT_PREFIX = b"@parity "
# The parent's two requests that `Link` answers itself: its first words, and a demand for stacks.
_HELLO, _DUMP = "hello", "dump"

# Short enough that nobody notices the delay, and long enough that waiting takes no CPU to speak of.
POLL_SECONDS = 0.02
# How long a stack may take to arrive: from an emulator on a busy machine, or over ssh.
_STACK_SECONDS = 3.0
# Listing descendants reads the whole process table, so it is done seldom.
_LIST_DESCENDANTS_SECONDS = 1.0
# For a program that `run` waits for: enough to fetch a gigabyte over a slow line.
_RUN_SECONDS = 3600.0
# Enough for a traceback, and still one screen.
_TAIL_LINES = 30
_SIGNALS = {member.value: member.name for member in signal.Signals}
_LAUNCH = (
    "import json, runpy, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)

if machine.EMULATED_CPU in os.environ:
    # The emulated machine's /proc holds only its cpuinfo. This path leads around it, to the real one.
    psutil.PROCFS_PATH = "/proc/self/root/proc"


class Child:
    """A process in a session of its own. Leaving the `with` block ends it and its descendants.

    It writes to files, since a pipe fills up, and stays open for as long as any orphan holds it.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> None:
        self._stdout, self._stderr = _OutputFile(), _OutputFile()
        self._partial, self._stray = b"", b""
        self._descendants: set[psutil.Process] = set()
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=self._stdout.writer,
                stderr=self._stderr.writer,
                start_new_session=True,
            )
        except OSError as error:
            self._stdout.close()
            self._stderr.close()
            raise UnusableError(f"Cannot start {command[0]}: {error.strerror}.") from None
        self.send(_HELLO)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def status(self) -> int | None:
        """Return the exit status, or None while it runs."""
        return self._process.poll()

    @property
    def signal(self) -> str | None:
        """Return the name of the signal that killed it, if one did."""
        status = self.status or 0
        # Shells and containers report a signal as 128 plus its number.
        return _SIGNALS.get(-status if status < 0 else status - 128)

    def send(self, request: object) -> None:
        """Send a request that `Link.receive` returns. One to a dead child is dropped."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def events(self) -> list[Event]:
        """Return the events that arrived since the last call."""
        *lines, self._partial = (self._partial + self._stdout.read_new()).split(b"\n")
        events = []
        for line in filter(None, lines):
            try:
                events.append(
                    json.loads(line[len(_EVENT_PREFIX) :] if line.startswith(_EVENT_PREFIX) else b"")
                )
            except ValueError:
                self._stray += line + b"\n"
        return events

    def follow(
        self,
        seconds: float,
        stop: threading.Event | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Iterator[Event]:
        """Yield events until the child exits, the time is up, or `stop` is set."""
        deadline, next_listing = time.monotonic() + seconds, 0.0
        while True:
            if time.monotonic() > next_listing:
                self._note_descendants()
                next_listing = time.monotonic() + _LIST_DESCENDANTS_SECONDS
            over = self.status is not None or time.monotonic() > deadline or (stop and stop.is_set())
            yield from self.events()
            if over:
                return
            meanwhile()
            time.sleep(POLL_SECONDS)

    def output(self) -> str:
        """Return all that it has printed, other than events."""
        return (self._stray + self._partial + self._stderr.read_all()).decode(errors="replace")

    def stack(self) -> str:
        """Return the stacks of the living child and its descendants, or "" if none of them answers."""
        start = len(self._stderr.read_all())
        with contextlib.suppress(psutil.Error):
            stacks.request_dumps(psutil.Process(self._process.pid), pause=0.1)
        if found := self._wait_for_stacks(start):
            return found
        # A signal does not cross ssh or enter a container.
        self.send(_DUMP)
        return self._wait_for_stacks(start)

    def describe_exit(self) -> str:
        """Describe how the dead child ended, with its stack or else its last output.

        The text is written to follow the child's name.
        """
        output = self.output()
        how = f"was killed by {self.signal}" if self.signal else f"exited with status {self.status}"
        before, _, fatal = output.rpartition("Fatal Python error")
        stack = stacks.user_stacks(fatal) if self.signal else ""
        return "\n".join(filter(None, (f"{how}.", tail(before, 5) if stack else tail(output), stack)))

    def end(self) -> None:
        """Kill the child, its descendants, and the orphans that are left in its process group."""
        self._note_descendants()
        # Closing stdin ends whatever runs on the far side of a command prefix.
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        for member in self._descendants:
            with contextlib.suppress(psutil.Error):
                member.kill()
        self._process.wait()
        self._stdout.close()
        self._stderr.close()

    def _note_descendants(self) -> None:
        """Remember the child's descendants.

        After a crash, nothing else leads to one that has left the process group.
        """
        if self.status is None:
            with contextlib.suppress(psutil.Error):
                living = {member for member in self._descendants if member.is_running()}
                self._descendants = living | set(psutil.Process(self._process.pid).children(recursive=True))

    def _wait_for_stacks(self, start: int) -> str:
        """Wait until no more stacks arrive on stderr, and return any that came after `start`."""
        deadline, found = time.monotonic() + _STACK_SECONDS, ""
        while True:
            printed = self._stderr.read_all()[start:].decode(errors="replace")
            earlier, found = found, stacks.user_stacks(printed)
            if (found and found == earlier) or time.monotonic() > deadline:
                return found
            time.sleep(0.3)


class Link:
    """The child's end of the link. It takes over stdin and stdout, so later prints go to stderr."""

    def __init__(self) -> None:
        sys.stdout.flush()
        self._incoming, self._outgoing = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        faulthandler.enable()
        stacks.enable_dumps()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        """Send an event to the parent."""
        line = json.dumps({"kind": kind, **fields}, default=str).encode()
        self._outgoing.write(b"\n" + _EVENT_PREFIX + line + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        """Wait for the parent's next request."""
        return self._requests.get()

    def _listen(self) -> None:
        greeted = False
        for line in self._incoming:
            message = json.loads(line)
            if message == _HELLO:
                greeted = True
            elif message == _DUMP:
                stacks.request_dumps(psutil.Process(), pause=0.2)
            else:
                self._requests.put(message)
        # Without a greeting, stdin never led to the parent (`docker run` without -i), so its end is no sign.
        if greeted:
            _end_own_tree()


def _end_own_tree() -> None:
    for descendant in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)


def run(*command: str | Path, env: Mapping[str, str] | None = None) -> str:
    """Run a program to its end and return what it printed. A failure is an `UnusableError`."""
    name = Path(command[0]).name
    with Child([str(word) for word in command], {**os.environ, **(env or {})}) as child:
        for _ in child.follow(_RUN_SECONDS):
            pass
        if child.status is None:
            raise UnusableError(f"{name} did not finish in {_RUN_SECONDS:g} s.")
        if child.status:
            raise UnusableError(f"{name} {child.describe_exit()}")
        return child.output()


def module_command(module: str, *arguments: str) -> list[str]:
    """Return a command that runs a module with this process's interpreter and its current `sys.path`."""
    return [sys.executable, "-P", "-c", _LAUNCH, json.dumps(list(map(str, sys.path))), module, *arguments]


def tail(output: str, lines: int = _TAIL_LINES) -> str:
    """Return the last lines of some output."""
    return "\n".join(output.strip().splitlines()[-lines:])


class _OutputFile:
    """A temporary file that a child appends to while we read it."""

    def __init__(self) -> None:
        handle, self._path = tempfile.mkstemp(prefix="parity-")
        self._reader = open(handle, "rb")  # noqa: SIM115
        self.writer = open(self._path, "ab")  # noqa: SIM115
        self._seen = bytearray()
        # Unlinked at once where the system allows it, so that nothing is left if we are killed.
        self._unlink()

    def read_new(self) -> bytes:
        data = b"" if self._reader.closed else self._reader.read()
        self._seen += data
        return data

    def read_all(self) -> bytes:
        self.read_new()
        return bytes(self._seen)

    def close(self) -> None:
        self.read_new()
        self._reader.close()
        self.writer.close()
        self._unlink()

    def _unlink(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
