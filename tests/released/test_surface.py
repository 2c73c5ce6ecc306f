"""Every name, argument, command and flag of a release is still there. The JSON files are never rewritten."""

import json
from pathlib import Path

import pytest

from .surface import surface

RELEASES = ["1ba9c60", "56a42ae"]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def accepts_old_calls(old, new):
    """Old parameters keep their place, name and default, and new ones are optional."""
    before, after = ([p for p in side if p["kind"] in POSITIONAL] for side in (old, new))
    added = [p for p in new if p not in old]
    are_optional = all(p["default"] is not None or p["kind"].startswith("VAR") for p in added)
    return after[: len(before)] == before and all(p in new for p in old) and are_optional


def breaks(released, present):
    for section, names in released.items():
        for name, old in names.items():
            new = present[section].get(name, "gone")
            if new != old and not (
                isinstance(old, list) and isinstance(new, list) and accepts_old_calls(old, new)
            ):
                yield name


@pytest.mark.parametrize("release", RELEASES)
def test_all_that_a_release_offered_is_still_offered(release):
    released = json.loads(Path(__file__).with_name(f"{release}.json").read_text())
    assert list(breaks(released, surface())) == []


def test_a_lost_name_a_moved_argument_and_a_new_required_one_are_breaks():
    def parameter(name, default=None):
        return {"name": name, "kind": "POSITIONAL_OR_KEYWORD", "default": default}

    a, b = parameter("a"), parameter("b")
    released = {"names": dict.fromkeys(["lost", "moved", "grown", "extended"], (a, b))}
    released = json.loads(json.dumps(released))
    present = {"moved": [b, a], "grown": [a, b, parameter("c")], "extended": [a, b, parameter("c", "0")]}
    assert list(breaks(released, {"names": present})) == ["lost", "moved", "grown"]
