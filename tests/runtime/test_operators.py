from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from attnrewrite.kernels import PROVIDERS
from attnrewrite.runtime.calls import Route, route_text
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import HEAD, KEY, QUERY, SCORE, const, load, size
from benchmarks.measure import peak_mib
from tests.helpers import INF, TRITON_DEVICE, compiled, grid, needs_triton, qkv, results, scores

MASK = al.and_(al.le(KEY, al.add(QUERY, size(0))), load(0, "bool", (KEY,)))
MASKED = AttentionSpec(al.mul(SCORE, const(0.25)), MASK)
FILLED = al.where(al.le(const(2), KEY), al.add(MASKED.score, load(1, "float", (HEAD, KEY))), const(-1e9))
BIASED = AttentionSpec(FILLED, MASK, dropout=0.25)  # for which Triton writes every statistic


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled", pytest.param("triton", marks=needs_triton)])
def test_opcheck(kernel):
    device, simple = TRITON_DEVICE if kernel == "triton" else "cpu", kernel == "sdpa"
    q, k, v, sink, bias = (
        x.to(device).requires_grad_()
        for x in (*qkv(5, 130, heads=2, kv_heads=1, batch=1), torch.randn(1, 2, 5), torch.randn(2, 130))
    )
    keep, spec = torch.arange(130, device=device) < 100, MASKED if simple else BIASED
    operands = Operands(q, k, v, None if simple else sink, [keep] if simple else [keep, bias], [125])
    seed = None if simple else torch.tensor([7], device=device)
    summaries = next(x for x in PROVIDERS if x.name == kernel).summarise(spec, operands)
    arguments = route_text(Route(spec, kernel, heads_last=True, with_lse=not simple)), *operands, summaries, seed
    assert set(torch.library.opcheck(torch.ops.attnrewrite.attention, arguments).values()) == {"SUCCESS"}


def test_bad_arguments():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="do not fit together"):
        torch.ops.attnrewrite.attention(route_text(Route(MASKED, "tiled")), q, k[:, :3], v, None, [], [], [], None)
    with pytest.raises(ValueError, match="unknown kernel 'fast'"):
        torch.ops.attnrewrite.attention(route_text(Route(MASKED, "fast")), q, k, v, None, [], [], [], None)


def causal(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v


def test_memory_of_the_tiled_kernel_is_linear():
    peaks = []
    for length in (4096, 8192):
        step = partial(results, compiled(causal, kernel="tiled"), qkv(length, heads=1, batch=1), train=True)
        step()
        peaks.append(peak_mib(step, "cpu"))
    assert peaks[1] < 2 * peaks[0] < 128  # one score matrix at the longer length is 256 MiB


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, "triton"])
def test_131072_tokens_train_in_6_gib(kernel):
    q, k, v, grad = (
        torch.randn(1, 16, 131072, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(4)
    )
    fn, kept = compiled(causal, kernel=kernel, compiler="inductor"), []

    def step():
        kept.append(out := fn(q, k, v))
        kept.extend(torch.autograd.grad(out, (q, k, v), grad))

    assert peak_mib(step, "cuda") < 6 * 1024
    last_rows = scores(q[:, :, -1:].float(), k.float()).softmax(-1) @ v.float()
    assert (kept[0][:, :, -1:] - last_rows).norm() < 2e-2 * last_rows.norm()
    assert all(x.isfinite().all() for x in kept)


@pytest.mark.gpu
def test_offsets_past_31_bits():
    storage = torch.zeros(2**31 + 2**24, device="cuda", dtype=torch.float16)
    q, k, v = (storage.as_strided((1, 1, 129, 16), (0, 0, 2**24, 1), 16 * n).normal_() for n in range(3))
    want = causal(q.float(), k.float(), v.float())
    assert (compiled(causal, kernel="triton")(q, k, v) - want).norm() < 2e-3 * want.norm()


@pytest.mark.parametrize(
    ("kernel", "dropout", "capturable"),
    [
        ("tiled", 0.0, True),
        ("tiled", 0.5, False),
        ("csr", 0.0, False),
        pytest.param("triton", 0.5, True, marks=needs_triton),
    ],
)
def test_routes_that_read_on_the_host_are_kept_out_of_captured_graphs(kernel, dropout, capturable):
    def fn(q, k, v, keep):
        return torch.dropout(scores(q, k).masked_fill(~keep, -INF).softmax(-1), dropout, True) @ v

    def note(graph, _):
        operators.extend(x.target for x in graph.graph.nodes if "attnrewrite.attention" in str(x.target))
        return make_boxed_func(graph.forward)

    operators, device = [], TRITON_DEVICE if kernel == "triton" else "cpu"
    args = [x.to(device) for x in (*qkv(), torch.rand(24, 24) < 0.5)]
    results(compiled(fn, kernel=kernel, compiler=aot_autograd(fw_compiler=note)), args, train=True)
    assert [torch.Tag.cudagraph_unsafe in x.tags for x in operators] == [not capturable] * 2
