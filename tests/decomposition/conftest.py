import jax
import pytest

from fixtures.compiling import unoptimized


@pytest.fixture(autouse=True)
def _compile_once_and_quickly():
    # Checks call functions at this precision, and a direct call at another would compile them again.
    with unoptimized(), jax.default_matmul_precision("highest"):
        yield
