import re

import pytest

from tests.parity.pins.project import Project, generator

MODEL = """
def model(x, bias):
    y = jnp.sin(x)
    return y + bias

@parity.pin(bias=[0, 1])
def biased(bias):
    return parity.Case(model, np.float32([1, 2]), np.float32([bias, bias]))
"""


def test_a_line_is_blind_until_some_pin_sees_it(tmp_path):
    project = Project(tmp_path)
    project.module("fixtures/models.py", MODEL)
    missing = project.parity("audit")
    assert missing.status == 2 and "not audited" in missing.text and "parity regen" in missing.text

    assert project.parity("regen").status == 0
    blind = project.parity("audit", "models/biased-0")
    assert blind.status == 1
    assert "BLIND  fixtures/models.py:6  a term is all zeros" in blind.text
    assert "seen   fixtures/models.py:5  sin: result scaled by 1e-0" in blind.text
    assert project.parity("audit").status == 0


def test_a_generator_that_skips_itself_is_not_audited_and_the_others_are(tmp_path):
    project = Project(tmp_path)
    project.module("fixtures/models.py", generator("absent"), generator("present", "lambda x: jnp.sin(x)"))
    assert project.parity("regen").status == 0
    skipping = generator("absent", "pytest.skip('it needs a GPU')")
    project.module("fixtures/models.py", skipping, generator("present", "lambda x: jnp.sin(x)"))
    try:
        ran = project.parity("audit")
    except pytest.skip.Exception:  # Left alone, it would skip this test.
        pytest.fail("The generator's skip ended the command.")
    assert ran.status == 0 and "models/absent: not audited\n  it needs a GPU" in ran.text
    assert "models/present: blind to 0 of 1 lines" in ran.text


def test_an_optimiser_is_audited_by_the_lines_of_optax(tmp_path):
    project = Project(tmp_path)
    step = "lambda w, g: optax.add_decayed_weights(0.5).update(g, (), w)[0]"
    zeros = "jnp.zeros(2), jnp.float32([1, 2])"
    project.module("fixtures/models.py", "import optax\n", generator("step", step, zeros))
    assert project.parity("regen").status == 0
    ran = project.parity("audit")
    assert ran.status == 1 and re.search(
        r"BLIND .*optax/transforms/_adding.py:\d+ +a term is all zeros", ran.text
    )


def test_a_project_without_pins_is_unusable(tmp_path):
    assert Project(tmp_path).parity("audit").status == 2
