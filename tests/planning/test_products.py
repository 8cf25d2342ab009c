"""Whether further products are computed or stored on a GPU, decided without one."""

import pytest
import torch

import attnrewrite
from attnrewrite.kernels import Target
from tests.helpers import compiled
from tests.patterns import products
from tests.patterns.products import CASES, computed
from tests.planning.test_planner import AMPERE, HOPPER, hardware  # noqa: F401, the last is a fixture


@pytest.mark.parametrize(
    ("name", "length", "dim", "dtype", "train", "target", "count"),
    [
        ("conformer", 1500, 64, torch.bfloat16, False, HOPPER, 1),
        ("conformer", 1500, 64, torch.bfloat16, True, HOPPER, 1),
        ("in_sdpa", 1000, 64, torch.bfloat16, False, HOPPER, 1),
        ("in_sdpa", 1000, 64, torch.bfloat16, True, HOPPER, 1),
        ("conformer", 1500, 128, torch.bfloat16, True, HOPPER, 0),
        ("disentangled", 1024, 64, torch.bfloat16, False, HOPPER, 2),
        ("disentangled", 512, 64, torch.bfloat16, True, HOPPER, 2),
        ("shaw", 1500, 128, torch.bfloat16, True, HOPPER, 1),
        ("conformer", 256, 64, torch.bfloat16, True, HOPPER, 1),
        ("grouped", 4096, 64, torch.bfloat16, True, HOPPER, 1),
        ("conformer", 1500, 64, torch.float32, False, HOPPER, 0),
        ("conformer", 1500, 64, torch.bfloat16, False, AMPERE, 0),
        ("conformer", 4096, 64, torch.bfloat16, False, AMPERE, 1),
    ],
)
def test_the_form_follows_time_and_memory(name, length, dim, dtype, train, target, count, monkeypatch):
    monkeypatch.setattr(Target, "of", lambda *_: target)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # which does not know the device "meta"
    for setting, value in {"BATCH": 8, "HEADS": 8, "DIM": dim}.items():
        monkeypatch.setattr(products, setting, value)
    with torch.device("meta"):
        fn, args = CASES[name][0](length)
        args = [x.to(dtype).requires_grad_(train) if x.is_floating_point() else x[:1] for x in args]
    with attnrewrite.record() as report:
        compiled(fn, force=False)(*args)
    (site,) = report.sites
    assert site.rewritten and computed(site) == count, site.reason
    assert ("remains in memory" in site.reason) == ("are stored" in site.reason) == (not count)
