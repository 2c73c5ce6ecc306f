"""`parity regen` in miniature projects."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.parity.pins.project import Project, generator


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_the_whole_life_of_a_rewrite(project):
    old = "import jax\nforward = lambda p, x: jax.lax.scan(lambda h, w: (h * w + 1, None), x, p['w'])[0]\n"
    new = "def forward(p, x):\n    for w in p['w']:\n        x = x * w + {}\n    return x\n"
    project.write("old.py", old)
    project.write("new.py", new.format(1))
    args = "{'w': jnp.linspace(0.1, 1, 6).reshape(2, 3)}, jnp.array([0.3, 0.7, 1.1])"
    shared = project.module("fixtures/model.py", "import old\n", generator("logits", "old.forward", args))
    test = "import new\ndef test_new():\n    logits.check(new.forward)\n"
    project.module("tests/test_new.py", "from fixtures.model import logits\n", test)

    assert "run `parity regen model/logits`" in project.pytest().text
    assert project.parity("regen", "--check").status == 1 and not project.pins()
    assert project.parity("regen").status == 0
    assert project.pytest().status == 0
    assert project.parity("regen", "--check").text == "1 current.\n"

    (project.root / "old.py").unlink()
    rotten = project.parity("regen", "--check")
    assert rotten.status == 2 and "No module named 'old'" in rotten.text

    shared.unlink()
    shutil.move(project.root / "fixtures/pins/model/logits.npz", project.root / "tests")
    project.module("tests/test_new.py", "logits = parity.frozen('tests/logits.npz')\n", test)
    assert project.parity("regen", "--prune").status == 0
    assert project.pytest(folder="tests").status == 0
    project.write("new.py", new.format(1.001))
    assert "Mismatch" in project.pytest().text


def test_a_moved_pin_is_listed_and_kept_until_it_is_accepted_by_name(project):
    project.module("fixtures/m.py", generator("a"), generator("b"))
    project.parity("regen")
    before = project.pins()
    project.module("fixtures/m.py", generator("a", "lambda x: x"), generator("b", "lambda x: x"))
    for flags in ([], ["--check"], ["--force"]):
        ran = project.parity("regen", *flags)
        assert (ran.status, project.pins()) == (1, before)
        assert "m/a: outputs changed" in ran.text and "--accept" in ran.text
    assert project.parity("regen", "m/a", "--accept").status == 0
    assert "1 current, 1 moved." in project.parity("regen").text


@pytest.mark.parametrize(
    "names, selected",
    [
        (["m/a"], ["m/a"]),
        (["m/ab"], ["m/ab-1", "m/ab-2"]),
        (["m/ab-2", "n"], ["m/ab-2", "n/a"]),
        (["*/a"], ["m/a", "n/a"]),
        (["m/a*"], ["m/a", "m/ab-1", "m/ab-2"]),
    ],
)
def test_names_and_globs_select_pins(project, names, selected):
    project.module(
        "fixtures/m.py", generator("a"), "@parity.pin(n=[1, 2])\ndef ab(n): return parity.Case(abs, n)"
    )
    project.module("fixtures/n.py", generator("a"))
    lines = project.parity("regen", "--check", *names).text.splitlines()
    assert [line.split()[1].rstrip(":") for line in lines if line.startswith("missing")] == selected


def test_a_name_that_two_folders_share_is_accepted_only_by_path(project):
    def define(reference):
        for folder in "ab":
            project.module(f"fixtures/{folder}/m.py", generator("y", reference, "np.arange(3)"))

    define("lambda x: x")
    project.parity("regen")
    define("lambda x: -x")
    ran = project.parity("regen", "m/y", "--accept")
    assert ran.status == 2 and "fixtures/a/pins/m/y.npz and fixtures/b/pins/m/y.npz" in ran.text
    assert "1 replaced." in project.parity("regen", "a/pins/m/y.npz", "--accept", folder="fixtures").text
    assert "1 moved." in project.parity("regen", "fixtures/b/m.py").text


def test_unusable_requests_exit_with_2(project):
    assert project.parity("regen").status == 0
    nothing = project.parity("regen", "--check")
    assert nothing.status == 2 and "No generator was found" in nothing.text
    project.module("fixtures/m.py", generator("logits"))
    typo = project.parity("regen", "m/logit")
    assert typo.status == 2 and "Did you mean 'm/logits'" in typo.text
    assert project.parity("regen", "--check", "--accept").status == 2
    assert not project.pins()


@pytest.mark.parametrize(
    "failure", ["raise RuntimeError('\\x1b[2J')", "raise SystemExit(0)", "pytest.fail('no')"]
)
def test_one_failing_generator_leaves_the_others_work_and_shows_only_the_users_frames(project, failure):
    project.module("fixtures/m.py", generator("a"), f"@parity.pin\ndef b():\n    {failure}\n", generator("c"))
    ran = project.parity("regen")
    assert ran.status == 2
    assert list(project.pins()) == ["fixtures/pins/m/a.npz", "fixtures/pins/m/c.npz"]
    assert 'm.py", line 9, in b' in ran.text and ran.text.count("File ") == 1
    assert "fixtures/m.py:7" in ran.text and "\x1b" not in ran.text


def test_a_damaged_pin_is_replaced_only_with_accept(project):
    project.module("fixtures/m.py", generator("a"))
    file = project.write("fixtures/pins/m/a.npz", "version https://git-lfs.github.com/spec/v1")
    ran = project.parity("regen")
    assert ran.status == 2 and "git lfs pull" in ran.text and file.read_text().startswith("version")
    assert project.parity("regen", "--accept").status == 0
    assert project.parity("regen", "--check").status == 0


class TestOptionalDependencies:
    SETTINGS = """
        [project]
        name = "mine"
        dependencies = ["always-needed"]
        optional-dependencies.big = ["Absent.Library>=2", "mine[other]", "always_needed", "json"]
    """

    def check_with(self, project, source):
        project.write("pyproject.toml", self.SETTINGS)
        project.module("fixtures/fine.py", generator("a"))
        project.module("fixtures/m.py", generator("b"))
        project.parity("regen")
        project.module("fixtures/m.py", source)
        return project.parity("regen", "--check")

    @pytest.mark.parametrize(
        "source",
        [
            "import absent_library.nn\n" + generator("b"),
            "@parity.pin\ndef b():\n    import absent_library",
            "@parity.pin\ndef b():\n    pytest.importorskip('absent_library')",
            generator("b", args="1, expected=lambda: __import__('absent_library')"),
        ],
    )
    def test_a_generator_whose_extra_is_absent_is_not_run_and_never_current(self, project, source):
        ran = self.check_with(project, source)
        assert ran.status == 0 and "absent_library" in ran.text
        assert "1 not run" in ran.text and "1 current" in ran.text and "orphan" not in ran.text
        assert project.parity("regen", "m/b").status == 2

    @pytest.mark.parametrize("module", ["mine", "old_model", "always_needed", "json.gone"])
    def test_any_other_missing_module_is_a_failure(self, project, module):
        ran = self.check_with(project, f"@parity.pin\ndef b():\n    import {module}")
        assert ran.status == 2 and f"No module named '{module}'" in ran.text


class TestOrphans:
    TESTS = """
        @pytest.mark.skip
        def test_skipped(): skipped.check(abs)
        def test_deselected(): deselected.check(abs)
    """

    @pytest.fixture
    def orphan(self, project):
        project.write("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '-k \"not deselected\"'")
        kept = generator("skipped"), generator("deselected"), self.TESTS
        project.module("tests/test_m.py", generator("gone"), *kept)
        project.parity("regen")
        project.module("tests/test_m.py", *kept)
        return project.root / "tests/pins/test_m/gone.npz"

    def test_only_the_orphan_is_listed_and_only_prune_removes_it(self, project, orphan):
        ran = project.parity("regen")
        assert "test_m/gone" in ran.text and "skipped" not in ran.text and "deselected" not in ran.text
        assert project.parity("regen", "test_m/skipped", "--prune").status == 0 and orphan.exists()
        assert project.parity("regen", "--prune").status == 0
        assert not orphan.exists() and len(project.pins()) == 2

    def test_prune_keeps_a_pin_that_is_frozen_where_it_lies(self, project, orphan):
        project.module("tests/test_new.py", "def test_it(): parity.frozen('tests/pins/test_m/gone.npz')")
        assert "test_new.py names it" in project.parity("regen", "--prune").text and orphan.exists()

    def test_the_pins_of_a_deleted_module_go_with_their_folder(self, project, orphan):
        (project.root / "tests/test_m.py").unlink()
        assert "3 pruned" in project.parity("regen", "--prune").text
        assert not (project.root / "tests/pins").exists()

    def test_prune_removes_nothing_but_pins_in_their_own_folders(self, project, orphan, tmp_path_factory):
        outside = tmp_path_factory.mktemp("outside")
        kept = [
            project.write("tests/pins/test_m/notes.txt", "x"),
            project.write("tests/pins/test_m/my.npz", "x"),
        ]
        kept += [shutil.copy(orphan, place) for place in (outside, project.root / "tests")]
        (project.root / "tests/pins/linked").symlink_to(outside)
        assert "1 pruned" in project.parity("regen", "--prune").text
        assert all(map(os.path.exists, kept))

    @pytest.mark.parametrize("broken", ["fixtures/other.py", "tests/test_other.py"])
    def test_prune_removes_nothing_when_a_generator_module_failed_to_import(self, project, orphan, broken):
        project.module(broken, generator("a"), "def (")
        ran = project.parity("regen", "--prune")
        assert ran.status == 2 and "SyntaxError" in ran.text and orphan.exists()

    def test_the_pin_of_a_module_that_was_not_imported_is_no_orphan(self, project, orphan):
        project.write("conftest.py", "collect_ignore = ['tests/test_m.py']")
        assert "3 not run" in project.parity("regen", "--prune").text
        assert len(project.pins()) == 3


def start(project, *args, **variables):
    command = [sys.executable, "-m", "param_decomp.parity", "regen", *args]
    return subprocess.Popen(command, cwd=project.root, env=os.environ | variables, stdout=subprocess.DEVNULL)


MANY = """
    @parity.pin(n=range(200))
    def many(n):
        return parity.Case(np.sqrt, np.arange(500.0) + n, rtol=1e-9, atol=0)
"""


@pytest.mark.sweep
@pytest.mark.slow
def test_200_pins_written_by_four_processes_at_once_equal_a_serial_run(project):
    project.module("fixtures/m.py", MANY)
    assert start(project).wait() == 0
    serial = project.pins()
    shutil.rmtree(project.root / "fixtures/pins")
    writers = [start(project, "--force") for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    assert len(serial) == len(os.listdir(project.root / "fixtures/pins/m")) == 200
    assert project.pins() == serial


@pytest.mark.slow
def test_an_equinox_initialiser_recorded_natively_is_current_without_fma(project):
    model = "eqx.nn.Embedding(64, 64, key=jax.random.key(0))"
    stored = generator("stored", "lambda m, i: jnp.tanh(m(i))", f"{model}, jnp.array(3)")
    summarised = stored.replace("stored", "summarised").replace("(3)", "(3), store_inputs=False")
    project.module("fixtures/m.py", "import equinox as eqx\n", stored, summarised)
    assert start(project).wait() == 0
    before = project.pins()
    assert start(project, "--check", XLA_FLAGS="--xla_cpu_max_isa=AVX").wait() == 0
    assert project.pins() == before


@pytest.mark.slow
def test_a_conftest_can_configure_jax_before_the_command_imports_it(project):
    project.write(
        "conftest.py", "import os, sys\nassert 'jax' not in sys.modules\nos.environ['JAX_ENABLE_X64'] = '1'"
    )
    project.module("fixtures/m.py", generator("wide", args="jnp.ones(2)"))
    assert start(project).wait() == 0
    assert "output  float64[2]" in project.parity("show", "fixtures/pins/m/wide.npz").text
