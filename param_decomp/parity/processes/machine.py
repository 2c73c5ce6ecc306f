"""What a result was computed with: library versions, CPU, XLA flags and JAX settings.

A description goes into pins and reports, so it holds no host name, user name, path or time.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from .environment import parse_flags

# The settings that change a program's values or dtypes.
JAX_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_disable_jit",
)
# An emulator's launcher sets this, since /proc/cpuinfo there may describe the host.
EMULATED_CPU = "PARITY_EMULATED_CPU"

# What makes a generator's inputs: these facts of a description, and the libraries, by module and package.
_INPUT_FACTS = ("jax", "jaxlib", "numpy", "jax_default_prng_impl", "jax_threefry_partitionable")
_LIBRARIES = {
    "scipy": "scipy",
    "flax": "flax",
    "equinox": "equinox",
    "haiku": "dm-haiku",
    "optax": "optax",
    "torch": "torch",
}
_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "PJRT_NPROC", "NVIDIA_TF32_OVERRIDE")
# The instruction sets by which XLA and its libraries choose kernels, as Linux spells them.
_FEATURES = ("sse4_2", "avx", "fma", "avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16", "sve")
_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64"}


def describe() -> dict[str, str]:
    """Describe this process as it is now. What is not set is left out."""
    import jax
    import jaxlib.version
    import ml_dtypes
    import numpy

    device = jax.local_devices()[0]
    cpu, features = _processor()
    flags = parse_flags(os.environ.get("XLA_FLAGS", ""))
    facts = {
        "python": platform.python_version(),
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
        "numpy": numpy.__version__,
        "ml_dtypes": ml_dtypes.__version__,
        "system": platform.system(),
        "architecture": architecture(),
        "cpu": cpu,
        "cpu_features": features,
        "device": "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})",
        "XLA_FLAGS": " ".join(flag for _, flag in sorted(flags.items()) if _is_shareable(flag)),
        **{name: os.environ.get(name) for name in _VARIABLES},
        **jax_settings(),
    }
    return {name: str(value) for name, value in facts.items() if value not in (None, "")}


def differences(recorded: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return one line for each fact that differs, such as "jax: 0.8.0 -> 0.10.2"."""
    return [
        f"{name}: {recorded.get(name, 'not set')} -> {current.get(name, 'not set')}"
        for name in {**current, **recorded}
        if recorded.get(name) != current.get(name)
    ]


def libraries_in_use() -> dict[str, str]:
    """Return the version of each imported library that may have made a generator's inputs.

    They are no part of `describe`, which keys the cache and so must not depend on what is imported.
    """
    return _installed_versions(name for name in _LIBRARIES if sys.modules.get(name))


def library_changes(imported: Mapping[str, str], traced: Mapping[str, str]) -> list[str]:
    """List the recorded libraries whose version has changed. One that is gone counts if it was traced."""
    recorded = {_LIBRARIES.get(name, name): version for name, version in imported.items()} | dict(traced)
    current = dict.fromkeys(traced, "not installed") | _installed_versions(recorded)
    return differences({name: recorded[name] for name in current}, current)


def input_source_changes(machine: Mapping[str, str], libraries: Mapping[str, str]) -> list[str]:
    """List the recorded versions and PRNG settings that differ now, and so could give other inputs.

    What was not recorded does not count. Nor does a library that is gone, since it made no input here.
    """
    recorded = {name: machine[name] for name in _INPUT_FACTS if name in machine} | dict(libraries)
    current = describe() | _installed_versions(name for name in _LIBRARIES if name in libraries)
    shared = [name for name in recorded if name in current]
    return differences({name: recorded[name] for name in shared}, {name: current[name] for name in shared})


def jax_settings() -> dict[str, object]:
    """Return the value of each of `JAX_SETTINGS` that this JAX has, with any context manager in force."""
    import jax

    values = jax.config.values
    return {name: values[name] for name in JAX_SETTINGS if name in values}


def architecture() -> str:
    """Return the CPU's family under the name that profiles use: "x86-64" or "arm64"."""
    name = platform.machine().lower()
    return _ARCHITECTURES.get(name, name)


def _installed_versions(modules: Iterable[str]) -> dict[str, str]:
    versions = {}
    for name in modules:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError, ValueError):
            versions[name] = importlib.metadata.version(_LIBRARIES.get(name, name))
    return versions


def _is_shareable(flag: str) -> bool:
    """Return whether a flag belongs in a description.

    Paths may name the user, and dump flags change no value.
    """
    return not flag.startswith("--xla_dump") and "/" not in flag and "\\" not in flag


@functools.cache
def _processor() -> tuple[str, str]:
    """Return the CPU's model and features."""
    if emulated := os.environ.get(EMULATED_CPU):
        return f"{emulated}, emulated by qemu", ""
    try:
        if sys.platform == "darwin":
            query = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(query, capture_output=True, text=True, timeout=10).stdout.strip(), ""
        first = Path("/proc/cpuinfo").read_text(errors="replace").partition("\n\n")[0]
    except (OSError, subprocess.TimeoutExpired):
        return platform.processor(), ""
    pairs = (line.partition(":") for line in first.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    # Linux on Arm gives numbers in place of a name.
    numbered = ", ".join(
        f"{name} {fields[name]}" for name in ("CPU implementer", "CPU part") if name in fields
    )
    present = (fields.get("flags") or fields.get("Features", "")).split()
    return fields.get("model name", numbered), " ".join(name for name in _FEATURES if name in present)
