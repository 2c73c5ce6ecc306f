"""Records that each release wrote, and what its `parity merge` printed. They are never rewritten."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from param_decomp.parity.cli.main import main

each_release = pytest.mark.parametrize("release", ["1ba9c60", "56a42ae"])


def records_of(release):
    return [
        Path(__file__).with_name(f"records_of_{release}") / name for name in ("passed.json", "failed.json")
    ]


def merge(*words):
    return CliRunner().invoke(main, ["merge", *map(str, words)], catch_exceptions=False)


def shaped_like(old, new):
    """`new` without the keys that `old` lacks."""
    if isinstance(old, dict):
        return {key: shaped_like(value, new[key]) for key, value in old.items()}
    if isinstance(old, list):
        return [shaped_like(*pair) for pair in zip(old, new, strict=True)]
    return new


@each_release
def test_they_merge_into_what_the_release_printed(release):
    files = records_of(release)
    result = merge(*files)
    assert (result.exit_code, result.output) == (1, files[0].with_name("merged.txt").read_text())


@each_release
def test_every_key_and_value_is_written_again(release, tmp_path):
    for file in records_of(release):
        merge(file, "--json", tmp_path / "again.json")
        old, new = (json.loads(path.read_text()) for path in (file, tmp_path / "again.json"))
        assert shaped_like(old, new) == old


def test_the_page_has_their_text_lines_growth_and_maps(tmp_path):
    merge(*records_of("1ba9c60"), "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<pre>fail: 1 of 1 leaf differs, at up to 1.57e+05 times the tolerance\n" in page
    assert "<code>test_model.py:16</code>" in page and "sin · iteration 0" in page
    assert page.count("<circle") == 4 and "<title>iteration 1: 5.03e+05</title>" in page
    assert page.count('class="map"') == 1 and 'viewBox="0 0 8 4"' in page
    assert '">FAIL</a>' in page
