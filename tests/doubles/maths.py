"""One batch of attention in float32, `[batch, heads, length, dim]`, with a backward pass from the saved results.

`logits_of(products)` gives the logits, and their derivative by the products.
"""

import torch


def band(queries, keys, left, right):
    """Around the diagonal that ends in the bottom right corner. None is no limit."""
    distance = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)
    return (distance >= (-queries - keys if left is None else -left)) & (
        distance <= (queries if right is None else right)
    )


def new_seed():
    return int(torch.randint(1, 2**62, ()))


def _repeated(q, *tensors):
    return [x.float().repeat_interleave(q.size(1) // x.size(1), 1) for x in (q, *tensors)]


def _factors(like, dropout, seed):
    return (torch.rand(like.shape, generator=torch.Generator().manual_seed(seed)) >= dropout) / (1 - dropout)


def forward(q, k, v, logits_of, dropout, seed, sink=None):
    """The output, with NaN in rows without keys, and each row's maximum and sum, which count the sink."""
    wide_q, wide_k, wide_v = _repeated(q, k, v)
    logits, _ = logits_of(wide_q @ wide_k.mT)
    peak = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).amax(-1)
    peak = peak if sink is None else peak.maximum(sink[:, None])
    weights = (logits - peak[..., None]).exp()
    total = weights.sum(-1) + (0.0 if sink is None else (sink[:, None] - peak).exp())
    out = (weights / total[..., None] * _factors(weights, dropout, seed)) @ wide_v
    return out.to(q.dtype), peak, total


def backward(grad, q, k, v, out, peak, total, logits_of, dropout, seed):
    wide_q, wide_k, wide_v, grad, out = _repeated(q, k, v, grad, out)
    logits, slope = logits_of(wide_q @ wide_k.mT)
    weights = (logits - peak[..., None]).exp() / total[..., None]
    factors = _factors(weights, dropout, seed)
    products = slope * weights * (grad @ wide_v.mT * factors - (grad * out).sum(-1, keepdim=True))
    dk, dv = (x.unflatten(1, (k.size(1), -1)).sum(2) for x in (products.mT @ wide_q, (weights * factors).mT @ grad))
    return [x.to(q.dtype) for x in (products @ wide_k, dk, dv)]
