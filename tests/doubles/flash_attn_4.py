"""`flash_attn.cute.interface`."""

from tests.doubles.flash import Kernel


def _flash_attn_fwd(
    q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None,
    causal=False, softcap=None, window_size_left=None, window_size_right=None, return_lse=False,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    out, lse, _ = Kernel(4, softmax_scale, causal, *window, packed, softcap).forward(q, k, v)
    return out, lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, *, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
    window_size_right=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    deterministic=False,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    return Kernel(4, softmax_scale, causal, *window, packed, softcap).backward(dout, q, k, v, out, lse)
