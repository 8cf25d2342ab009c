"""Maxima that are not detached: those whose gradient is zero, and their look-alikes."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import INF, check, check_fused, compiled, grid, qkv, scores
from tests.patterns.algebra import CANCELLING, IN_CHUNKS, chunks_of, total, whole_state

N = 8  # queries, heads and keys of a chunk alike, so that a wrong axis fits


def two_chunks(merge):
    return lambda q, k, v: merge(lambda keys: scores(q, k[:, :, keys]), v, k.size(2) // 2)


def online(
    finish=lambda out, sums, peak: out / sums,
    weigh=lambda s, peak: (s - peak).exp(),
    rescale=lambda old, shrink: old * shrink,
    values_weights=lambda e: e,
):
    def merge(scores_of, v, step):
        out, peak, sums = 0, v.new_full((), -INF), 0
        for s, values in chunks_of(scores_of, v, step):
            higher = torch.maximum(peak, s.amax(-1, keepdim=True))
            e, shrink, peak = weigh(s, higher), (peak - higher).exp(), higher
            out, sums = rescale(out, shrink) + values_weights(e) @ values, sums * shrink + total(e)
        return finish(out, sums, peak)

    return two_chunks(merge)


def merged(finish):
    def merge(scores_of, v, step):
        return finish(*zip(*(whole_state(*chunk) for chunk in chunks_of(scores_of, v, step)), strict=True))

    return two_chunks(merge)


def stacks(order=slice(None), share=lambda peaks: (peaks - peaks.amax(0)).exp()):
    def finish(outs, peaks, sums):
        shares = share(torch.stack(peaks[order]))
        return (torch.stack(outs) * shares).sum(0) / (torch.stack(sums) * shares).sum(0)

    return merged(finish)


def by_logsumexps(outs, peaks, sums):
    shares = (torch.stack(peaks) + torch.stack(sums).log()).softmax(0)
    return sum(shares[n] * out / sums[n] for n, out in enumerate(outs))


def edited(edit):
    def finish(out, sums, peak):
        out = out.clone()
        edit(out, sums)
        return out

    return online(finish)


def divided_without_autograd(out, sums):
    with torch.no_grad():
        out /= sums


def divided_too_late(out, sums, peak):
    out = out.clone()
    early = out[..., :1] * 2
    out /= sums
    return out, early


TAKEN = {
    "plain": online(),
    "divided_in_place": edited(lambda out, sums: out.div_(sums)),
    "maximum_returned_detached": online(lambda out, sums, peak: (out / sums, peak.detach())),
    "sink": online(lambda out, sums, peak: out / (sums + (-peak).exp())),
    "heads_folded": online(lambda out, sums, peak: out.flatten(0, 1) / sums.view(-1, N, 1)),
    "heads_last": online(lambda out, sums, peak: out.transpose(1, 2) / sums.permute(0, 2, 1, 3)),
    "gated_weights": online(values_weights=lambda e: e * torch.arange(N)),
    "stacks": stacks(),
    "stacks_shifted_by_a_logsumexp": stacks(share=lambda peaks: (peaks - peaks.logsumexp(0)).exp()),
    "by_logsumexps": merged(by_logsumexps),
}
LOOK_ALIKES = {
    "maximum_returned": online(lambda out, sums, peak: (out / sums, peak)),
    "sum_returned": online(lambda out, sums, peak: (out / sums, sums)),
    "epsilon": online(lambda out, sums, peak: out / (sums + 0.1)),
    "clamped_sum": online(lambda out, sums, peak: out / sums.clamp(min=2)),
    "forgotten_rescale": online(rescale=lambda old, shrink: old),
    "rescaled_twice": online(rescale=lambda old, shrink: old * shrink * shrink),
    "rescale_detached": online(rescale=lambda old, shrink: old * shrink.detach()),
    "shift_detached": online(weigh=lambda s, peak: (s - peak.detach()).exp()),
    "sum_detached": online(lambda out, sums, peak: out / sums.detach()),
    "other_temperature": online(weigh=lambda s, peak: ((s - peak) * 0.5).exp()),
    "sum_along_features": online(lambda out, sums, peak: out / sums.mT),
    "sum_of_another_head": online(lambda out, sums, peak: out / sums.transpose(1, 2)),
    "sum_reshaped": online(lambda out, sums, peak: out.transpose(1, 2) / sums.view(-1, N, N, 1)),
    "logsumexp_in_another_base": online(lambda out, sums, peak: (out / sums, peak + sums.log2())),
    "logsumexp_of_another_row": online(lambda out, sums, peak: (out / sums, peak + sums.mT.log())),
    "summed_over_rows": online(lambda out, sums, peak: out.sum(2) / sums.sum(2)),
    "divided_in_part": edited(lambda out, sums: out[..., :4].div_(sums)),
    "divided_through_a_detached_alias": edited(lambda out, sums: out.detach().div_(sums.detach())),
    "divided_without_autograd": edited(divided_without_autograd),
    "divided_too_late": online(divided_too_late),
    "stacked_in_another_order": stacks(slice(None, None, -1)),
    "shared_by_detached_maxima": stacks(share=lambda peaks: (peaks.detach() - peaks.amax(0)).exp()),
}


def square_qkv():
    return qkv(N, 2 * N, dim=N, heads=N, batch=1)


@pytest.mark.parametrize("name", TAKEN)
def test_a_maximum_that_cancels_takes_no_further_call(name):
    sites = check(TAKEN[name], *square_qkv())
    assert [(x.rewritten, "calls" in x.reason) for x in sites] == [(True, False)] * 2


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_maximum_that_does_not_cancel_keeps_its_gradient(name):
    sites = check(LOOK_ALIKES[name], *square_qkv())
    assert sites and all("in 2 calls" in x.reason for x in sites if x.rewritten)


def test_a_maximum_that_is_written_to_an_input_does_not_cancel():
    def attention(q, k, v, record):
        out, peak, sums = whole_state(scores(q, k), v)
        record.copy_(peak)
        return out / sums

    def recording(attend):
        return lambda q, k, v: (attend(q, k, v, record := q.new_zeros(*q.shape[:3], 1)), record)

    (site,) = check(recording(attention), *qkv(), rewritten=recording(compiled(attention)))
    assert "in 2 calls" in site.reason


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["running_with_a_live_maximum", "stacked_with_live_maxima"])
def test_half_precision_is_as_exact_as_with_the_gradient_of_the_maximum(name, dtype):
    """These rows have few large weights, and the keys and values an offset. Detaching makes eager 4 times worse."""
    q, k, v = qkv(64)
    check_fused(two_chunks(IN_CHUNKS[name]), *(x.to(dtype) for x in (q * 4, k + 3, v + 2)), count=2)


@pytest.mark.parametrize("name", CANCELLING)
def test_loops_over_blocks_of_queries_and_of_keys(name):
    def attention(q, k, v):
        (i, j), out = grid(q, k), torch.zeros_like(q)
        for rows in (slice(0, N), slice(N, 2 * N)):

            def scores_of(keys, rows=rows):
                return scores(q[:, :, rows], k[:, :, keys]).masked_fill(j[keys] > i[rows], -INF)

            result = CANCELLING[name](scores_of, v[:, :, : rows.stop], N)
            out[:, :, rows] = result[0] if isinstance(result, tuple) else result
        return out

    check_fused(attention, *(x.bfloat16() for x in qkv(2 * N)), count=3)


def test_dynamic_shapes_and_dropout():
    attention = online(values_weights=lambda e: F.dropout(e, 1e-9))
    rewritten = compiled(attention, dynamic=True, compiler="aot_eager")
    first = check_fused(attention, *qkv(20, 24), rewritten=rewritten, count=2)
    assert "calls" not in first.reason
    assert check_fused(attention, *qkv(36, 24, batch=3), rewritten=rewritten, count=2) == first
