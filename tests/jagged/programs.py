"""Plain code that pads jagged sequences, attends and unpads, in several spellings."""

import torch
import torch.nn.functional as F

from tests.jagged import fbgemm  # noqa: F401

aten = torch.ops.aten


def offsets_of(lengths, dtype=torch.int64, start=0):
    return torch.tensor([start, *lengths]).cumsum(0).to(dtype)


def tokens(total, heads=2, dim=16, value_dim=8):
    return torch.randn(total, heads, dim), torch.randn(total, heads, dim), torch.randn(total, heads, value_dim)


def is_real(offsets, limit):
    return torch.arange(limit, device=offsets.device) < offsets.diff()[:, None]


def rows_of(offsets, limit):
    return offsets[:-1, None] + torch.arange(limit, device=offsets.device)


def pad_by_fbgemm(x, offsets, limit, fill=0.0):
    padded = torch.ops.fbgemm.jagged_to_padded_dense(x.flatten(1), [offsets], [limit], fill)
    return padded.unflatten(2, x.shape[1:])


def pad_by_torch(x, offsets, limit):
    return aten._jagged_to_padded_dense_forward(x.flatten(1), [offsets], [limit], 0.0).unflatten(2, x.shape[1:])


def gather_only(x, offsets, limit):
    return x[rows_of(offsets, limit).clamp(max=x.size(0) - 1)]


def pad_by_gather(x, offsets, limit):
    return gather_only(x, offsets, limit) * is_real(offsets, limit)[..., None, None]


def pad_by_select(x, offsets, limit):
    real = is_real(offsets, limit)
    padded = x.index_select(0, torch.where(real, rows_of(offsets, limit), 0).flatten())
    return padded.view(-1, limit, *x.shape[1:]).masked_fill(~real[:, :, None, None], 0)


def unpad_by_fbgemm(x, offsets, total):
    return torch.ops.fbgemm.dense_to_jagged(x.flatten(2), [offsets], total)[0].unflatten(1, x.shape[2:])


def unpad_by_torch(x, offsets, total):
    return aten._padded_dense_to_jagged_forward(x.flatten(2), [offsets], total).unflatten(1, x.shape[2:])


def unpad_by_gather(x, offsets, total):
    token = torch.arange(total, device=x.device)
    owner = torch.searchsorted(offsets, token, right=True) - 1
    return x[owner, token - offsets[owner]]


def unpad_by_select(x, offsets, total):
    owner = torch.arange(x.size(0), device=x.device).repeat_interleave(offsets.diff(), output_size=total)
    return x.flatten(0, 1).index_select(0, owner * x.size(1) + torch.arange(total, device=x.device) - offsets[owner])


SPELLINGS = {
    "fbgemm": (pad_by_fbgemm, unpad_by_fbgemm),
    "torch": (pad_by_torch, unpad_by_torch),
    "gather": (pad_by_gather, unpad_by_gather),
    "select": (pad_by_select, unpad_by_select),
}


def around(weigh, limit, pad=pad_by_gather, unpad=unpad_by_gather):
    """`weigh(scores, offsets, *rest)` gives the weights."""

    def attention(q, k, v, offsets, *rest):
        total = q.size(0)
        q, k, v = (pad(x, offsets, limit).transpose(1, 2) for x in (q, k, v))
        return unpad((weigh(q @ k.mT * 0.25, offsets, *rest) @ v).transpose(1, 2), offsets, total)

    return attention


def hstu_mask(
    limit, offsets, causal=True, num_targets=None, max_attn_len=0, contextual_seq_len=0, min_full_attn_seq_len=0
):
    at, shift = torch.arange(limit, device=offsets.device), max(contextual_seq_len - 1, 0)
    end = (offsets.diff() - shift - (0 if num_targets is None else num_targets))[:, None, None]
    i, j = (at[:, None] - shift).clamp(min=0), (at - shift).clamp(min=0)
    if num_targets is not None:
        i, j = torch.minimum(i, end), torch.minimum(j, end)
    distance = i - j if causal else (i - j).abs()
    keep = (distance > 0) | (at[:, None] == at)
    if max_attn_len:
        near = distance <= max_attn_len
        keep = keep & (near | (i >= end - min_full_attn_seq_len) if min_full_attn_seq_len else near)
    if contextual_seq_len:
        keep = keep | ((i == 0) & (j < end))
    return keep.expand(end.size(0), limit, limit)


def hstu(limit, alpha, q, k, v, offsets, attn_scale=None, dropout_pr=0.0, spelling="fbgemm", **parts):
    (pad, unpad), total = SPELLINGS[spelling], q.size(0)
    q, k, v = (pad(x, offsets, limit) for x in (q, k, v))
    if torch.is_tensor(attn_scale) and attn_scale.ndim:
        attn_scale = pad(attn_scale[:, None, None], offsets, limit).transpose(1, 2)
    weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k) * alpha) * (1 / limit if attn_scale is None else attn_scale)
    weights = F.dropout(weights * hstu_mask(limit, offsets, **parts)[:, None], dropout_pr)
    return unpad(torch.einsum("bhij,bjhd->bihd", weights, v), offsets, total)


def cached_hstu(limit, alpha, q, k, v, offsets, **parts):
    batch, lengths = offsets.size(0) - 1, offsets.diff()[:, None]
    q, at = q.unflatten(0, (batch, -1)), torch.arange(limit, device=q.device)
    k, v = (pad_by_fbgemm(x, offsets, limit) for x in (k, v))
    weights = F.silu(torch.einsum("bihd,bjhd->bhij", q, k) * alpha) / limit
    new = (at >= lengths - q.size(1)) & (at < lengths)
    keep = hstu_mask(limit, offsets, **parts).flatten(0, 1)[new.view(-1), :].view(-1, q.size(1), limit)
    return torch.einsum("bhij,bjhd->bihd", weights * keep.unsqueeze(1), v).flatten(0, 1)


def mask_parts(targets, causal=(True, False)):
    """Every combination."""
    windows = [{}, {"max_attn_len": 9}] + [{"max_attn_len": 9, "min_full_attn_seq_len": 5}] * bool(causal)
    return [
        direction | with_targets | window | context
        for direction in [{"causal": x} for x in causal] or [{}]
        for with_targets in ({}, {"num_targets": targets})
        for window in windows
        for context in ({}, {"contextual_seq_len": 3})
    ]


def label(parts):
    return "-".join(name for name, x in parts.items() if x is not False) or "plain"
