"""The Hopper kernels, made to take small sites, and with so few programs that each draws many blocks."""

from functools import partial

import pytest
import torch

from attnrewrite import functional
from attnrewrite.kernels import Target
from attnrewrite.kernels.triton import launch, scheme
from attnrewrite.kernels.triton.sm90 import audit, liveness
from attnrewrite.kernels.triton.sm90 import scheme as sm90
from tests.gpu.watching import one_pass_wherever_possible
from tests.helpers import INF, check, check_fused, forget_plans, grid, noting_passes, qkv, scores
from tests.jagged import programs
from tests.kernels import cases
from tests.kernels.triton.test_shapes import check_mix

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]
SMALL = ("head_sizes", "one_query", "channels_first", "heads_last", "image", "dilated")
LONG_ENOUGH = [name for name in cases.CASES if not any(word in name for word in SMALL)]
WIDTHS = pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)], ids=["64", "128"])


@pytest.fixture(autouse=True)
def schemes(monkeypatch):
    """Call it for the passes that ran, with their schemes."""
    if not Target.of(torch.device("cuda", 0)).is_hopper:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(sm90, "multiprocessors", lambda device: 1)
    monkeypatch.setattr(scheme, "MIN_SCORES_FOR_TMA", 0)
    monkeypatch.setattr(liveness, "MAX_SHARED_WORK", INF)
    with noting_passes() as passes:
        yield lambda: {x.problem.which: x.choice.scheme.name for x in passes}


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize("name", LONG_ENOUGH)
def test_cases(name, one_pass, monkeypatch):
    dim, dtype = [(64, torch.float16), (128, torch.bfloat16)][LONG_ENOUGH.index(name) % 2]
    monkeypatch.setattr(cases, "qkv", partial(qkv, dim=dim))
    fn, args = cases.build(name, dtype, "cuda")
    with one_pass_wherever_possible(one_pass):
        check_fused(fn, *args, kernel="triton")


@pytest.mark.parametrize("seed", range(24))
def test_mixes(seed, monkeypatch):
    monkeypatch.setattr(liveness, "MAX_SHARED_WORK", [0, INF, INF][seed % 3])
    dtype, dims = [torch.bfloat16, torch.float16][seed % 2], [32, 40, 64, 72, 96, 128, 192, 256]
    check_mix(seed, dtype, [65, 130, 256, 333, 1024], monkeypatch, dims=dims, thresholds=[0])


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
def test_left_padding_starts_over_with_all_tiles(dim, schemes):
    dtype = torch.float16 if dim == 64 else torch.bfloat16

    def f(q, k, v, mask):
        return cases.added(q * (16 / dim) ** 0.5, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask.detach())

    wide_schemes = {"query_grad": "relay", "key_grad": "relay"} if dim > 128 else {}
    mask = cases.left_padded(torch.finfo(dtype).min, 656)
    check_fused(f, *(x.to("cuda", dtype) for x in (*qkv(656, dim=dim, kv_heads=2), mask)), kernel="triton")
    assert schemes() == dict.fromkeys(["forward", "query_grad", "key_grad"], "hopper") | wide_schemes


@WIDTHS
def test_jagged_sequences(dim, dtype, schemes):
    def f(q, k, v, offsets, targets):
        return programs.hstu(400, 0.1, q, k, v, offsets, num_targets=targets)

    tokens = [x.to("cuda", dtype) for x in programs.tokens(900, 2, dim, dim)]
    offsets, targets = programs.offsets_of([400, 0, 129, 1, 300]).cuda(), torch.tensor([3, 0, 5, 1, 9], device="cuda")
    check_fused(f, *tokens, offsets, targets, kernel="triton")
    assert set(schemes().values()) == {"hopper"}


@pytest.mark.parametrize("dim", [64, 128])
def test_packed_sequences_without_a_mask(dim, schemes, monkeypatch):
    def plain(*tokens):
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in tokens), strict=True)
        return torch.cat([(q @ k.mT * 0.1).softmax(-1) @ v for q, k, v in sequences], 1).transpose(0, 1)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    lengths = [400, 0, 129, 1, 300, 256]
    offsets = programs.offsets_of(lengths).cuda()
    packed = partial(functional.attention, cu_seqlens_q=offsets, max_seqlen_q=400, scale=0.1)
    check(plain, *torch.randn(3, sum(lengths), 2, dim, device="cuda").half(), rewritten=packed)
    assert schemes()["forward"] == "hopper"


@WIDTHS
def test_dropout_draws_as_the_portable_kernels_do(dim, dtype, schemes, monkeypatch):
    def results():
        torch.manual_seed(1)
        out, lse = functional.attention(*inputs, causal=True, dropout_p=0.3, return_lse=True)
        return out, lse, *torch.autograd.grad(out.float().square().sum() + lse.sum(), inputs)

    inputs = [x.transpose(1, 2).to("cuda", dtype).requires_grad_() for x in qkv(300, dim=dim)]
    got = results()
    assert schemes()["forward"] == "hopper"
    monkeypatch.setattr(sm90, "has_gluon", lambda: False)
    forget_plans()
    for ours, portable in zip(got, results(), strict=True):
        assert (ours - portable).float().norm() < 0.01 * portable.float().norm()
    assert schemes()["forward"] == "plain"


@WIDTHS
@pytest.mark.parametrize("length", [512, 1000])
def test_rows_that_begin_with_a_full_tile(dim, dtype, length, schemes, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")

    def plain(q, k, v):
        return (scores(q.transpose(1, 2), k.transpose(1, 2)).softmax(-1) @ v.transpose(1, 2)).transpose(1, 2)

    inputs = [x.transpose(1, 2).to("cuda", dtype) for x in qkv(length, dim=dim)]
    check(plain, *inputs, rewritten=partial(functional.attention, scale=0.25))
    assert set(schemes().values()) == {"hopper"}


def test_a_miscompiled_kernel_never_runs(schemes, monkeypatch):
    verdicts = iter(["a fault"])
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(audit, "first_fault", lambda cubin: next(verdicts, None))
    fn = cases.masked_by(lambda i, j: j <= i)
    check_fused(fn, *(x.to("cuda", torch.float16) for x in qkv(130, dim=64)), kernel="triton", train=False)
    assert schemes() == {"forward": "plain"}


def test_a_kernel_that_fails_to_compile_gives_way(schemes, monkeypatch):
    def f(q, k, v):
        i, j = grid(q, k)
        return scores(q, k).masked_fill(j > i, -INF).softmax(-1) @ v

    monkeypatch.setattr(sm90, "kernels_of", lambda variant, module: 1 / 0)
    args = [x.to("cuda", torch.float16) for x in qkv(130, dim=64)]
    with pytest.warns(UserWarning, match="`hopper` of `triton` fails.*division by zero"):
        check_fused(f, *args, kernel="triton", train=False, strict=False)
    assert schemes() == {"forward": "plain"}
