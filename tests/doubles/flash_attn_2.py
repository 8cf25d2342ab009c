"""`flash_attn.flash_attn_interface`."""

from tests.doubles.flash import Kernel

USE_TRITON_ROCM = False


def _flash_attn_forward(
    q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
    return_softmax,
):  # fmt: skip
    settings = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    return _flash_attn_varlen_forward(q, k, v, None, None, None, None, *settings, return_softmax)


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
):  # fmt: skip
    assert not return_softmax
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    kernel = Kernel(2, softmax_scale, causal, *window, packed, softcap, dropout_p, alibi_slopes)
    out, lse, state = kernel.forward(q, k, v)
    return out, lse, q.new_empty(0), state


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left, window_size_right,
    softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    settings = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv
    _flash_attn_varlen_backward(*tensors, None, None, None, None, *settings, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic, rng_state=None,
):  # fmt: skip
    packed, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    kernel = Kernel(2, softmax_scale, causal, *window, packed, softcap, dropout_p, alibi_slopes)
    kernel.backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), rng_state)
