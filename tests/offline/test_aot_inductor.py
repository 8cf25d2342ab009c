"""A rewritten program, compiled ahead of time."""

import pytest
import torch
from torch.export import Dim

import attnrewrite
from tests.helpers import INF, assert_within_contract, grid, padding, qkv, scores
from tests.offline.models import Wrapped


def layers(q, k, v, keep):
    """Sites with and without tensors and sizes in their formulas, and a scan."""
    i, j = grid(q, k)
    capped = (30 * torch.tanh(scores(q, k) / 30)).softmax(-1) @ v
    gated = torch.nn.functional.silu(scores(k, q)).masked_fill(~keep, 0) / q.size(2) @ v
    padded = scores(v, k).masked_fill(~keep & (i != j), -INF).softmax(-1) @ v
    return capped, gated, padded, (scores(q, v) / 64).tril() @ v


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_the_package_runs_at_other_lengths(device, dtype, tmp_path):
    def inputs(n):
        return *(x.to(device, dtype) for x in qkv(n, dim=32)), padding([n, 50], n).to(device)

    length = Dim("length", min=128, max=2048)
    program = torch.export.export(Wrapped(layers), inputs(300), dynamic_shapes=[(*[{2: length}] * 3, {3: length})])
    with attnrewrite.record() as report:
        program = attnrewrite.rewrite(program, options={"force": True, "strict": True})
    assert [site.rewritten for site in report.sites] == [True] * 4
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    package = torch._inductor.aoti_load_package(path)
    for args in map(inputs, (300, 517)):
        wide = [x.double() if x.is_floating_point() else x for x in args]
        assert_within_contract(package(*args), layers(*args), layers(*wide))
