import pytest

from attnrewrite.kernels.triton import passes


@pytest.fixture(autouse=True)
def no_prepared_launches():
    """Tests here patch what a launch is prepared from."""
    passes.prepare.cache_clear()
    yield
    passes.prepare.cache_clear()
