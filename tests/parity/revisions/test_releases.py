"""`at` with a requirement, installed by the real uv from a folder of tiny wheels."""

import numpy as np
import pytest

from param_decomp import parity
from param_decomp.parity.processes import packages
from tests.parity.profiles.setup.conftest import index  # noqa: F401
from tests.parity.profiles.setup.packages import OWN_TAG, install, publish

X = np.linspace(0.5, 2, 6, dtype="float32")
LIBRARY = "{}\ndef scale(x):\n    return x * FACTOR\ndef make():\n    return lambda x: scale(x)\n"


@pytest.fixture
def site(repository, index, tmp_path, monkeypatch):  # noqa: F811
    """The user has scaling 2.0 and a library that uses it. Release 1.0 needs a package that they lack."""
    site = tmp_path / "site-packages"
    install(site, "scaling", "2.0", files={"scaling.py": LIBRARY.format("FACTOR = 7.0")})
    install(site, "zoo", files={"zoo.py": "from scaling import scale"}, requires=["scaling"])
    old = {"scaling.py": LIBRARY.format("from factors import FACTOR")}
    publish(index, "scaling", "1.0", files=old, requires=["factors>=1", "absent; extra == 'more'"])
    publish(index, "factors", files={"factors.py": "FACTOR = 2.5"})
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(packages, "site_folders", lambda: [site])
    repository.write("lm.py", "import zoo\nloss = lambda x: zoo.scale(x)\ncall = lambda f, x: f(x)\n")
    return site


def test_the_project_and_its_libraries_run_under_the_release(repository, site):
    lm, old = repository.today("lm"), parity.at("scaling==1.0", "lm:loss")
    assert (lm.loss(1), old(1), parity.at("scaling==1.0", "scaling:make")()(1)) == (7, 2.5, 2.5)
    with pytest.raises(parity.Mismatch, match="scaling==1.0:scaling.py:3"):
        parity.assert_parity(lm.loss, old, X)
    with pytest.raises(parity.RevisionError, match="scaling.make.<locals>.<lambda>, which another release"):
        parity.at("scaling==1.0", "lm:call")(repository.today("scaling").make(), 1)


@pytest.mark.parametrize(
    "requirement, message",
    [
        ("jax==0.8.0", "parity check --profile jax==0.8.0"),
        ("fast==1.0", "compiled package"),
        pytest.param("scaling==1.5", "Cannot install scaling==1.5", marks=pytest.mark.sweep),
    ],
)
def test_a_release_that_cannot_be_had_is_named(site, requirement, message):
    install(site, "fast", "2.0", tag=f"{OWN_TAG}-linux_x86_64")
    with pytest.raises(parity.RevisionError, match=message):
        parity.at(requirement, "lm:loss")
