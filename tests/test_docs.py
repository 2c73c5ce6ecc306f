"""The Python blocks of each page are one test file in an empty project, and give what the page shows.

Blocks with a title are run elsewhere: the tutorial's by test_tutorial.py, and the README's by .ci/quickstart.
"""

import dataclasses
import re
import sys
from pathlib import Path

import pytest

from param_decomp import parity
from param_decomp.parity.cli.main import main
from param_decomp.parity.settings import Settings

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/internals/*.md"))]


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def code(page):
    return "\n\n".join(blocks(page, "python"))


def without_figures(text):
    """Decimals and whole numbers of several digits can differ between CPUs, but line numbers cannot."""
    return re.sub(r"(?<![:\d])-?\d[\d.]+(e[+-]\d+)?", "#", text)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code(page)], ids=name)
def test_a_pages_code_gives_what_the_page_shows(page, pytester):
    pytester.makepyprojecttoml("")
    pytester.makepyfile(**{f"test_{page.stem}": code(page)})
    if "parity.pin" in code(page):
        assert pytester.run(sys.executable, "-m", "param_decomp.parity", "regen").ret == 0
    result = pytester.runpytest_subprocess()
    failures = [text for text in blocks(page, "text") if re.match(r"Mismatch:|\w+Error:", text)]
    result.assert_outcomes(failed=len(failures), passed=code(page).count("def test_") - len(failures))
    printed = without_figures(result.stdout.str())
    shown = [line.strip(" .") for text in failures for line in without_figures(text).splitlines()]
    assert [line for line in shown if line not in printed] == []


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], target


def test_the_reference_names_every_export_command_and_setting():
    page = (ROOT / "docs/reference.md").read_text()
    commands = [f"parity {command}" for command in main.list_commands(None)]
    settings = [field.name for field in dataclasses.fields(Settings) if field.name != "root"]
    assert [
        word for word in [*parity.__all__, *commands, *settings] if not re.search(rf"`@?{word}\b", page)
    ] == []


def test_the_manual_is_short_enough_to_finish():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= 14_000
