import pytest

from attnrewrite.kernels.cpp import build, run


@pytest.fixture
def forget():
    """Call it to be as in a new process."""

    def clear():
        for cached in (build._outcome, build._warn, run._formulas):
            cached.cache_clear()

    clear()
    yield clear
    clear()
