"""One rank of `run_processes`: joins the cluster, calls the function, and reports how that ended."""

import contextlib
import dataclasses
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

import cloudpickle

from ..processes.child import Link
from ..reports import ledger
from ..reports.codec import plain

JOB = "job"
LOOPBACK = "127.0.0.1"


@dataclasses.dataclass(frozen=True)
class Job:
    """What every rank is told. The function stays pickled until the rank has joined."""

    function: bytes
    count: int
    port: int
    settings: Mapping[str, object]
    modules: Mapping[str, str | None]


def loaded_modules() -> dict[str, str | None]:
    """The file of each loaded Python module, and None for each package that has no file."""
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


def _join(job: Job, index: int) -> None:
    import jax

    from ..programs.jax_internals import bind_gloo_to

    bind_gloo_to(LOOPBACK)
    for name, value in {**job.settings, "jax_cpu_collectives_implementation": "gloo"}.items():
        jax.config.update(name, value)
    address = f"{LOOPBACK}:{job.port}"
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


def _call(job: Job, index: int) -> bytes:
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
    link, job = Link(), pickle.loads((folder / JOB).read_bytes())
    with ledger.opened() as checks:
        try:
            kind, content, trace = "returned", _call(job, index), ""
        except BaseException as error:  # Whatever the user's function raises goes to the parent.
            kind, content, trace = "raised", b"", _users_traceback(error)
            # Pickling runs the user's code too. If it fails, the parent still has the traceback.
            with contextlib.suppress(Exception):
                content = cloudpickle.dumps(error)
    (folder / str(index)).write_bytes(content)
    sys.stdout.flush()
    link.send(kind, traceback=trace, checks=plain(checks.drain()))
    # Wait for the parent to end this process: other ranks may still need it as a peer or as the coordinator.
    link.receive()


def _users_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), int(sys.argv[2]))
