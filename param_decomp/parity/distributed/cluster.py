"""`run_processes`: one function in several processes of this machine, joined by `jax.distributed`.

The parent's side comes first. Each rank runs this module as a program, which the second half is for.
"""

import contextlib
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import cloudpickle

from ..processes import environment, machine
from ..processes.child import POLL_SECONDS, Child, Event, Link, module_command
from ..reports import ledger
from ..reports.codec import from_json_value, to_json_value
from ..reports.record import Check

T = TypeVar("T")

# When one rank crashes, its peers raise connection errors before the system reports the death. Waiting this
# long after an exception lets the crash, which is the cause, be the one that is reported.
_GRACE_SECONDS = 0.25

_JOB = "job"
_LOOPBACK = "127.0.0.1"


def run_processes(fn: Callable[[], T], n: int, *, timeout: float) -> list[T]:
    """Call `fn()` in `n` new processes that form one JAX cluster on the CPU, and return each rank's result.

    `jax.process_index()` tells `fn` its rank. A rank's exception is raised here, with its traceback as a
    note. A rank that dies is a `ChildProcessError`. After `timeout` seconds, start-up included, the call
    raises a `TimeoutError` that holds every rank's stack. No process outlives the call.
    """
    __tracebackhide__ = True
    _validate(fn, n, timeout)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
        job = _Job(
            function=_pickle_function(fn),
            count=n,
            port=stack.enter_context(_free_port()),
            settings=machine.jax_settings() if "jax" in sys.modules else {},
            modules=_loaded_modules(),
        )
        (folder / _JOB).write_bytes(pickle.dumps(job))
        variables = environment.build({"JAX_PLATFORMS": "cpu"}).all_variables()
        ranks = [
            stack.enter_context(Child(module_command(__name__, str(folder), str(i)), variables))
            for i in range(n)
        ]
        endings: dict[int, Event] = {}
        try:
            _supervise(ranks, endings, timeout)
        finally:
            _print_output(ranks)
            for index in sorted(endings):
                ledger.absorb(from_json_value(list[Check], endings[index]["checks"]))
        for index, ending in endings.items():
            if ending["kind"] == "raised":
                raise _load_exception(
                    folder / str(index), f"Rank {index} of {n} raised:\n{ending['traceback']}"
                )
        return [pickle.loads((folder / str(index)).read_bytes()) for index in range(n)]


def _validate(fn: Callable[[], object], n: int, timeout: float) -> None:
    __tracebackhide__ = True
    if isinstance(n, bool) or not isinstance(n, int) or n < 1:
        raise ValueError(f"n must be a number of processes, 1 or more, not {n!r}.")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    try:
        inspect.signature(fn).bind()
    except TypeError as error:
        raise TypeError(
            f"run_processes calls its function with no arguments: {error}. Bind them with "
            "functools.partial, and take the rank from jax.process_index()."
        ) from None
    except ValueError:
        # Some built-in functions have no signature to check.
        return


def _pickle_function(fn: Callable[[], object]) -> bytes:
    __tracebackhide__ = True
    try:
        return bytes(cloudpickle.dumps(fn))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"The function cannot be sent to another process: {error}. "
            "Build meshes, devices, locks and open files inside it."
        ) from None


@contextlib.contextmanager
def _free_port() -> Iterator[int]:
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        port = holder.getsockname()[1]
        # Linux lets the coordinator bind beside a socket that does not listen, so the port stays ours.
        if sys.platform != "linux":
            holder.close()
        yield port


def _supervise(ranks: Sequence[Child], endings: dict[int, Event], timeout: float) -> None:
    """Fill `endings` until every rank has returned or one has raised."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        endings.update({index: event for index, rank in enumerate(ranks) for event in rank.events()})
        raised = any(ending["kind"] == "raised" for ending in endings.values())
        time.sleep(_GRACE_SECONDS if raised else POLL_SECONDS)
        if dead := [index for index, rank in enumerate(ranks) if rank.status is not None]:
            deaths = (f"Rank {index} of {len(ranks)} {ranks[index].describe_exit()}" for index in dead)
            raise ChildProcessError("\n".join(deaths))
        if raised or len(endings) == len(ranks):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(_describe_hang(ranks, endings, timeout))


def _describe_hang(ranks: Sequence[Child], endings: dict[int, Event], timeout: float) -> str:
    lines = [f"{len(ranks) - len(endings)} of {len(ranks)} ranks were still running after {timeout:g} s."]
    for index, rank in enumerate(ranks):
        if index in endings:
            lines.append(f"Rank {index} had {endings[index]['kind']}.\n{endings[index]['traceback']}".strip())
        else:
            lines.append(f"Rank {index} was running.\n{rank.stack() or 'It was still starting.'}")
    lines.append("If they wait in a collective, assert_collectives_agree shows where their programs differ.")
    return "\n".join(lines)


def _print_output(ranks: Sequence[Child]) -> None:
    for index, rank in enumerate(ranks):
        for line in rank.output().splitlines():
            if not line.startswith("[Gloo] Rank"):
                print(f"[rank {index}] {line}")


def _load_exception(file: Path, note: str) -> BaseException:
    """Load a rank's own exception if it survives pickling, so that callers can catch it by its type."""
    try:
        error: BaseException = pickle.loads(file.read_bytes())
    except Exception:  # Unpickling runs the constructor of the user's own exception.
        return RuntimeError(note)
    if isinstance(error, SystemExit):  # Raised here, it would end the caller, perhaps with status 0.
        return ChildProcessError(note)
    error.add_note(note)
    return error


@dataclasses.dataclass(frozen=True)
class _Job:
    """What every rank is told. The function stays pickled until the rank has joined."""

    function: bytes
    count: int
    port: int
    settings: Mapping[str, object]
    modules: Mapping[str, str | None]


def _loaded_modules() -> dict[str, str | None]:
    """Return the file of each loaded Python module, and None for each package that has no file."""
    namespaces = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    return {
        name: namespace.get("__file__")
        for name, namespace in namespaces.items()
        if namespace.get("__file__") is None or str(namespace["__file__"]).endswith(".py")
    }


@dataclasses.dataclass(frozen=True)
class _ParentsModules:
    """The last resort of `import`: pytest can load a test file under a name that no path leads to."""

    modules: Mapping[str, str | None]

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if file := self.modules.get(name):
            return importlib.util.spec_from_file_location(name, file)
        if any(other.startswith(f"{name}.") for other in self.modules):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


def _join(job: _Job, index: int) -> None:
    import jax

    from ..programs.jax_internals import bind_gloo_to

    bind_gloo_to(_LOOPBACK)
    for name, value in {**job.settings, "jax_cpu_collectives_implementation": "gloo"}.items():
        jax.config.update(name, value)
    address = f"{_LOOPBACK}:{job.port}"
    # gRPC would send even loopback traffic to the user's HTTP proxy.
    proxies = {name: os.environ.pop(name) for name in list(os.environ) if "_proxy" in name.lower()}
    jax.distributed.initialize(
        address,
        job.count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    os.environ.update(proxies)


def _call(job: _Job, index: int) -> bytes:
    # Joining comes first, since importing the function's module may already start JAX.
    _join(job, index)
    import jax

    sys.meta_path.append(_ParentsModules(job.modules))
    function = pickle.loads(job.function)
    # Devices are agreed on by all ranks together, so even a rank that computes nothing must take part.
    jax.devices()
    result = jax.block_until_ready(function())
    try:
        return bytes(cloudpickle.dumps(result))
    except Exception as error:  # Pickling runs the user's own __reduce__, which may raise anything.
        raise TypeError(
            f"The result cannot be sent back: {error}\nReturn plain values and arrays. Gather an array that "
            "spans processes with jax.experimental.multihost_utils.process_allgather(x, tiled=True)."
        ) from None


def _main(folder: Path, index: int) -> None:
    link, job = Link(), pickle.loads((folder / _JOB).read_bytes())
    with ledger.open_ledger() as checks:
        try:
            kind, content, trace = "returned", _call(job, index), ""
        except BaseException as error:  # Whatever the user's function raises goes to the parent.
            kind, content, trace = "raised", b"", _users_traceback(error)
            # Pickling runs the user's code too. If it fails, the parent still has the traceback.
            with contextlib.suppress(Exception):
                content = cloudpickle.dumps(error)
    (folder / str(index)).write_bytes(content)
    sys.stdout.flush()
    link.send(kind, traceback=trace, checks=to_json_value(checks.drain()))
    # Wait for the parent to end this process: other ranks may still need it as a peer or as the coordinator.
    link.receive()


def _users_traceback(error: BaseException) -> str:
    """Return the traceback from the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
