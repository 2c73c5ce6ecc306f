"""The Python blocks of each page, in order, are one test file in an empty project."""

import re
import sys
from pathlib import Path

import pytest

from param_decomp import parity
from param_decomp.parity.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted(ROOT.glob("docs/*.md")),
]


def code(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=lambda page: page.name)
def test_a_pages_code_runs(page, pytester):
    pytester.makepyprojecttoml("")
    pytester.makepyfile(test_page=code(page))
    if "parity.pin" in code(page):
        assert pytester.run(sys.executable, "-m", "param_decomp.parity", "regen").ret == 0
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert set(result.parseoutcomes()) <= {"passed", "warnings", "warning"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text().replace(code(page), "")
    ):
        if not re.fullmatch(r"[\w./-]*(\.\w+|/)|", target) or not (target or anchor):
            continue  # Indexing followed by a call, in a block of code.
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_every_export_and_command():
    page = (ROOT / "docs/reference.md").read_text()
    words = [*parity.__all__, *(f"parity {command}" for command in main.list_commands(None))]
    assert [word for word in words if not re.search(rf"`@?{word}\b", page)] == []
