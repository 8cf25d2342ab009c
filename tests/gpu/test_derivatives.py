"""The kernels for tangents at sizes with full tiles, for each way to skip them."""

import pytest
import torch

from tests.derivatives import ways
from tests.derivatives.test_direct_calls import attend
from tests.derivatives.test_kernels import FEATURES, check_double_backward, everything
from tests.gpu.watching import expecting, poison_free_memory
from tests.helpers import check, check_fused, padding, qkv, scores
from tests.kernels.cases import masked_by, near

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32


def tokens(n, dim, **shape):
    q, k, v = qkv(n, dim=dim, **shape)
    return q * (16 / dim) ** 0.5, k, v


SITES = {
    "causal, with TMA": lambda: (masked_by(lambda i, j: j <= i), tokens(3000, 128), BRAIN),
    "filled padding": lambda: (
        masked_by(lambda i, j, keep: keep, -3e4),
        (*tokens(700, 128), padding([450, 0], 700)),
        HALF,
    ),
    "a window on an image": lambda: (masked_by(near((32, 32), (3, 3))), tokens(1024, 64), BRAIN),
    "everything": lambda: (
        everything,
        (*tokens(300, 40, kv_heads=2), torch.randn(4, 300, 300), torch.randn(300), torch.randn(4)),
        BRAIN,
    ),
    "packed": lambda: (*FEATURES["packed"](), HALF),
    "a large common part": lambda: (*FEATURES["a large common part"](), SINGLE),
}


@pytest.mark.parametrize("name", SITES)
def test_double_backward(name):
    fn, args, dtype = SITES[name]()
    poison_free_memory()
    with expecting({"tangents"}):
        check_double_backward(fn, [x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in args], "triton")


def test_inductor_compiles_a_tangent():
    def fn(q, k, v):
        return scores(q, k).softmax(-1) @ v

    args = [x.to("cuda", BRAIN) for x in tokens(1024, 128)]
    with expecting({"tangents"}):
        check_fused(ways.tangent(fn), *args, kernel="triton", compiler="inductor", train=False)


def test_a_double_backward_repeats_the_dropout(monkeypatch):
    def dropped(q, k, v):
        torch.manual_seed(1)
        return attend(q, k, v, dropout_p=0.5)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    q, k, v = (x.to("cuda", BRAIN) for x in tokens(200, 64, m=64))
    factors = 2 * (dropped(q, k, torch.eye(64, device="cuda", dtype=BRAIN).expand_as(v)) != 0)
    plain = ways.gradients_with_a_graph(lambda q, k, v: scores(q, k).softmax(-1) * factors @ v)
    check(plain, q, k, v, rewritten=ways.gradients_with_a_graph(dropped))


def test_gradients_of_samples_in_a_direct_call():
    plain = masked_by(lambda i, j: j <= i)
    ours = ways.gradients_of_two_samples(lambda *x: attend(*x, causal=True))
    args = [x.to("cuda", BRAIN) for x in tokens(300, 64)]
    check(ways.gradients_of_two_samples(plain), *args, rewritten=ours, train=False)
