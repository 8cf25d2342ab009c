import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from attnrewrite.kernels import TILED
from tests.helpers import check_fused, compiled, qkv, scores


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def checkpointed(q, k, v):
    return checkpoint(plain, q, k, v, use_reentrant=False)


@pytest.mark.parametrize("fn", [plain, checkpointed])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_kernel_is_caught_with_its_line(fn, dtype, monkeypatch):
    args = [x.to(dtype) for x in qkv()]
    check_fused(fn, *args, verify=True, kernel="tiled")
    forward = TILED.forward
    monkeypatch.setattr(TILED, "forward", lambda call, out, stats: (forward(call, out, stats), out.mul_(1.1)))
    torch._dynamo.reset()
    with pytest.raises(RuntimeError, match=f"test_verify.py:{plain.__code__.co_firstlineno + 1} differs"):
        compiled(fn, verify=True, kernel="tiled")(*args)


def test_an_imprecise_original_is_no_mismatch():
    q, k, v = qkv()
    check_fused(plain, (q + 12).bfloat16(), (k * 0.1 + 12).bfloat16(), v.bfloat16(), verify=True, train=False)


def test_it_leaves_no_trace():
    def f(q, k, v, calls):
        calls += 1
        return F.dropout(scores(q, k).softmax(-1), 0.5) @ v + torch.rand(16)

    args, outputs = qkv(), []
    for verify in (False, True):
        torch.manual_seed(0)
        outputs.append(compiled(f, verify=verify)(*args, calls := torch.zeros(())))
        assert calls == 1
    assert torch.equal(*outputs)
