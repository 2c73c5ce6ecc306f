"""Reading the schedule of collectives from the text of a compiled module.

A jaxpr would not do: the compiler adds the collectives of automatic sharding, and settles their order.
"""

import linecache
import re
from pathlib import Path

from ..programs.source import Source
from .schedules import Collective, Schedule, choice, loop

_KINDS = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
    "recv",
    "send",
)
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.\-]+) \(.*\{\n((?:  .*\n|\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?\S+ = (.+?) ([a-z][\w\-]*)\((.*)$", re.MULTILINE)
_CALLED = re.compile(r"\b(?:to_apply|calls|condition|body|(?:true|false)_computation)=%?([\w.\-]+)")
_OPTIONS = re.compile(r"\b(replica_groups|source_target_pairs|dimensions)=(.*?)(?=, \w+=|$)")
_LAYOUT = re.compile(r"\{[^}]*\}|/\*.*?\*/")


def compiled_schedule(module: str) -> Schedule:
    """The collectives of `module`, which lists each computation's instructions in the order they run."""
    found = _COMPUTATION.findall(module)
    computations = {name: _INSTRUCTION.findall(body) for _, name, body in found}

    def schedule(name: str) -> Schedule:
        return tuple(item for instruction in computations[name] for item in issued(*instruction))

    def issued(result: str, operation: str, rest: str) -> Schedule:
        attributes = rest.partition(", metadata=")[0]
        called, kind = _CALLED.findall(attributes), operation.removesuffix("-start")
        if kind in _KINDS and "is_host_transfer=true" not in attributes:
            words = [kind, *(computations[reducer][-1][1] for reducer in called), _LAYOUT.sub("", result)]
            options = [
                f"{key.removeprefix('replica_')}={value}" for key, value in _OPTIONS.findall(attributes)
            ]
            return (Collective(" ".join(words + options), _place(rest, module)),)
        if operation == "conditional":
            listed = re.search(r"branch_computations=\{(.*?)\}", attributes)
            return choice(
                [schedule(name) for name in (re.findall(r"[\w.\-]+", listed[1]) if listed else called)]
            )
        inner = tuple(item for name in called for item in schedule(name))
        if operation == "while":
            count = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            return loop(inner, int(count[1]) if count else None)
        return inner

    entries = [name for entry, name, _ in found if entry]
    if not entries:
        raise NotImplementedError("Cannot read the compiled module of this JAX version: it has no ENTRY.")
    return schedule(entries[0])


def _place(attributes: str, module: str) -> str | None:
    """An instruction's source line: written out, or else an entry in the tables that head the module."""
    if inline := re.search(r'source_file="(.*?)" source_line=(\d+)', attributes):
        file, line = inline.groups()
    elif frame := re.search(r"stack_frame_id=(\d+)", attributes):
        location = _entry(module, "StackFrames", frame[1], r"\{file_location_id=(\d+)")
        line = _entry(module, "FileLocations", location, r".* line=(\d+)")
        name = _entry(module, "FileLocations", location, r"\{file_name_id=(\d+)")
        file = _entry(module, "FileNames", name, r'"(.*)"')
    else:
        return None
    file = _unescaped(file)
    # A line of this package, which wraps the user's function, would tell them nothing.
    if not file or not line or Path(file).parent == Path(__file__).parent:
        return None
    return str(Source(file, int(line), linecache.getline(file, int(line)).strip()))


def _entry(module: str, table: str, key: str, pattern: str) -> str:
    start = module.find(f"\n{table}\n")
    match = re.compile(f"\n{key} {pattern}").search(module, start, module.find("\n\n", start))
    return match[1] if match and key else ""


def _unescaped(text: str) -> str:
    """XLA writes the bytes of a path with C escapes."""
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
