import pytest

from attnrewrite.functional import common
from attnrewrite.kernels import PROVIDERS
from tests.helpers import TRITON_DEVICE, needs_triton


@pytest.fixture(params=["tiled", pytest.param("triton", marks=needs_triton)])
def kernel(request, monkeypatch):
    """Direct calls take it too."""
    monkeypatch.setattr(common, "choose", lambda *_: PROVIDERS[request.param])
    return request.param


@pytest.fixture
def device(kernel):
    return TRITON_DEVICE if kernel == "triton" else "cpu"
