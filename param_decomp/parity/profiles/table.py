"""The table of profiles: the built-in rows, and those of `[tool.parity.profiles]`."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import UnusableError
from ..processes import machine
from ..settings import Settings, suggestion

NATIVE = "native"
ALL = "all"

_VERSION = r"\d+(\.\d+)*((a|b|rc|\.post|\.dev)\d+)*"


@dataclasses.dataclass(frozen=True)
class Profile:
    """A numerical environment. docs/portability.md describes the fields that users may set."""

    name: str
    description: str = ""
    env: Mapping[str, str] = dataclasses.field(default_factory=dict)
    platform: str | None = None
    jax: str | None = None
    prefix: tuple[str, ...] = ()
    shell: bool = False
    python: str | None = None
    directory: str | None = None
    timeout: float | None = None
    # Settings that yield to the user's own.
    defaults: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # The only architecture on which its settings mean something.
    needs: str | None = None
    emulates: str | None = None

    @property
    def is_built(self) -> bool:
        """Whether it runs in a Python environment of its own."""
        return bool(self.jax or self.emulates)

    def variables(self) -> dict[str, str]:
        """The environment variables that make this profile what it is."""
        # Callbacks and `jax.devices("cpu")` need the CPU beside any accelerator.
        platforms = (
            {"JAX_PLATFORMS": ",".join(dict.fromkeys((self.platform, "cpu")))} if self.platform else {}
        )
        return {**platforms, **self.env}


def built_in() -> list[Profile]:
    """The rows that every project has. The emulated one is whichever architecture this machine is not."""
    other = "x86-64" if machine.architecture() == "arm64" else "arm64"
    return [
        Profile(NATIVE, "this machine as it is"),
        Profile(
            "no-fma",
            "a CPU without fused multiply-add",
            {"XLA_FLAGS": "--xla_cpu_max_isa=AVX"},
            needs="x86-64",
        ),
        Profile(
            "other-matmul",
            "other kernels for matmuls and sums",
            {"XLA_FLAGS": "--xla_cpu_experimental_ynn_fusion_type="},
        ),
        Profile("one-thread", "one thread, which splits long sums differently", {"PJRT_NPROC": "1"}),
        Profile(
            "fast-math", "the compiler may reassociate", {"XLA_FLAGS": "--xla_cpu_enable_fast_math=true"}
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
    """The built-in profiles and the project's own, by name."""
    rows = {profile.name: profile for profile in built_in()}
    file = settings.root / "pyproject.toml"
    for name, row in settings.profiles.items():
        if name in {*rows, ALL, "arm64", "x86-64"} or not re.fullmatch(r"\w[\w.+-]*", name):
            raise UnusableError(
                f"{file}: {name!r} cannot name a profile. Use letters, digits and hyphens, "
                "and a name that no built-in profile has."
            )
        rows[name] = _parse(name, row, f"{file}: [tool.parity.profiles.{name}]")
    return rows


def resolve(name: str, settings: Settings) -> Profile:
    """The profile of that name."""
    rows = table(settings)
    if name in rows:
        return rows[name]
    if re.fullmatch(f"jax=={_VERSION}", name):
        return of_jax(name.removeprefix("jax=="))
    if name == machine.architecture():
        raise UnusableError(f"This machine is {name}, so there is nothing to emulate. Use {NATIVE!r}.")
    hint = "Write an exact version, as in jax==0.8.0." if name.startswith("jax") else None
    raise UnusableError(f"No profile is named {name!r}. {hint or suggestion(name, [*rows, 'jax==VERSION'])}")


def of_jax(version: str) -> Profile:
    """The profile `jax==VERSION`."""
    return Profile(f"jax=={version}", f"jax and jaxlib {version}", platform="cpu", jax=version)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value) and "\0" not in value


def _is_variables(value: object) -> bool:
    return isinstance(value, dict) and all(
        re.fullmatch(r"[A-Za-z_]\w*", name) and isinstance(item, str | int) and "\0" not in str(item)
        for name, item in value.items()
    )


_FIELDS: dict[str, tuple[Callable[[Any], object], str]] = {
    "description": (_is_text, "a string"),
    "env": (_is_variables, 'a table of variables, such as { XLA_FLAGS = "..." }'),
    # JAX takes "gpu" for cuda and rocm together, and fails on a machine that has only one.
    "platform": (lambda v: _is_text(v) and v != "gpu", 'one JAX platform, such as "cuda", "rocm" or "tpu"'),
    "jax": (lambda v: isinstance(v, str) and re.fullmatch(_VERSION, v), 'a version, such as "0.8.0"'),
    "prefix": (lambda v: _is_text(v) or (isinstance(v, list) and all(map(_is_text, v))), "a list of words"),
    "shell": (lambda value: isinstance(value, bool), "true or false"),
    "python": (_is_text, "the name or path of an interpreter"),
    "directory": (_is_text, "a path"),
    "timeout": (lambda value: type(value) in (int, float) and value > 0, "a positive number of seconds"),
}


def _parse(name: str, row: object, where: str) -> Profile:
    if not isinstance(row, dict):
        raise UnusableError(f"{where} must be a table, not {row!r}.")
    for key, value in row.items():
        if key not in _FIELDS:
            raise UnusableError(f"{where} has an unknown setting {key!r}. {suggestion(key, list(_FIELDS))}")
        accepts, expected = _FIELDS[key]
        if not accepts(value):
            raise UnusableError(f"{where}: {key} must be {expected}, not {value!r}.")
    if "jax" in row and "python" in row:
        raise UnusableError(f"{where} sets both jax and python, each of which chooses the interpreter.")
    prefix = row.get("prefix", ())
    try:
        prefix = tuple(shlex.split(prefix) if isinstance(prefix, str) else prefix)
    except ValueError as error:
        raise UnusableError(f"{where}: prefix cannot be split into words ({error}). Give a list.") from None
    if not prefix and (stray := {"shell", "directory"} & row.keys()):
        raise UnusableError(f"{where}: {min(stray)} has a meaning only beside prefix.")
    env = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in row.get("env", {}).items()}
    shell = bool(prefix) and Path(prefix[0]).name == "ssh"
    return Profile(name, **{"shell": shell, **row, "env": env, "prefix": prefix})
