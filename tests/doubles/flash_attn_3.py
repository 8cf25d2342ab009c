"""`flash_attn_interface`."""

from tests.doubles.flash import Kernel


def _flash_attn_forward(
    q, k, v, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, softmax_scale=None,
    causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    return *Kernel(3, softmax_scale, causal, *window, packed, softcap).forward(q, k, v)[:2], None, None


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    dq=None, dk=None, dv=None, softmax_scale=None, is_causal=False, window_size_left=-1, window_size_right=-1,
    softcap=0.0, deterministic=False,
):  # fmt: skip
    assert not deterministic or q.size(-1) <= 192
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    kernel = Kernel(3, softmax_scale, is_causal, *window, packed, softcap)
    kernel.backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv))
