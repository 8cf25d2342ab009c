import gc
import importlib.util
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.interpreter import patch_once_a_launch, skip_unused_overflow_conditions

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    if importlib.util.find_spec("triton"):
        patch_once_a_launch()
        skip_unused_overflow_conditions()
os.environ["ATTNREWRITE_CACHE_DIR"] = str(Path(__file__).parents[1] / ".cache")
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


gc.set_threshold(50_000, 20, 100)  # by default, collecting torch's large heap takes a tenth of the time


def pytest_collection_modifyitems(items):
    gc.freeze()
    seen, thins = Counter(), not (torch.cuda.is_available() or os.environ.get("EXHAUSTIVE"))
    for item in items:
        if thins and (mark := item.get_closest_marker("thinned")) and "triton" in item.nodeid:
            (step,) = mark.args
            seen[item.function, step] += 1
            if (seen[item.function, step] - 1) % step:
                item.add_marker(pytest.mark.skip(reason="slow without a GPU; set EXHAUSTIVE=1"))
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def fresh_start():
    from attnrewrite.planning import dispatch
    from attnrewrite.runtime import faults
    from tests.helpers import forget_plans

    torch._dynamo.reset()
    forget_plans()
    dispatch.remembered.cache_clear()
    faults.warn.cache_clear()
    torch.manual_seed(0)
