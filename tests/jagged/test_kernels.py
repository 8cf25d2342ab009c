"""Both jagged kernels against eager, at lengths of several tiles."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from attnrewrite import functional
from attnrewrite.kernels import Target, tiled
from attnrewrite.kernels.triton import scheme
from attnrewrite.kernels.triton.arguments import Entry
from attnrewrite.kernels.triton.layout import Descriptor
from attnrewrite.kernels.triton.portable.schemes import Portable
from tests.helpers import (
    INF,
    TRITON_DEVICE,
    check,
    check_fused,
    compiled,
    needs_triton,
    noting_passes,
    results,
)
from tests.jagged import programs as p

LIMIT, LENGTHS = 150, [70, 0, 150, 1, 129]


def inputs(device, dtype=torch.float32, lengths=LENGTHS, **shape):
    return *(x.to(device, dtype) for x in p.tokens(sum(lengths), **shape)), p.offsets_of(lengths).to(device)


def grid(scores):
    at = torch.arange(scores.size(-1), device=scores.device)
    return at[:, None], at


def filled(fill, keep=lambda i, j: j >= 0):
    def weigh(scores, offsets):
        real = p.is_real(offsets, scores.size(-1))[:, None, None]
        return scores.masked_fill(~(real & keep(*grid(scores))), fill).softmax(-1)

    return weigh


def added_fill(scores, offsets):
    return (scores + torch.where(p.is_real(offsets, LIMIT), 0.0, -1e4)[:, None, None].to(scores.dtype)).softmax(-1)


SOFTMAXES = {
    "padding_counts": (lambda s, _: s.softmax(-1), p.pad_by_gather),
    "causal_hides_the_padding": (lambda s, _: s.masked_fill(torch.lt(*grid(s)), -INF).softmax(-1), p.gather_only),
    "lowest_float": (filled(torch.finfo(torch.float32).min), p.gather_only),
    "finite_fill": (filled(-3e4), p.pad_by_gather),
    "added_fill": (added_fill, p.pad_by_gather),
    "rows_of_fills_average_the_padding_in": (filled(-1e9, lambda i, j: j < i - 66), p.pad_by_gather),
}


@pytest.mark.parametrize("name", SOFTMAXES)
@pytest.mark.thinned(2)
def test_softmax(name, kernel, device):
    weigh, pad = SOFTMAXES[name]
    site = check_fused(p.around(weigh, LIMIT, pad), *inputs(device, heads=1), kernel=kernel, wide=False)
    assert site.mask.startswith("jagged") and "stay" not in site.reason


def test_scores_below_the_fill(kernel, device):
    q, k, v, offsets = inputs(device, heads=1)
    q[..., 0], k[..., 0] = 400.0, -400.0
    check_fused(p.around(filled(-3e4), LIMIT), q, k, v, offsets, kernel=kernel)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, kernel, device):
    if (dtype, kernel, device) == (torch.bfloat16, "triton", "cpu"):
        pytest.skip("the interpreter multiplies bfloat16 wrongly")
    check_fused(p.around(filled(-INF), LIMIT), *inputs(device, dtype, [70, 150]), kernel=kernel)
    check_fused(lambda *args: p.hstu(LIMIT, 0.25, *args, spelling="gather"), *inputs(device, dtype), kernel=kernel)


def test_a_learned_bias_and_times_of_each_token(kernel, device):
    def weigh(scores, offsets, table, times):
        i, j = grid(scores)
        return F.silu(scores + table[:, i - j + LIMIT]) * (times[:, None, :, None] > times[:, None, None])

    extra = torch.randn(2, 2 * LIMIT, device=device), torch.randint(9, (5, LIMIT), device=device)
    assert check_fused(p.around(weigh, LIMIT), *inputs(device), *extra, kernel=kernel).mask.startswith("jagged")


def test_nan_stays_in_its_sequence(kernel, device):
    q, k, v, offsets = inputs(device, lengths=[70, 30, 5])
    for x in (q, k, v):
        x[70:100] = torch.nan
    for x in results(lambda *args: functional.hstu_attention(LIMIT, 0.3, *args), (q, k, v, offsets), True):
        assert x[:70].isfinite().all() and x[100:].isfinite().all() and x[70:100].isnan().all()


def test_dropout_draws_alike_in_both_passes_and_apart_for_each_sequence(kernel, device):
    q, offsets = torch.ones(400, 1, 16, device=device), p.offsets_of([100, 100, 200]).to(device)
    v = torch.eye(200, device=device)[[*range(100), *range(100), *range(200)], None].requires_grad_()
    out = compiled(p.hstu, kernel=kernel)(200, 1.0, q, q, v, offsets, 1 / 16, 0.25, causal=False)
    weights = [out[:100, 0, :100], out[100:200, 0, :100], out[200:, 0]]
    assert torch.allclose(out[out != 0], torch.tensor(4 / 3), atol=1e-4)
    assert all(abs((x == 0).float().mean() - 0.25) < 0.02 for x in weights)
    assert not torch.equal(weights[0], weights[1]) and not torch.equal(
        weights[0].flatten(), weights[2].flatten()[:10000]
    )
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0][:, 0, 0], torch.cat([x.sum(0) for x in weights]))


@needs_triton
@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
class TestTriton:
    def test_the_copy_engine_keeps_blocks_within_their_sequence(self, kernel, device):
        if device == "cuda" and not Target.of(torch.device(device)).is_hopper:
            pytest.skip("needs the copy engine")
        with mock.patch.object(Portable, "uses_tma", return_value=True), noting_passes() as passes:
            fn = lambda *args: p.hstu(100, 0.3, *args)  # noqa: E731
            check_fused(fn, *inputs(device, torch.float16, dim=24, value_dim=40), kernel=kernel)
        assert all(isinstance(x.outcome.arguments["K"], Descriptor) for x in passes) and len(passes) == 3

    def test_a_new_total_prepares_nothing(self, kernel, device):
        with noting_passes() as passes:
            for lengths in ([16, 16], [3, 70], [1, 16], [40, 9]):
                args = inputs(device, lengths=lengths)
                results(lambda *args: functional.hstu_attention(LIMIT, 0.3, *args), args, True)
        assert len(passes) == 2 * 3  # the exact plans, and the general ones

    def test_long_sequences_come_first_and_a_window_skips_tiles(self, kernel, device):
        def keep_the_table(problem, *rest):
            problem.draft.run(tables.append, table := add(problem, *rest))
            return table

        tables, add = [], scheme.add_work_list
        with mock.patch.object(scheme, "add_work_list", keep_the_table):
            args = inputs(device, lengths=[70, 0, 400, 130], heads=1)
            functional.hstu_attention(400, 0.3, *args, max_attn_len=128)
        rows = tables[0][:12].cpu()
        assert rows[:, Entry.BATCH].tolist() == [2] * 7 + [3] * 3 + [0] * 2
        full, live = rows[:7, len(Entry) :][:, :2].T.tolist()
        assert live == [3, 3, 3, 3, 3, 2, 1] and full[1:6] == [1] * 5

    def test_more_sequences_than_one_step_of_the_list(self, kernel, device):
        lengths = torch.randint(3, (131,)).tolist()
        args = inputs(device, lengths=lengths, heads=1)
        rewritten = lambda *args: functional.hstu_attention(4, 0.3, *args)  # noqa: E731
        check(lambda *args: p.hstu(4, 0.3, *args), *args, rewritten=rewritten, wide=False, train=False)

    @pytest.mark.parametrize(
        "offsets", [[0, 90, 40, 100], [-5, 20, 100], [0, 20, 101], [0, 2**40, 2**62], [0, -(2**63), 7]]
    )
    @pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="a GPU needs a process for each, as in tests/gpu")
    def test_bad_offsets_raise(self, offsets, kernel, device):
        with pytest.raises(ValueError, match="the offsets"):
            functional.hstu_attention(64, 0.3, *inputs(device, lengths=[100], heads=1)[:3], torch.tensor(offsets))


def test_work_on_the_cpu_follows_the_real_lengths(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    lengths = [2000] + [30] * 200 + [300] * 5
    with mock.patch.object(tiled.passes, "block_spans", return_value=[]) as padded_calls:
        functional.hstu_attention(4096, 0.3, *inputs("cpu", lengths=lengths))
    scores = [torch.Size(x.args[0].operands.extents).numel() for x in padded_calls.call_args_list]
    assert 0 < len(scores) < 8 and sum(scores) < 1.3 * 2 * sum(n * n for n in lengths)
