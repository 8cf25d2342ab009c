"""The check of a first run on the real kernels, under a release of Triton that we pretend not to know."""

import pytest
import torch

from attnrewrite import functional
from attnrewrite.runtime.first_run import trials
from tests.helpers import INF, check_fused, grid, planting, qkv, results

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


@pytest.fixture(autouse=True)
def unknown_release(monkeypatch):
    monkeypatch.setattr(trials, "PROVEN", {"sm_90": {(0, 0)}})
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")


@pytest.fixture
def told(caplog):
    """Gives how many kernels have passed. No check may have failed to tell."""

    def count():
        assert "unchecked" not in caplog.text
        return caplog.text.count("agrees with the plain formula")

    caplog.set_level("INFO", "attnrewrite")
    return count


def causal(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT / 8).masked_fill(j > i, -INF).softmax(-1) @ v


def operands(dtype=torch.bfloat16):
    return [x.to("cuda", dtype) for x in qkv(1500, dim=64)]


@pytest.mark.parametrize(
    ("which", "spoil"),
    [("forward", lambda x: x[0][:, :, -4:].zero_()), ("backward", lambda x: x[1].mul_(1.25))],
    ids=["last rows", "gradient of the keys"],
)
def test_a_wrong_kernel_gives_way(which, spoil):
    with planting(which, spoil), pytest.warns(UserWarning, match="differs from the plain formula"):
        site = check_fused(causal, *operands(), kernel="triton", compiler="inductor", strict=False)
    assert site.kernel == "tiled"


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_passes(precision, told, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    results(lambda *x: functional.attention(*(y.transpose(1, 2) for y in x)), operands(torch.float32), True)
    assert told() == 2


def test_dropout_passes(told):
    results(lambda *x: functional.attention(*(y.transpose(1, 2) for y in x), dropout_p=0.2), operands(), True)
    assert told() >= 2


def test_a_capture_is_not_checked_but_the_next_call_is(told, caplog):
    args = [torch.zeros_like(x.transpose(1, 2)) for x in operands()]
    functional.attention(*args, causal=True)
    caplog.clear()
    for x in args:
        x.normal_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = functional.attention(*args, causal=True)
    assert told() == 0
    graph.replay()
    assert torch.equal(out, functional.attention(*args, causal=True)) and told() == 1
