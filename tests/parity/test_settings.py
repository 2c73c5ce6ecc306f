"""`[tool.parity]`: finding it, reading it, and refusing what is wrong."""

import pytest

from param_decomp.parity.errors import UnusableError
from param_decomp.parity.settings import Settings, settings


def test_nothing_is_required(tmp_path):
    (tmp_path / ".git").mkdir()
    assert settings(tmp_path) == Settings(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_settings_are_found_from_a_subfolder_however_the_file_was_saved(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes('[tool.parity]\r\ntests = ["é"]\r\n'.encode(encoding))
    (tmp_path / "a" / "b").mkdir(parents=True)
    assert settings(tmp_path / "a" / "b") == Settings(tmp_path, tests=("é",))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_with_its_remedy(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_text('[tool.parity]\ntests = ["é"]', encoding)
    with pytest.raises(UnusableError, match="such as UTF-16 or Windows-1252. Save it as UTF-8"):
        settings(tmp_path)


def test_an_edit_is_seen_at_once(tmp_path):
    for seconds in (1, 2):
        (tmp_path / "pyproject.toml").write_text(f"[tool.parity]\ntimeout = {seconds}")
        assert settings(tmp_path).timeout == seconds


@pytest.mark.parametrize(
    "content, message",
    [
        ("[tool.parity]\ntimout = 3", "unknown setting 'timout'.*Did you mean 'timeout'"),
        ("[tool.parity]\nzzz = 3", "Choose from: generators, tests"),
        ("[tool.parity]\ntests = 'tests'", "must be a list of paths, not 'tests'"),
        ("[tool.parity]\ntimeout = true", "positive number of seconds"),
        ("[tool.parity]\ntimeout = nan", "positive number of seconds"),
        ("[tool.parity]\nmatmul_precision = 'best'", "one of highest"),
        ("[tool.parity]\nroot = '/'", "unknown setting 'root'"),
        ("[tool.parity]\nlocate_seconds = -1", "locate_seconds must be a number of seconds, or 0"),
        ("[tool]\nparity = 1", "must be a table"),
        ("[tool.parity", "not valid TOML"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(tmp_path, content, message):
    (tmp_path / "pyproject.toml").write_text(content)
    with pytest.raises(UnusableError, match=message):
        settings(tmp_path)
