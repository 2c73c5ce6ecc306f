"""The table of profiles: the built-in rows, and those of `[tool.parity.profiles]`."""

import dataclasses
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from ..accelerators import SIMULATED_DEVICE, accelerators
from ..errors import UnusableError
from ..processes import environment, machine
from ..processes.packages import VERSION, Release, parse_release
from ..settings import MATMUL_PRECISION, MatmulPrecision, Settings, parse_table, suggestion

NATIVE = "native"
ALL = "all"
SIMULATED = "simulated"

# No argument or variable of a process can hold a NUL character.
_Text = Annotated[str, Meta(pattern=r"\A[^\0]+\Z")]
_VariableName = Annotated[str, Meta(pattern=r"\A[A-Za-z_]\w*\Z")]
_VariableValue = Annotated[str, Meta(pattern=r"\A[^\0]*\Z")] | int | bool
# JAX takes "gpu" for cuda and rocm together, and fails on a machine that has only one.
_PlatformName = Annotated[str, Meta(pattern=r"\A(?!gpu\Z)[^\0]+\Z")]
_JaxVersion = Annotated[str, Meta(pattern=rf"\A{VERSION}\Z")]
_Seconds = Annotated[float, Meta(gt=0)]


class _ProfileRow(msgspec.Struct):
    """One table of `[tool.parity.profiles]`, as the user may write it."""

    description: Annotated[_Text, Meta(description="a string that is not empty")] = ""
    env: Annotated[
        dict[_VariableName, _VariableValue],
        Meta(description='a table of variables, such as { XLA_FLAGS = "..." }'),
    ] = msgspec.field(default_factory=dict)
    platform: Annotated[
        _PlatformName | None, Meta(description='one JAX platform, such as "cuda", "rocm" or "tpu"')
    ] = None
    jax: Annotated[_JaxVersion | None, Meta(description='a version, such as "0.8.0"')] = None
    prefix: Annotated[_Text | tuple[_Text, ...], Meta(description="a list of words")] = ()
    shell: Annotated[bool | None, Meta(description="true or false")] = None
    python: Annotated[_Text | None, Meta(description="the name or path of an interpreter")] = None
    directory: Annotated[_Text | None, Meta(description="a path")] = None
    timeout: Annotated[_Seconds | None, Meta(description="a positive number of seconds")] = None
    device: Annotated[_Text | None, Meta(description="the name of a device to simulate")] = None
    matmul_precision: MatmulPrecision = ""  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class Profile:
    """A numerical environment. docs/ci.md describes the fields that users may set."""

    name: str
    description: str = ""
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    platform: str | None = None
    # The package that it has at another version than the user.
    release: Release | None = None
    prefix: tuple[str, ...] = ()
    shell: bool = False
    python: str | None = None
    directory: str | None = None
    timeout: float | None = None
    # Settings that yield to the user's own.
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The only architecture on which its settings mean something.
    needs: str | None = None
    # The architecture that it runs under qemu.
    emulates: str | None = None

    @property
    def is_built(self) -> bool:
        """Return whether it runs in a Python environment of its own."""
        return bool(self.release or self.emulates)

    @property
    def device(self) -> str:
        """Return the device that it simulates, if any."""
        return self.env.get(SIMULATED_DEVICE, "")

    def variables(self) -> dict[str, str]:
        """Return the environment variables that make this profile what it is."""
        # Callbacks and `jax.devices("cpu")` need the CPU beside any accelerator.
        platforms = (
            {"JAX_PLATFORMS": ",".join(dict.fromkeys((self.platform, "cpu")))} if self.platform else {}
        )
        return {**platforms, **self.env}


def built_in_profiles() -> list[Profile]:
    """Return the rows that every project has.

    The emulated one is whichever architecture this machine is not.
    """
    other = "x86-64" if machine.architecture() == "arm64" else "arm64"
    return [
        Profile(NATIVE, "this machine as it is"),
        Profile(
            "no-fma",
            "a CPU without fused multiply-add",
            {"XLA_FLAGS": "--xla_cpu_max_isa=AVX"},
            platform="cpu",
            needs="x86-64",
        ),
        Profile(
            "other-matmul",
            "other kernels for matmuls and sums",
            {"XLA_FLAGS": "--xla_cpu_experimental_ynn_fusion_type="},
            platform="cpu",
        ),
        Profile(
            "one-thread",
            "one thread, which splits long sums differently",
            {"PJRT_NPROC": "1"},
            platform="cpu",
        ),
        Profile(
            "fast-math",
            "the compiler may reassociate",
            {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"},
            platform="cpu",
        ),
        Profile(
            other,
            f"jaxlib for {other}, under qemu",
            platform="cpu",
            # XLA aborts a collective that waits for a minute, and emulation is about 15 times slower.
            defaults={"XLA_FLAGS": "--xla_cpu_collective_call_terminate_timeout_seconds=900"},
            emulates=other,
        ),
    ]


def table(settings: Settings) -> dict[str, Profile]:
    """Return the built-in profiles and the project's own, by name."""
    rows = {profile.name: profile for profile in built_in_profiles()}
    file = settings.root / "pyproject.toml"
    reserved, devices = {*rows, ALL, SIMULATED, "arm64", "x86-64"}, accelerators(settings)
    if taken := sorted(reserved.intersection(devices)):
        raise UnusableError(f"{file}: {taken[0]!r} cannot name a device, since --profile already uses it.")
    for name, row in settings.profiles.items():
        if name in {*reserved, *devices} or not re.fullmatch(r"\w[\w.+-]*", name):
            raise UnusableError(
                f"{file}: {name!r} cannot name a profile. Use letters, digits and hyphens, "
                "and a name that no built-in profile and no device has."
            )
        rows[name] = _parse(name, row, f"{file}: [tool.parity.profiles.{name}]")
        if (device := rows[name].device) and device not in devices:
            raise UnusableError(
                f"{file}: [tool.parity.profiles.{name}]: no device is named {device!r}. "
                f"{suggestion(device, [*devices])}"
            )
    return rows


def device_profiles(settings: Settings) -> dict[str, Profile]:
    """Return a profile for each simulated device, under the device's name."""
    return {
        name: Profile(name, device.description, {SIMULATED_DEVICE: name}, "cpu")
        for name, device in accelerators(settings).items()
    }


def resolve(name: str, settings: Settings) -> Profile:
    """Return the profile of that name."""
    rows = table(settings) | device_profiles(settings)
    if name in rows:
        return rows[name]
    if release := parse_release(name):
        return release_profile(release)
    if name == machine.architecture():
        raise UnusableError(f"This machine is {name}, so there is nothing to emulate. Use {NATIVE!r}.")
    is_requirement = name.startswith("jax") or re.search("[=<>]", name)
    hint = "Write an exact version, as in jax==0.8.0 or optax==0.2.2." if is_requirement else None
    raise UnusableError(
        f"No profile is named {name!r}. {hint or suggestion(name, [*rows, SIMULATED, 'PACKAGE==VERSION'])}"
    )


def release_profile(release: Release) -> Profile:
    """Return the profile `PACKAGE==VERSION`."""
    description = f"{' and '.join(release.packages)} {release.version}"
    return Profile(str(release), description, platform="cpu", release=release)


def _parse(name: str, table: object, where: str) -> Profile:
    row = parse_table(table, _ProfileRow, where)
    if row.jax and row.python:
        raise UnusableError(f"{where} sets both jax and python, each of which chooses the interpreter.")
    try:
        prefix = tuple(shlex.split(row.prefix)) if isinstance(row.prefix, str) else row.prefix
    except ValueError as error:
        raise UnusableError(f"{where}: prefix cannot be split into words ({error}). Give a list.") from None
    if not prefix and (row.directory or row.shell is not None):
        key = "directory" if row.directory else "shell"
        raise UnusableError(f"{where}: {key} has a meaning only beside prefix.")
    env = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in row.env.items()}
    chosen = {SIMULATED_DEVICE: row.device, MATMUL_PRECISION: row.matmul_precision}
    env |= {variable: value for variable, value in chosen.items() if value}
    if env.get(SIMULATED_DEVICE) and row.platform not in (None, "cpu"):
        raise UnusableError(
            f"{where} simulates a device on the CPU, so its platform cannot be {row.platform}."
        )
    flags = environment.parse_flags(env.get("XLA_FLAGS", ""))
    is_for_cpu = env.get(SIMULATED_DEVICE) or (flags and all(flag.startswith("--xla_cpu_") for flag in flags))
    is_ssh = bool(prefix) and Path(prefix[0]).name == "ssh"
    shell = is_ssh if row.shell is None else row.shell
    fields = msgspec.structs.asdict(row)
    del fields["device"], fields["matmul_precision"], fields["jax"]
    fields.update(
        env=env, prefix=prefix, shell=shell, platform=row.platform or ("cpu" if is_for_cpu else None)
    )
    return Profile(name, release=Release("jax", row.jax) if row.jax else None, **fields)
