"""`flash_attn.cute.interface`."""

from tests.doubles.flash import Kernel
from tests.doubles.flash_mods import BlockSparseTensorsTorch, ModdedKernel

__all__ = ["BlockSparseTensorsTorch"]


def _flash_attn_fwd(
    q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None,
    causal=False, softcap=None, window_size_left=None, window_size_right=None, learnable_sink=None, pack_gqa=None,
    score_mod=None, mask_mod=None, block_sparse_tensors=None, return_lse=False, aux_tensors=None, config=None,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    kernel = Kernel(4, softmax_scale, causal, *window, packed, softcap)
    if softcap or cu_seqlens_q is not None:
        out, lse, _ = kernel.forward(q, k, v)
    else:
        modded = ModdedKernel(kernel, score_mod, mask_mod, aux_tensors, block_sparse_tensors)
        out, lse = modded.forward(q, k, v, learnable_sink)
    return out, lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, *, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
    window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    deterministic=False, score_mod=None, score_mod_bwd=None, mask_mod=None, aux_tensors=None,
    block_sparse_tensors=None, config=None,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    kernel = Kernel(4, softmax_scale, causal, *window, packed, softcap)
    if softcap or cu_seqlens_q is not None:
        return kernel.backward(dout, q, k, v, out, lse)
    assert not (deterministic and block_sparse_tensors)
    modded = ModdedKernel(kernel, score_mod, mask_mod, aux_tensors, block_sparse_tensors)
    return modded.backward(dout, q, k, v, out, lse, score_mod_bwd)
