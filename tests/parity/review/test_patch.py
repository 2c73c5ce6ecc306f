"""From an assertion's frames to the call that sets its tolerance, and from there to a patch."""

import runpy
import subprocess

import pytest

from param_decomp.parity.reports.review import RTOLS, Assessment, Need, Observation, Site
from param_decomp.parity.review.patch import patch_for
from param_decomp.parity.review.sites import Route, current_frames, frame_of_test, site_of
from param_decomp.parity.review.suggestions import suggest


def patched(folder, source):
    """Run `test` in a file, patch the tolerance of its call of `close`, and return the file's new bytes."""
    file, sites = folder / "a test.py", []
    file.write_bytes(source)

    def close(*args, **kwargs):
        frames = current_frames()[1:]
        route = Route(frames, frames, ("a", "b", "rtol", "atol"), False)
        sites.append(site_of(route, ("rtol", "atol"), frame_of_test(frames, "test", str(file))))

    runpy.run_path(str(file), {"close": close})["test"]()
    values = {
        site: {name: value for name, value in zip(site.keywords, (2e-5, 0), strict=True) if name}
        for site in sites
        if site
    }
    if patch := patch_for(values):
        assert file.read_bytes() == source
        subprocess.run(["git", "apply", "--whitespace=nowarn"], cwd=folder, input=patch, check=True)
    return file.read_bytes()


@pytest.fixture(autouse=True)
def in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "old, new",
    [
        ("close(1, 2)", "close(1, 2, rtol=2e-5, atol=0)"),
        ("close(1, (2))  # )", "close(1, (2), rtol=2e-5, atol=0)  # )"),
        ("close(1,2,.1, atol = 1/8)", "close(1,2,2e-5, atol = 0)"),
        ("close('é', 2, atol=1,)", "close('é', 2, atol=0, rtol=2e-5,)"),
        ("close(\n  1,\n  2,  # Two.\n )", "close(\n  1,\n  2,  # Two.\n  rtol=2e-5,\n  atol=0,\n )"),
        ("close(1, 2, **{})", "close(1, 2, **{})"),
        ("list(map(close, [1], [2]))", "list(map(close, [1], [2]))"),
    ],
)
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\n")])
def test_only_the_tolerances_change(tmp_path, old, new, encoding, newline):
    header = "# coding: latin-1\n" if encoding == "latin-1" else ""
    old, new = (f"{header}def test():\n {x}".replace("\n", newline).encode(encoding) for x in (old, new))
    assert patched(tmp_path, old) == new


@pytest.mark.parametrize(
    "wrapper, call, new",
    [
        ("def near(a, b, r=1, t=1): close(a, b, r, atol=t)", "near(1, 2, 3)", "near(1, 2, 2e-5, t=0)"),
        ("def near(*a, **k): close(*a, **k)", "near(1, 2)", "near(1, 2, rtol=2e-5, atol=0)"),
        ("def near(a, t): [close(x, 0, atol=t) for x in a]", "near([1], t=1)", "near([1], t=0)"),
    ],
)
def test_a_tolerance_that_a_wrapper_passes_on_is_set_by_the_test(tmp_path, wrapper, call, new):
    source = f"{wrapper}\ndef test(): {call}\n"
    assert patched(tmp_path, source.encode()).decode() == f"{wrapper}\ndef test(): {new}\n"


def test_a_tolerance_that_a_wrapper_holds_is_set_there(tmp_path):
    source = b"def near(a, b): close(a, b, 1, 1)\ndef test(): near(1, 2)\n"
    assert patched(tmp_path, source) == source.replace(b"1, 1", b"2e-5, 0")


def call(finding, needed=3e-6, atol=1e-2, style="sum", keywords=("rtol", "atol")):
    """An observation of values near 1, of which one near 0 needs this much."""
    need = needed and Need((needed,) * len(RTOLS), (1.0,))
    site = Site("test.py", (1, 0, 1, 9), keywords, (None, None))
    return Observation(
        "test", "test.py", 1, "", Assessment(finding, "", need=need), atol=atol, style=style, site=site
    )


@pytest.mark.parametrize(
    "calls, wanted",
    [
        ([call("loose")], {"rtol": 0, "atol": 5e-6}),
        ([call("loose"), call("sound", 1.1e-4)], {"rtol": 0, "atol": 2e-4}),
        ([call("flaky", atol=4e-6)], {"rtol": 0, "atol": 5e-6}),
        ([call("loose", style="places", keywords=("", "places"))], {"places": 5}),
        ([call("loose", keywords=("tol", "tol"))], {"tol": 5e-6}),
        ([call("sound")], None),
        ([call("loose"), call("sound", 4e-3)], None),
        ([call("loose"), call("unmeasured", None)], None),
        ([call("loose"), call("loose", atol=1e-1)], None),
        ([call("flaky", 0.9)], None),
        ([call("flaky", atol=0, keywords=("rtol", ""))], None),
    ],
)
def test_a_suggestion_serves_every_call(calls, wanted):
    assert next(iter(suggest(calls).values()), None) == wanted
