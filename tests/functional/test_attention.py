"""`functional.attention` against plain code, on each kernel."""

from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, or_masks

from attnrewrite.functional import attention, mask_mods, steps
from benchmarks.measure import peak_mib
from tests.doubles import device_for, kernels
from tests.helpers import INF, TRITON_DEVICE, assert_within_contract, needs_triton, results

OURS = pytest.mark.parametrize(
    ("kernel", "device"),
    [
        ("cpp", "cpu"),
        ("tiled", "cpu"),
        pytest.param("triton", TRITON_DEVICE, marks=[needs_triton] + [pytest.mark.gpu] * (TRITON_DEVICE == "cuda")),
    ],
)


def one_sequence(b, q, k, v, causal=False, window=(None, None), align="bottom_right", mask_mod=None, scale=None):
    i, j = torch.arange(len(q), device=q.device)[:, None], torch.arange(len(k), device=q.device)
    distance = j - i - (len(k) - len(q) if align == "bottom_right" else 0)
    left, right = (INF if n in (None, -1) else n for n in window)
    keep = (distance >= -left) & (distance <= (0 if causal else right))
    if mask_mod:
        keep = keep & mask_mod(i.new_tensor(b), torch.arange(q.size(1), device=q.device).view(-1, 1, 1), i, j)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    s, some = torch.einsum("ihd,jhd->hij", q, k) * (scale or q.size(2) ** -0.5), keep.any(-1, keepdim=True)
    s = s.masked_fill(~keep & some, -INF)
    lse = s.float().logsumexp(-1, keepdim=True) if s.dtype.itemsize < 4 else s.logsumexp(-1, keepdim=True)
    return torch.einsum("hij,jhd->ihd", s.softmax(-1) * some, v), lse.masked_fill(~some, -INF)[..., 0].T


def plain(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, return_lse=False, max_seqlen_q=0, max_seqlen_k=0, **mask):
    if cu_seqlens_q is None:
        out, lse = map(
            torch.stack,
            zip(*(one_sequence(b, *x, **mask) for b, x in enumerate(zip(q, k, v, strict=True))), strict=True),
        )
    else:
        out = q.new_zeros(*q.shape[:2], v.size(2))
        lse = torch.full(q.shape[:2], -INF, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
        spans = (pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k))
        for b, ((s, t), (m, n)) in enumerate(zip(*spans, strict=True)):
            out[s:t], lse[s:t] = one_sequence(b, q[s:t], k[m:n], v[m:n], **mask)
    return (out, lse) if return_lse else out


def tensors(*tokens, heads=2, kv_heads=2, dim=16, value_dim=16, dtype=torch.float32, device="cpu"):
    """`tokens` are the leading sizes of the queries, and then of the keys."""
    shapes = (*tokens[0], heads, dim), (*tokens[-1], kv_heads, dim), (*tokens[-1], kv_heads, value_dim)
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def compare(args, wrap=lambda fn: fn, **options):
    got, reference = results(wrap(partial(attention, **options)), args, True), partial(plain, **options)
    eager = results(reference, args, True)
    assert_within_contract(got, eager, results(reference, args, True, torch.float64))
    assert got[0].is_contiguous() and all(x.isfinite().equal(y.isfinite()) for x, y in zip(got, eager, strict=True))
    return got


def offsets(lengths, device="cpu", start=0, dtype=torch.int32):
    return torch.tensor([*accumulate(lengths, initial=start)], dtype=dtype, device=device)


def call_of(name, dtype, device):
    lengths, options = CALLS[name]
    shape = {"heads": 4, "dim": 24, "value_dim": 8} if "grouped" in name else {}
    if isinstance(lengths[0], int):
        return tensors(*((2, n) for n in lengths), dtype=dtype, device=device, **shape), options
    gap = 5 if "gaps" in name else 0
    for side, own in zip("qk", lengths, strict=False):
        options = options | {f"cu_seqlens_{side}": offsets(own, device, gap), f"max_seqlen_{side}": max(own)}
    return tensors(*([sum(x) + 3 * gap] for x in lengths), dtype=dtype, device=device, **shape), options


UNEQUAL = [70, 0, 3, 20, 9], [20, 5, 0, 70, 9]
CALLS = {
    "dense": ((20, 70), {"scale": 0.3}),
    "causal": ((70, 70), {"causal": True}),
    "bottom right": ((20, 70), {"causal": True}),
    "bottom right, rows without keys": ((70, 20), {"causal": True}),
    "top left": ((20, 70), {"causal": True, "align": "top_left"}),
    "top left window, rows without keys": ((70, 20), {"window": (4, 2), "align": "top_left"}),
    "grouped window": ((40, 70), {"window": (9, -1)}),
    "one query": ((1, 70), {"causal": True, "window": (9, 9)}),
    "packed": (([70, 0, 1, 30],), {}),
    "packed causal, grouped, with gaps": (([70, 0, 1, 30],), {"causal": True}),
    "packed bottom right": (UNEQUAL, {"causal": True}),
    "packed window with gaps": (UNEQUAL, {"window": (6, 2)}),
    "packed single queries, grouped": (([1, 0, 1], [30, 4, 70]), {"causal": True}),
    "packed top left": (UNEQUAL, {"causal": True, "align": "top_left"}),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_planners_choice(name, device):
    args, options = call_of(name, torch.float32 if device == "cpu" else torch.bfloat16, device)
    compare(args, **options)


@OURS
@pytest.mark.parametrize("name", CALLS)
def test_logsumexp_and_its_gradient(name, kernel, device, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    args, options = call_of(name, torch.float32, device)
    assert not compare(args, return_lse=True, **options)[1].isposinf().any()


@kernels(["flash", "flash_attn_2", "flash_attn_3", "flash_attn_4", "npu", "math", "sdpa"], real=["efficient"])
@pytest.mark.parametrize("name", CALLS)
def test_libraries(name, kernel, real, monkeypatch):
    args, options = call_of(name, torch.float16, device_for(kernel, real, monkeypatch))
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    if not real:
        monkeypatch.setattr("attnrewrite.kernels.sdpa.gpu.Flash.runs_on", lambda self, device: False)
    if "packed" in name and kernel != "npu" and ("top left" in name or not kernel.startswith("flash")):
        with pytest.raises(RuntimeError, match=r"ATTNREWRITE_KERNEL can run it .*(padded|bottom right)"):
            attention(*args, **options)
    else:
        compare(args, **options)


@pytest.mark.parametrize("ends", [[0, 9, 5, 20], [0, 5, 21], [-1, 5, 9], [0, 11, 20]], ids=str)
@kernels(["flash_attn_2", "npu"])
def test_invalid_offsets_never_reach_a_library(ends, kernel, real, monkeypatch):
    check_invalid(ends, kernel, device_for(kernel, real, monkeypatch), monkeypatch)


@OURS
def test_a_sequence_beyond_the_maximum_is_invalid(kernel, device, monkeypatch):
    check_invalid([0, 11, 20], kernel, device, monkeypatch)


def check_invalid(ends, kernel, device, monkeypatch):
    if device == "cuda":
        pytest.skip("a GPU needs a process for each case, as in tests/gpu/test_invalid_offsets.py")
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    call = partial(attention, cu_seqlens_q=torch.tensor(ends, device=device), max_seqlen_q=10)
    args = tensors([20], dtype=torch.float16, device=device)
    with pytest.raises(RuntimeError if "flash" in kernel else ValueError, match=r"offsets|maximum length is 10"):
        call(*args)


def test_no_tokens():
    got = compare(tensors([5], [0]), cu_seqlens_q=offsets([5]), cu_seqlens_k=offsets([0]), return_lse=True)
    assert not got[0].any()


def mask_mods_on(device):
    ids, ends = (
        (torch.arange(140, device=device) // 30).view(2, 70).to(torch.uint8),
        torch.tensor([70, 31], device=device),
    )
    table, two = torch.randn(4, 70, device=device).bfloat16(), torch.tensor(2, device=device)

    def in_place(b, h, i, j):
        keep = j <= i
        keep &= ~(j == 5)
        return keep

    return {
        "documents": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j < ends[b]) & (ids[b, j] != 257),
        "builtin abs": lambda b, h, i, j: abs(i - j) <= 3 * h + two,
        "chunks": lambda b, h, i, j: torch.where(i < 9, j % 2 == 0, (i // 16).clamp(min=1, max=3) >= j // 16),
        "negative index, floats": lambda b, h, i, j: table[h, j - i] > 0.3,
        "combined": and_masks(in_place, or_masks(lambda b, h, i, j: 60 - i > j, lambda b, h, i, j: h == 1)),
        "where as a method": lambda b, h, i, j: (j <= i).where(i < 3, j > 4) ^ (i.where(i < 9, j * 0 + 5) >= j),
        "hash in 32 bits": lambda b, h, i, j: (i.int() * 1103515245 + j.int() * 12345) % 7 < 3,
        "stored: hash in 64 bits": lambda b, h, i, j: (i * 6364136223846793005 + j * 1442695040888963407) % 7 < 3,
        "stored: keywords": lambda b, h, i, j: torch.lt(other=i, input=j),
        "stored: rows of a table": lambda b, h, i, j: (table.T[i] - table.T[j]).abs().max(-1).values < 2,
        "nothing": lambda b, h, i, j: i < 0,
        "stored: sine": lambda b, h, i, j: (i * 3 + j).float().sin() > 0,
        "stored: division by data": lambda b, h, i, j: i // (ends[b] // 8) >= j // 9,
    }


@OURS
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", mask_mods_on("cpu"))
@pytest.mark.thinned(3)
def test_mask_mod(name, packed, kernel, device, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    if not name.startswith("stored"):
        monkeypatch.setattr(mask_mods, "stored", None)
    packing = {"cu_seqlens_q": offsets([70, 25], device), "max_seqlen_q": 70, "window": (50, None)} if packed else {}
    compare(tensors([95] if packed else [2, 70], device=device), mask_mod=mask_mods_on(device)[name], **packing)


@pytest.mark.parametrize("name", mask_mods_on("cpu"))
def test_mask_mod_compiles_as_one_graph(name):
    wrap = partial(torch.compile, backend="aot_eager", fullgraph=True)
    compare(tensors([2, 70]), wrap, mask_mod=mask_mods_on("cpu")[name], return_lse=True)


def test_a_step_that_dynamo_hides_costs_a_graph_break_and_no_stored_mask(monkeypatch):
    monkeypatch.setattr(mask_mods, "stored", None)
    compare(tensors([2, 70]), partial(torch.compile, backend="aot_eager"), mask_mod=mask_mods_on("cpu")["builtin abs"])


def test_a_graph_break_in_a_mask_mod():
    reach = torch.tensor(3)

    def mask_mod(b, h, i, j):
        distance = i - j
        torch._dynamo.graph_break()
        return (distance >= 0) & (distance < int(reach))

    compare(tensors([2, 9]), partial(torch.compile, backend="aot_eager"), mask_mod=mask_mod)


def test_numbers_that_change_between_compiled_calls():
    def layer(q, k, v, level, left, ends, fn=attention):
        packed = fn(q[0], k[0], v[0], cu_seqlens_q=ends, window=(left, 0))
        return fn(q, k, v, mask_mod=lambda b, h, i, j: table[j] < level) + packed

    table, args = torch.rand(20), tensors([2, 20])
    rewritten = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for left in range(2, 13):
        settings = [0.5, 0.7][left % 2], left, offsets([15, 5])
        torch.testing.assert_close(rewritten(*args, *settings), layer(*args, *settings, fn=plain))


def test_mask_mod_reads_its_closure_in_every_call():
    args, ids, specs = tensors([2, 30]), torch.arange(30) // 7, set()
    for reach in range(3, 8):
        ids[reach * 4] += 1
        compare(args, mask_mod=lambda b, h, i, j: (ids[i] == ids[j]) | (j < reach))  # noqa: B023
        specs.add(steps.formula_of.cache_info().misses)
    assert len(specs) <= 2


def test_chained_indices_and_padded_places():
    ids, ends = torch.arange(50) // 7, offsets([40, 10], dtype=torch.int64)
    packed = {"cu_seqlens_q": ends, "max_seqlen_q": 40}
    compare(tensors([50]), mask_mod=lambda b, h, i, j: ids[ends[b] + i] == ids[ends[b] + j], **packed)
    packed["cu_seqlens_q"] = ends = offsets([40, 10, 0], dtype=torch.int64)
    compare(tensors([50]), mask_mod=lambda b, h, i, j: ids[ends[b] + i] ^ ids[ends[b] + j] == 0, **packed)
    args, keep = tensors([2, 9]), torch.rand(2, 9, 9) < 0.6
    got = attention(*args, mask_mod=lambda b, h, i, j: keep[b][i][j])
    torch.testing.assert_close(got, plain(*args, mask_mod=lambda b, h, i, j: keep[b, i, j]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("packed", [False, True])
def test_dynamic_shapes_under_the_backend(packed, device):
    def layer(q, k, v, ends, reach, fn=attention):
        packing = {"cu_seqlens_q": ends, "max_seqlen_q": reach * 9} if packed else {}
        return fn(q, k, v, causal=True, mask_mod=lambda b, h, i, j: i - j < reach, **packing) * 2

    rewritten = torch.compile(layer, backend="attnrewrite", dynamic=True, fullgraph=True)
    for n, (queries, keys, reach) in enumerate([(30, 41, 5), (37, 52, 7)]):
        args = tensors(*([[queries]] if packed else [[3, queries], [3, keys]]), device=device)
        args += [offsets([queries - 8, 0, 8], device), reach]
        with torch.compiler.set_stance("fail_on_recompile" if n else "default"):
            got = results(rewritten, args, True)
        reference = partial(layer, fn=plain)
        assert_within_contract(got, results(reference, args, True), results(reference, args, True, torch.float64))


def test_a_long_window_needs_little_memory():
    args = tensors([1, 30_000], heads=1, kv_heads=1)
    assert peak_mib(lambda: attention(*args, mask_mod=lambda b, h, i, j: i // 100 == j // 100), "cpu") < 100


def test_dropout_and_autocast():
    q, k, _ = tensors([4, 64])
    with torch.autocast("cpu"):
        out = attention(q, k, torch.eye(64).expand(4, 2, -1, -1).transpose(1, 2), dropout_p=0.25)
    assert out.dtype == torch.bfloat16 and abs((out == 0).float().mean() - 0.25) < 0.02


ENDS = offsets([4, 5])


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[9]], {}, "must be .batch, length, heads, dim."),
        ([[2, 9], [3, 9]], {}, "of one batch size"),
        ([[2, 9]], {"cu_seqlens_q": ENDS}, "must be .tokens, heads, dim."),
        ([[2, 9]], {"max_seqlen_q": 9}, "need cu_seqlens_q"),
        ([[9], [8]], {"cu_seqlens_q": ENDS}, "cu_seqlens_k is needed"),
        ([[9]], {"cu_seqlens_q": ENDS, "cu_seqlens_k": ENDS[1:]}, "has 3 entries"),
        ([[9]], {"cu_seqlens_q": [0, 9]}, "int32 or int64 tensor"),
        ([[9]], {"cu_seqlens_q": ENDS, "max_seqlen_q": ENDS.max().float()}, "max_seqlen_q must be an integer"),
        ([[2, 9]], {"causal": "top_left"}, "`align` chooses"),
        ([[2, 9]], {"align": "left"}, "'top_left' or 'bottom_right'"),
        ([[2, 9]], {"window": 4}, "a pair"),
        ([[2, 9]], {"window": (-2, 0)}, "at least -1"),
        ([[2, 9]], {"dropout_p": 1.0}, "less than 1"),
        ([[2, 9]], {"mask_mod": torch.ones(9, 9)}, "must be a function"),
        ([[2, 9]], {"mask_mod": lambda b, h, i, j: i - j}, "boolean tensor, not torch.int64"),
        ([[2, 9]], {"mask_mod": lambda b, h, i, j: i > 2 and j < 4}, "in place of and"),
        ([[2, 9]], {"mask_mod": lambda b, h, i, j: ENDS[j] > 0}, r"shape \(3,\) by 9 keys"),
        ([[2, 9]], {"mask_mod": lambda b, h, i, j: torch.ones(2, 9)[5, j] > 0}, r"shape \(2, 9\) by 5"),
    ],
)
def test_bad_arguments(tokens, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attention(*tensors(*tokens), **options)
