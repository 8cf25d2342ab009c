"""Neighbourhoods spelled with `unfold` or a gather."""

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.rewriting import rewriter
from tests.helpers import INF, TRITON_DEVICE, check, check_fused, check_left_alone, compiled, needs_triton, qkv, results

N, H, W = 42, 6, 7


def over_windows(q, k, v, change=lambda scores: scores):
    """`k` and `v` are `[..., token, slot, dim]`."""
    weights = change(torch.einsum("...nd,...nwd->...nw", q, k) * 0.25).softmax(-1)
    return torch.einsum("...nw,...nwd->...nd", weights, v)


def shifted(length, size, like):
    start = (torch.arange(length, device=like.device) - size // 2).clamp(0, length - size)
    return start[:, None] + torch.arange(size, device=like.device)


def indexed(q, k, v):
    index = shifted(q.size(2), 5, q)
    return over_windows(q, k[:, :, index], v[:, :, index])


def selected(q, k, v):
    k, v = (x.index_select(2, shifted(N, 5, q).flatten()).unflatten(2, (N, 5)) for x in (k, v))
    return over_windows(q, k, v)


def gathered(q, k, v):
    index = shifted(N, 5, q).view(1, 1, -1, 1).expand(2, 4, -1, 16)
    return over_windows(q, *(x.gather(2, index).view(2, 4, N, 5, 16) for x in (k, v)))


def clamped(fill):
    def f(q, k, v):
        index = torch.arange(N)[:, None] + 2 * torch.arange(-2, 3)
        outside = (index < 0) | (index >= N)
        k, v = (x[:, :, index.clamp(0, N - 1)] for x in (k, v))
        return over_windows(q, k, v, lambda s: s if fill is None else s.masked_fill(outside, fill))

    return f


def causal_unfold(q, k, v):
    k, v = (F.pad(x, (0, 0, 4, 0)).unfold(2, 5, 1) for x in (k, v))
    early = torch.arange(N)[:, None] + torch.arange(5) < 4
    weights = (q.unsqueeze(-2) @ k).masked_fill(early[:, None], -INF).softmax(-1)
    return (weights @ v.mT).squeeze(-2)


def on_two_axes(q, k, v):
    rows, columns = shifted(H, 3, q)[:, None, :, None], shifted(W, 4, q)[None, :, None, :]
    k, v = (x.unflatten(2, (H, W))[:, :, rows, columns].reshape(2, 4, N, 12, 16) for x in (k, v))
    return over_windows(q, k, v)


def flat_index(q, k, v, height=H, width=W):
    index = shifted(height, 3, q)[:, None, :, None] * width + shifted(width, 4, q)[None, :, None, :]
    return over_windows(q, k[:, :, index.reshape(-1, 12)], v[:, :, index.reshape(-1, 12)])


def unfolded_twice(q, k, v):
    k, v = (F.pad(x.unflatten(2, (H, W)), (0, 0, 1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1) for x in (k, v))
    return over_windows(q, *(x.reshape(2, 4, N, 16, 9).mT for x in (k, v)))


def image_patches(q, k, v, bias):
    """Channels first, with zeros around the image that count as keys, and a learned bias for each slot."""
    k, v = (F.unfold(x, 3, dilation=2, padding=2).view(2, 4, 16, 9, -1) for x in (k, v))
    weights = ((q.view(2, 4, 16, 1, -1) * k).sum(2) * 0.25 + bias).softmax(2)
    return (weights[:, :, None] * v).sum(3)


def kept_dimensions(q, k, v, bias):
    k, v = (F.unfold(x, 3, padding=1).view(2, 4, 16, 9, -1) for x in (k, v))
    return (((q.view(2, 4, 16, 1, -1) * k).sum(2, keepdim=True) + bias[:, None]).softmax(3) * v).sum(3)


def counting_back(q, k, v):
    index = torch.arange(N)[:, None] - torch.arange(5)
    k, v = (x[:, :, index.clamp(min=0)] for x in (k, v))
    return over_windows(q, k, v, lambda s: (s - torch.arange(5)).masked_fill(index < 0, -INF))


def replicated(q, k, v):
    def windows(x):
        x = F.unfold(x.flatten(0, 1).mT.unflatten(2, (H, W)), 3).unflatten(2, (H - 2, W - 2))
        return F.pad(x, (1, 1, 1, 1), "replicate").view(2, 4, 16, 9, N).permute(0, 1, 4, 3, 2)

    return over_windows(q, windows(k), windows(v))


def halo_blocks(q, k, v):
    """Six queries share each window."""
    k, v = (F.pad(x, (0, 0, 2, 2)).unfold(2, 10, 6) for x in (k, v))
    return (q.unflatten(2, (7, 6)) @ k * 0.25).softmax(-1) @ v.mT


def from_stored_starts(q, k, v, starts):
    index = starts.clamp(0, N - 5)[:, None] + torch.arange(5)
    return over_windows(q, k[:, :, index], v[:, :, index], lambda scores: scores + (starts[:, None] % 3) * index)


def sheared(q, k, v):
    slot = torch.arange(6)
    rows, columns = torch.arange(N)[:, None] % 4 + slot // 2, slot // 2 + slot % 2
    return over_windows(q, *(x.unflatten(2, (H, W))[:, :, rows, columns] for x in (k, v)))


def images(height=H, width=W):
    return *torch.randn(3, 2, 64, height, width), torch.randn(4, 9, 1)


@pytest.mark.parametrize(
    ("fn", "mask"),
    [
        (indexed, "1-D neighbourhood of 5 in 42"),
        (selected, "1-D neighbourhood of 5 in 42"),
        (gathered, "1-D neighbourhood of 5 in 42"),
        (clamped(-INF), "band -4 <= j - i <= 4"),
        (causal_unfold, "band 0 <= j - i <= 4"),
        (on_two_axes, "2-D neighbourhood of 3 x 4 in 6 x 7"),
        (flat_index, "2-D neighbourhood of 3 x 4 in 6 x 7"),
        (replicated, "2-D neighbourhood of 3 x 3 in 6 x 7"),
        (unfolded_twice, "formula"),
        (image_patches, "formula"),
        (kept_dimensions, "formula"),
        (counting_back, "causal window of 5"),
        (halo_blocks, ""),
    ],
)
def test_windows_become_a_mask_on_their_source(fn, mask):
    site = check_fused(fn, *(images() if fn in (image_patches, kept_dimensions) else qkv(N)), kernel="tiled")
    assert site.mask.startswith(mask) and site.mask != "none"


@pytest.mark.parametrize(
    "fn",
    [
        clamped(None),  # border keys count several times
        clamped(-20.0),
        sheared,
        lambda q, k, v: over_windows(q, k[:, :, shifted(N, 5, q)], v[:, :, shifted(N, 5, q).flip(0)]),
        lambda q, k, v: over_windows(q, k[:, :, shifted(N, 5, q) // 2], v[:, :, shifted(N, 5, q) // 2]),
        lambda q, k, v: over_windows(q, k[:, :, shifted(N, 5, q) - 3], v[:, :, shifted(N, 5, q) - 3]),
    ],
)
def test_windows_that_are_no_set_of_source_keys_keep_their_copies(fn):
    assert check_fused(fn, *qkv(N), kernel="tiled").mask == "none"


def banded(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(N, N, dtype=torch.bool).triu(1), -INF).softmax(-1) @ v


class StoredSlots(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("unused", (torch.rand(N, 5) < 0.3) & (torch.arange(5) > 0))

    def forward(self, q, k, v):
        index = shifted(N, 5, q)
        return over_windows(q, k[:, :, index], v[:, :, index], lambda s: s.masked_fill(self.unused, -INF))


@pytest.mark.parametrize(
    ("fn", "original", "frozen"),
    [
        (indexed, "tiny windows", False),
        (causal_unfold, "tiny windows", False),
        (lambda q, k, v: over_windows(q, k[:, :, shifted(N, 17, q)], v[:, :, shifted(N, 17, q)]), "windows", False),
        (StoredSlots(), "tiny windows", True),
        (sheared, "matrix", False),  # keeps its copies
        (banded, "matrix", False),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, torch.ones(N, N).tril() > 0), "sdpa", False),
    ],
)
def test_only_windows_confine_nan(fn, original, frozen, monkeypatch):
    found, match = [], rewriter.match
    monkeypatch.setattr(rewriter, "match", lambda *args: found.append(match(*args)) or found[-1])
    compiled(fn, kernel="tiled", frozen_masks=True)(*qkv(N))
    (wiring,) = (x.wiring for x in found)
    assert (wiring.original, wiring.spec.hints.frozen is not None) == (original, frozen)
    assert wiring.spec.confines_nan == ("windows" in original)


def test_tiny_windows_stay_copies_on_the_cpu():
    check_left_alone(indexed, *qkv(2100, batch=1), force=False, train=False, because="so few keys")


def test_starts_may_be_data():
    assert check_fused(from_stored_starts, *qkv(N), torch.randint(N, (N,)), kernel="tiled").mask.startswith("data")


def test_with_dynamic_shapes():
    check(indexed, *qkv(N), dynamic=True)
    q, k, v = qkv(N, batch=3)
    for x in (q, k, v):
        torch._dynamo.mark_dynamic(x, 0)
    assert "neighbourhood" in check_fused(indexed, q, k, v).mask


@needs_triton
def test_a_padded_source_is_visited_in_boxes():
    def f(q, k, v):
        k, v = (F.unfold(x, (7, 3), padding=(3, 1)).view(1, 16, 21, -1).permute(0, 3, 2, 1) for x in (k, v))
        return over_windows(q.flatten(2).mT, k, v)

    assert "boxes" in check_fused(f, *torch.randn(3, 1, 16, 8, 30, device=TRITON_DEVICE), kernel="triton").reason


def gated_by_slot(q, k, v):
    """The gate's formula is infinite just outside the window."""
    index, slots = shifted(N, 5, q), torch.arange(5).expand(2, 4, N, 5)
    weights = torch.einsum("...nd,...nwd->...nw", q, k[:, :, index]).softmax(-1) / (slots + 1)
    return torch.einsum("...nw,...nwd->...nd", weights, v[:, :, index])


@pytest.mark.parametrize("kernel", ["cpp", "tiled"])
def test_a_gate_counts_only_inside_its_window(kernel):
    assert "neighbourhood" in check_fused(gated_by_slot, *qkv(N), kernel=kernel).mask


@pytest.mark.parametrize("kernel", ["cpp", "tiled", "sdpa"])
@pytest.mark.parametrize("fn", [indexed, causal_unfold, on_two_axes, halo_blocks])
def test_nan_reaches_only_the_windows_that_hold_it(fn, kernel):
    fused = compiled(fn, kernel=kernel)
    check_fused(fn, *qkv(N), rewritten=fused)
    for operand, value in [(0, torch.nan), (1, torch.nan), (2, torch.nan), (2, INF)]:
        args = qkv(N)
        args[operand][0, 1, 20, 3] = value
        check(fn, *args, rewritten=fused)
        assert torch.equal(*(results(f, args, True)[0].isfinite() for f in (fn, fused)))
