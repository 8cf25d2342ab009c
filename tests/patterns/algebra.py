"""Attention that is the same few sums combined otherwise. Each function takes scores and values."""

import math

import torch
import torch.nn.functional as F

from tests.helpers import INF

LOG2_E = math.log2(math.e)


def top(s):
    return s.amax(-1, keepdim=True).detach()


def total(e):
    return e.sum(-1, keepdim=True)


def afterwards(eps=0.0, shift=top):
    return lambda s, v: (e := (s - shift(s)).exp()) @ v / (total(e) + eps)


def afterwards_heads_last(s, v):
    e = (s - top(s)).exp()
    return torch.einsum("bhij,bhjd->bihd", e, v) / total(e).transpose(1, 2)


def plus_one(s, v):
    peak = top(s).clamp(min=0)
    e = (s - peak).exp()
    return e / (total(e) + (-peak).exp()) @ v


def gated_by_logsumexp(s, v):
    return (s.softmax(-1) @ v) * (s.logsumexp(-1, keepdim=True) - 1).sigmoid()


def whole_state(s, v, shift=lambda s: s.amax(-1, keepdim=True)):
    peak = shift(s)
    e = (s - peak).exp()
    return e @ v, peak, total(e)


def logsumexp_in_bits(s, v):
    peak = s.amax(-1, keepdim=True)
    return (s - (peak + total((s - peak).exp2()).log2())).exp2() @ v


def maximum_of_other_scores(s, v):
    e = (s - top(s)).exp().tril()
    return e / (total(e) + 1e-3) @ v


def maximum_without_gradient(s, v):
    with torch.no_grad():
        peak = s.amax(-1, keepdim=True)
    e = ((s - peak) * 0.5).exp()
    return e @ v / (total(e) + 1), peak


# These are one plain call, perhaps with a sink
SOFTMAXES = {
    "afterwards": afterwards(),
    "afterwards_with_an_epsilon": afterwards(1e-7),
    "afterwards_heads_last": afterwards_heads_last,
    "reciprocal": lambda s, v: (e := (s - top(s)).exp()) * total(e).reciprocal() @ v,
    "clamped_sum": lambda s, v: (e := (s - top(s)).exp()) / total(e).clamp(min=1e-9) @ v,
    "one_in_the_denominator": lambda s, v: (e := s.tanh().exp()) / (1 + total(e)) @ v,
    "plus_one": plus_one,
    "in_bits": lambda s, v: (e := (s - s.amax(-1, keepdim=True)).exp2()) / total(e) @ v,
    "afterwards_in_bits": lambda s, v: (e := ((s - top(s)) * LOG2_E).exp2()) @ v / total(e),
    "zero_column": lambda s, v: F.pad(s, (0, 1)).softmax(-1)[..., :-1] @ v,
    "column_ahead": lambda s, v: F.pad(s, (1, 0), value=2.0).softmax(-1)[..., 1:] @ v,
}
STATES = {
    "large_epsilon": afterwards(0.3),
    "large_epsilon_and_a_live_maximum": afterwards(0.3, lambda s: s.amax(-1, keepdim=True)),
    "largest_of_each_head": lambda s, v: (s.softmax(-1) @ v, s.detach().amax((0, 2, 3))),
    "largest_of_all": lambda s, v: (s.softmax(-1) @ v, (s * 3).max().detach()),
    "z_loss": lambda s, v: (s.softmax(-1) @ v, s.logsumexp(-1).square().mean()),
    "transposed_logsumexp": lambda s, v: (s.softmax(-1) @ v, s.mT.logsumexp(-2)),
    "gated_by_logsumexp": gated_by_logsumexp,
    "whole_state": whole_state,
    "whole_state_with_a_detached_maximum": lambda s, v: whole_state(s, v, top),
    "large_epsilon_in_bits": lambda s, v: (e := (s - top(s)).exp2()) @ v / (total(e) + 0.3),
    "logsumexp_in_bits": logsumexp_in_bits,
    "maximum_of_other_scores": maximum_of_other_scores,
    "maximum_without_gradient": maximum_without_gradient,
}
LOOK_ALIKES = {
    "places_of_the_largest": lambda s, v: (s.softmax(-1) @ v, s.max(-1).indices),
    "first_of_equal_scores": lambda s, v: (s.softmax(-1) @ v, s.clamp(max=0.5).max(-1).values),
    "largest_of_each_key": lambda s, v: (s.softmax(-1) @ v, s.amax(-2)),
    "sum_of_scores": lambda s, v: (s.softmax(-1) @ v, s.clamp(min=-9).sum(-1)),
    "entropy": lambda s, v: ((w := s.softmax(-1)) @ v, (w * (w + 1e-9).log()).sum(-1)),
    "maximum_inside_a_cap": lambda s, v: (s - (peak := top(s))).tanh().softmax(-1) @ v * peak,
    "two_zero_columns": lambda s, v: F.pad(s, (0, 2)).softmax(-1)[..., :-2] @ v,
    "zero_column_kept": lambda s, v: F.pad(s, (0, 1)).softmax(-1)[..., 1:] @ v,
    "half_the_rows_returned": lambda s, v: ((w := s.softmax(-1)) @ v, w[:, :, ::2]),
    "a_column_returned": lambda s, v: ((w := s.softmax(-1)) @ v, w[..., :1]),
    "dropout_of_a_difference": lambda s, v: F.dropout(s.softmax(-1) - (2 * s).softmax(-1), 1e-9) @ v,
    "a_product_of_softmaxes": lambda s, v: (s.softmax(-1) * (2 * s).softmax(-1)) @ v,
    "a_rectified_difference": lambda s, v: (s.softmax(-1) - (2 * s).softmax(-1)).relu() @ v,
}
MIXES = {
    "two_temperatures": lambda s, v: (0.7 * s.softmax(-1) + (2 * s).softmax(-1) / 4) @ v,
    "gain_for_each_key": lambda s, v: (s.softmax(-1) - v[..., :1].mT * (2 * s).softmax(-1)) @ v,
}


def running(scores_of, v, step, detach=True):
    """`scores_of` takes a slice of the keys."""
    out, peak, sums = 0, v.new_full((), -INF), 0
    for start in range(0, v.size(2), step):
        s = scores_of(keys := slice(start, start + step))
        higher = torch.maximum(peak, s.max(-1, keepdim=True)[0].detach() if detach else s.amax(-1, keepdim=True))
        e, shrink = (s - higher).exp(), (peak - higher).exp()
        out, sums, peak = out * shrink + e @ v[:, :, keys], sums * shrink + total(e), higher
    return out / sums


def stacked(scores_of, v, step):
    """The states of all chunks are merged at the end. Their maxima have a gradient in one use and none in another."""
    states = [whole_state(scores_of(slice(n, n + step)), v[:, :, n : n + step]) for n in range(0, v.size(2), step)]
    outs, peaks, sums = map(torch.stack, zip(*states, strict=True))
    shares = (peaks.detach() - peaks.detach().amax(0)).exp()
    return (outs * shares).sum(0) / (sums * shares).sum(0)


def chunks_of(scores_of, v, step):
    return [(scores_of(slice(n, n + step)), v[:, :, n : n + step]) for n in range(0, v.size(2), step)]


def without_keepdim(scores_of, v, step):
    """It gives the logsumexp too, in which the maximum cancels by a sum."""
    out, peak, sums = torch.zeros_like(v[:, :, :1]), v.new_full((), -INF), 0
    for s, values in chunks_of(scores_of, v, step):
        higher = torch.maximum(peak, s.max(-1).values)
        e, shrink = (s - higher.unsqueeze(-1)).exp(), (peak - higher).exp()
        out = out * shrink[..., None] + torch.einsum("bhij,bhjd->bhid", e, values)
        sums, peak = sums * shrink + e.sum(-1), higher
    return out / sums[..., None], peak + sums.log()


def accumulated_in_place(scores_of, v, step):
    chunks = chunks_of(scores_of, v, step)
    rows = chunks[0][0].shape[:3]
    out, sums, peak = v.new_zeros(*rows, v.size(3)), v.new_zeros(*rows, 1), v.new_full((*rows, 1), -INF)
    for s, values in chunks:
        higher = torch.max(peak, s.max(-1, keepdim=True)[0])
        e, shrink, peak = (s - higher).exp(), (peak - higher).exp(), higher
        out *= shrink
        out += e @ values
        sums.mul_(shrink).add_(total(e))
    return out / sums


def normalised_at_each_step(scores_of, v, step):
    """As in the first FlashAttention paper, each chunk has a maximum of its own. Here it is kept finite."""
    out, peak, sums = 0, v.new_full((), -INF), 0
    for s, values in chunks_of(scores_of, v, step):
        own = s.amax(-1, keepdim=True)
        own = torch.where(own == -INF, torch.finfo(torch.float16).min, own)
        e, higher = (s - own).exp(), torch.maximum(peak, own)
        old, new = (peak - higher).exp() * sums, (own - higher).exp()
        sums, peak = old + new * total(e), higher
        out = sums.reciprocal() * (old * out + new * (e @ values))
    return out


def running_in_bits(scores_of, v, step):
    """As in Triton's tutorial, the scale comes after the maximum of a chunk."""
    out, peak, sums = 0, v.new_full((), -INF), 0
    for s, values in chunks_of(scores_of, v, step):
        higher = torch.maximum(peak, s.max(-1, keepdim=True).values * LOG2_E)
        e, shrink, peak = (s * LOG2_E - higher).exp2(), (peak - higher).exp2(), higher
        out, sums = out * shrink + e @ values, sums * shrink + total(e)
    return out / sums, peak + sums.log2()


def stacked_with_live_maxima(scores_of, v, step):
    states = [whole_state(*chunk) for chunk in chunks_of(scores_of, v, step)]
    outs, peaks, sums = zip(*states, strict=True)
    peaks, sums = torch.cat(peaks, -1), torch.cat(sums, -1)
    shares = (peaks - peaks.max(-1, keepdim=True).values).exp()
    return (torch.stack(outs, -2) * shares[..., None]).sum(-2) / total(sums * shares)


def joined(scores_of, v, step):
    return torch.cat([scores_of(slice(n, n + step)) for n in range(0, v.size(2), step)], -1).softmax(-1) @ v


def joined_and_split(scores_of, v, step):
    weights = torch.cat([scores_of(slice(n, n + step)) for n in range(0, v.size(2), step)], -1).softmax(-1)
    return sum(w @ part for w, part in zip(weights.split(step, -1), v.split(step, 2), strict=True))


# Each takes a function from a slice of the keys to scores, the values, and the length of a slice
CANCELLING = {  # their maxima are not detached
    "running_with_a_live_maximum": lambda *args: running(*args, detach=False),
    **{f.__name__: f for f in (without_keepdim, accumulated_in_place, normalised_at_each_step)},
    "stacked_with_live_maxima": stacked_with_live_maxima,
}
IN_CHUNKS = {"running": running, **CANCELLING, **{f.__name__: f for f in (stacked, joined, joined_and_split)}}
# Their maxima have a gradient that does not cancel, so they are not trained fused in half precision
NEED_THE_LARGEST_KEY = {"large_epsilon_and_a_live_maximum", "whole_state", "stacked"}
