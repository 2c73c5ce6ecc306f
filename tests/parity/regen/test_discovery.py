"""The command finds generators where pytest would, and imports them as pytest does."""

import pytest

from tests.parity.pins.project import generator

MODEL = "def forward(x):\n    return x * 2\n"
TEST = "\ndef test_it():\n    logits.check(lambda x: x + x)\n"
COUNTED = "with open(__file__ + '.imports', 'a') as log:\n    print(__name__, file=log)\n"


@pytest.mark.parametrize("source", ["model.py", "src/model/__init__.py"])
@pytest.mark.parametrize("folder", [".", "tests/deep"])
def test_a_shared_generator_works_in_any_layout_from_any_folder(project, source, folder):
    project.write(source, MODEL)
    project.module("fixtures/shared.py", "from model import forward\n", generator("logits", "forward"))
    project.module("tests/deep/test_model.py", "from fixtures.shared import logits\n", TEST)
    assert project.parity("regen", folder=folder).status == 0
    assert list(project.pins()) == ["fixtures/pins/shared/logits.npz"]
    assert project.pytest(folder=folder).status == 0


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_test_files_of_one_name_keep_their_pins_apart(project, mode):
    project.write("pyproject.toml", f"[tool.pytest.ini_options]\naddopts = '--import-mode={mode}'")
    for folder, factor in (("a", 2), ("b", 3)):
        reference = f"lambda x: x * {factor}"
        test = f"\ndef test_it():\n    logits.check({reference})\n"
        project.module(f"{folder}/test_model.py", generator("logits", reference), test)
        if mode == "prepend":
            project.write(f"{folder}/__init__.py", "")
    assert project.parity("regen").status == 0
    assert list(project.pins()) == ["a/pins/test_model/logits.npz", "b/pins/test_model/logits.npz"]
    assert project.pytest().status == 0


@pytest.mark.parametrize(
    "settings, package, name",
    [
        ("", False, "fixtures.shared"),
        ("", True, "fixtures.shared"),
        ("pythonpath = ['fixtures']", False, "shared"),
    ],
)
@pytest.mark.parametrize("importer", ["tests/test_model.py", "fixtures/later.py", "fixtures/zlater.py"])
def test_no_module_is_imported_twice(project, settings, package, name, importer):
    project.write("pyproject.toml", f"[tool.pytest.ini_options]\n{settings}")
    if package:
        project.write("fixtures/__init__.py", "")
    project.module("fixtures/shared.py", COUNTED, generator("logits"))
    project.module(importer, f"from {name} import logits\n", TEST)
    assert project.parity("regen", "--check").text.count("shared/logits:") == 1
    assert (project.root / "fixtures/shared.py.imports").read_text().split() == [name]


def test_pytests_settings_and_conftest_apply_and_its_reports_are_left_alone(project):
    project.write(
        "pyproject.toml",
        """
        [tool.pytest.ini_options]
        python_files = ["check_*.py"]
        testpaths = ["checks"]
        filterwarnings = ["error"]
        log_file = "run.log"
        addopts = "-x -n2 --lf --junitxml=report.xml --strict-config"
        """,
    )
    project.write(
        "checks/conftest.py", "import os\nos.environ['FACTOR'] = '2'\ncollect_ignore = ['check_no.py']"
    )
    project.module(
        "checks/check_yes.py", "import os\n", generator("a", "lambda x: x * int(os.environ['FACTOR'])")
    )
    for ignored in ("checks/check_no.py", "checks/test_no.py", "other/check_other.py"):
        project.module(ignored, generator("b"))
    assert project.parity("regen").status == 0
    assert list(project.pins()) == ["checks/pins/check_yes/a.npz"]
    assert not any((project.root / name).exists() for name in ("report.xml", "run.log", ".pytest_cache"))


@pytest.mark.parametrize(
    "file, settings",
    [
        ("pyproject.toml", "[tool.pytest.ini_options]\npythonpath = ['my lib']\ntestpaths = ['checks']\n"),
        ("pytest.ini", "[pytest]\npythonpath = 'my lib'\ntestpaths = checks\n"),
        ("setup.cfg", "[tool:pytest]\npythonpath = 'my lib'\ntestpaths = checks\n"),
    ],
)
def test_a_pyproject_with_crlf_reads_the_same(project, file, settings):
    project.write(file, settings)
    pyproject = project.root / "pyproject.toml"
    pyproject.write_text(pyproject.read_text() + "[dependency-groups]\nbig = ['absent']\n", newline="\r\n")
    project.write("my lib/model.py", MODEL)
    project.write("conftest.py", "import model\nmodel.is_ready = True")
    project.module("checks/test_a.py", "from model import is_ready\n", generator("a"))
    project.module("checks/test_b.py", "import absent\n", generator("b"))
    project.module("other/test_c.py", generator("c"))
    assert "1 not run, 1 missing." in project.parity("regen", "--check").text


@pytest.mark.parametrize("command", ["regen", "audit", "check"])
@pytest.mark.parametrize("encoding, cause", [("utf-8-sig", "byte order mark"), ("utf-16", "UTF-16")])
def test_a_pyproject_that_pytest_refuses_is_named_with_its_remedy(project, command, encoding, cause):
    (project.root / "pyproject.toml").write_text("[tool.parity]\n", encoding)
    project.module("test_a.py", generator("a"))
    ran = project.parity(command)
    assert ran.status == 2 and cause in ran.text and "Save it as UTF-8" in ran.text


def test_a_generator_in_a_module_that_a_test_imports_is_found(project):
    project.module("tests/cases.py", generator("logits"))
    project.write("tests/test_model.py", "from cases import logits\n" + TEST)
    assert "cases/logits" in project.parity("regen", "--check").text


@pytest.mark.parametrize("rot, cause", [("import old_model", "old_model"), ("def (", "SyntaxError")])
def test_such_a_module_cannot_rot_unseen(project, rot, cause):
    project.module("tests/cases.py", generator("logits"), rot)
    project.write("tests/test_model.py", "from cases import logits\n" + TEST)
    for names in ([], ["cases/logits"]):
        ran = project.parity("regen", *names)
        assert ran.status == 2 and cause in ran.text


def test_files_that_have_nothing_to_do_with_pins_are_not_run(project):
    project.write("fixtures/overwrite_goldens.py", COUNTED)
    project.write("tests/test_other.py", COUNTED)
    project.write("tests/test_broken.py", "import absent\nabsent.check()")
    project.module("fixtures/shared.py", generator("logits"))
    assert project.parity("regen").status == 0
    assert not list(project.root.rglob("*.imports"))


def test_other_generator_folders_are_a_setting_even_where_no_import_can_name_them(project):
    project.write("pyproject.toml", "[tool.parity]\ngenerators = ['json', 'v1.0 goldens']")
    assert "which is not a folder" in project.parity("regen").text
    project.module("json/a.py", generator("logits"))
    project.module("v1.0 goldens/nested/b.py", generator("logits"))
    assert project.parity("regen").status == 0
    assert list(project.pins()) == ["json/pins/a/logits.npz", "v1.0 goldens/nested/pins/b/logits.npz"]


@pytest.mark.parametrize("second", ["logits", "LOGITS"])
def test_two_generators_with_one_name_are_an_error_for_the_command_and_for_pytest(project, second):
    project.module("test_model.py", generator("logits"), generator(second), generator("other"), TEST)
    for ran, status in ((project.parity("regen"), 2), (project.pytest(), 1)):
        assert ran.status == status
        assert "Two generators have the name test_model/logits, at lines 4 and 8" in ran.text
    assert list(project.pins()) == ["pins/test_model/other.npz"]


def test_reloading_a_module_does_not_make_its_generators_rivals(project):
    project.module("fixtures/shared.py", generator("logits"))
    project.write("conftest.py", "import importlib, fixtures.shared\nimportlib.reload(fixtures.shared)")
    assert project.parity("regen").status == 0


@pytest.mark.parametrize("conftest", ["conftest.py", "checks/deep/conftest.py"])
def test_a_broken_conftest_is_shown_and_nothing_is_pruned(project, conftest):
    project.module("checks/deep/test_model.py", generator("logits"))
    project.parity("regen")
    project.write(conftest, "raise RuntimeError('no licence server')")
    ran = project.parity("regen", "--prune")
    assert ran.status == 2 and "no licence server" in ran.text
    assert len(project.pins()) == 1
