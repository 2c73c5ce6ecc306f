import jax
import pytest


@pytest.fixture(autouse=True)
def _one_precision():
    # Checks call functions at this precision, and a direct call at another would compile them again.
    with jax.default_matmul_precision("highest"):
        yield
