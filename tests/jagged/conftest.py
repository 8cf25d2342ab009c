import pytest

from tests.helpers import TRITON_DEVICE, needs_triton


@pytest.fixture(params=["cpp", "tiled", pytest.param("triton", marks=needs_triton)])
def kernel(request, monkeypatch):
    """Direct calls take it too."""
    monkeypatch.setenv("ATTNREWRITE_KERNEL", request.param)
    return request.param


@pytest.fixture
def device(kernel):
    return TRITON_DEVICE if kernel == "triton" else "cpu"
