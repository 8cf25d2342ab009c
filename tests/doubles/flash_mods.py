"""FlashAttention 4 with mods, block sparsity and sinks. Like the kernel, it works on whole tiles and in bits."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attnrewrite.kernels import Target
from tests.doubles import cutlass, maths
from tests.doubles.flash import Kernel

TILE = 256
LOG2_E = torch.tensor(math.log2(math.e))


class BlockSparseTensorsTorch(NamedTuple):
    mask_block_cnt: torch.Tensor
    mask_block_idx: torch.Tensor
    full_block_cnt: torch.Tensor
    full_block_idx: torch.Tensor
    block_size: tuple[int, int]

    def kinds(self, queries, keys, by_key):
        """For each pair, whether its block is listed as partial, and whether as full."""
        blocks = [-(-n // side) for n, side in zip((queries, keys), self.block_size, strict=True)]
        lines, entries = reversed(blocks) if by_key else blocks
        for counts, indices in (self[:2], self[2:4]):
            assert counts.dtype == indices.dtype == torch.int32 and counts.stride(-1) == indices.stride(-1) == 1
            assert counts.shape == indices.shape[:3] and indices.shape[2:] == (lines, entries)
            used = torch.arange(entries) < counts[..., None]
            assert (indices.diff() > 0)[used[..., 1:]].all() and (indices[used] < entries).all()
            listed = F.one_hot(indices.long().where(used, entries), entries + 1).any(-2)[..., :entries]
            listed = listed.mT if by_key else listed
            listed = listed.repeat_interleave(self.block_size[0], 2).repeat_interleave(self.block_size[1], 3)
            yield listed[..., :queries, :keys]


@dataclass
class ModdedKernel:
    plain: Kernel
    score_mod: Any
    mask_mod: Any
    aux_tensors: list[torch.Tensor] | None
    blocks: BlockSparseTensorsTorch | None

    def forward(self, q, k, v, sink):
        self.plain.check(q, k, v)
        q, k, wide_v = _wide(q, k, v)
        logits = self._logits(q @ k.mT, by_key=False)
        if sink is not None:
            assert sink.shape == (q.size(1),) and sink.stride() == (1,)
            logits = torch.cat([logits, sink.view(-1, 1, 1).expand(*logits.shape[:3], 1)], -1)
        peak = logits.amax(-1, keepdim=True).nan_to_num(0.0, math.inf, 0.0) * LOG2_E
        weights = _exp2_of_bits(logits, peak)
        total = weights.sum(-1, keepdim=True)
        out = weights[..., : k.size(2)].to(v.dtype).float() @ wide_v / total.where(total > 0, 1.0)
        lse = ((peak + total.log2()) / LOG2_E).where(total > 0, -math.inf)
        return out.to(v.dtype).transpose(1, 2).contiguous(), lse[..., 0]

    def backward(self, grad, q, k, v, out, lse, score_mod_bwd):
        assert lse.shape == q.transpose(1, 2).shape[:3] and (score_mod_bwd is None) == (self.score_mod is None)
        self.plain.check(q, k, v, grad, out)
        wide_q, wide_k, wide_v, out, grad = _wide(q, k, v, out, grad)
        products = wide_q @ wide_k.mT
        weights = _exp2_of_bits(self._logits(products, by_key=True), lse.nan_to_num(neginf=0.0)[..., None] * LOG2_E)
        slopes = weights * (grad @ wide_v.mT - (grad * out).sum(-1, keepdim=True))
        if score_mod_bwd:
            slopes = call_mod(score_mod_bwd, self.aux_tensors, products.shape, slopes, products * self.plain.scale)
        slopes = slopes * self.plain.scale
        dk, dv = (x.unflatten(1, (k.size(2), -1)).sum(2) for x in (slopes.mT @ wide_q, weights.mT @ grad))
        return [x.to(q.dtype).transpose(1, 2).contiguous() for x in (slopes @ wide_k, dk, dv)]

    def _logits(self, products, by_key):
        window = self.plain.left, 0 if self.plain.causal else self.plain.right
        logits, keep = products * self.plain.scale, maths.band(*products.shape[2:], *window)
        if self.score_mod:
            logits = call_mod(self.score_mod, self.aux_tensors, products.shape, logits)
        if self.mask_mod:
            assert window == (None, None)
            keep = call_mod(self.mask_mod, self.aux_tensors, products.shape)
        if self.blocks:
            assert self.blocks.block_size[0] % (128 if Target.of(products.device).is_hopper else 256) == 0
            partial, full = self.blocks.kinds(*products.shape[2:], by_key)
            assert not (partial & full).any()
            keep = full | (partial & keep)
        return logits.masked_fill(~keep, -math.inf)


def call_mod(mod, aux_tensors, shape, *scores):
    assert mod.__cute_hash__
    queries, keys = shape[2:]
    padded = *shape[:2], queries + -queries % TILE, keys + -keys % TILE
    scores = [cutlass.Float32(F.pad(x, (0, -keys % TILE, 0, -queries % TILE))) for x in scores]
    position = [cutlass.Int32(torch.arange(n).view(-1, *[1] * (3 - axis))) for axis, n in enumerate(padded)]
    vectors = [cutlass.Vector([x], type(x)) for x in (*scores, *position)]
    lengths = SimpleNamespace(seqlen_q=cutlass.Int32(queries), seqlen_k=cutlass.Int32(keys))
    tensors = [cutlass.Auxiliary(x) for x in aux_tensors or ()]
    if scores:
        (result,) = mod(*vectors[:-2], q_idx=vectors[-2], kv_idx=vectors[-1], seqlen_info=lengths, aux_tensors=tensors)
    else:
        (result,) = mod(*vectors, lengths, tensors)
    return result.value.expand(padded)[..., :queries, :keys]


def _wide(q, *others):
    return [x.float().transpose(1, 2).repeat_interleave(q.size(2) // x.size(2), 1) for x in (q, *others)]


def _exp2_of_bits(logits, peak):
    """The kernel fuses the product and the difference, so only the peak is rounded."""
    return (logits.double() * LOG2_E.double() - peak.double()).float().exp2()
