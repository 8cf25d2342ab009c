import importlib.util
import os
from pathlib import Path

import pytest
import torch

from tests.interpreter import patch_once_a_launch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    if importlib.util.find_spec("triton"):
        patch_once_a_launch()
os.environ["ATTNREWRITE_CACHE_DIR"] = str(Path(__file__).parents[1] / ".cache")
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_start():
    from attnrewrite import dispatch
    from attnrewrite.kernels import replay

    torch._dynamo.reset()
    dispatch.choices.clear()
    replay.scripts.clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cpp_builds(monkeypatch):
    """Or `tiled` would stand in for a kernel that fails to build, and pass its tests."""
    monkeypatch.setattr("attnrewrite.kernels.cpp.provider._warn", pytest.fail)
