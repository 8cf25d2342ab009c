"""`flash_attn_interface` as it is at the tag v2.8.3."""

from tests.doubles.flash import Kernel


def _flash_attn_forward(
    q, k, v, k_new, v_new, qv, out, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k, max_seqlen_q,
    max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary, q_descale, k_descale,
    v_descale, softmax_scale, causal, window_size=(-1, -1), *, softcap=0.0,
):  # fmt: skip
    packed = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return *Kernel(3, softmax_scale, causal, *window_size, packed, softcap).forward(q, k, v)[:2], None, None


def _flash_attn_backward(
    dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k, dq, dk,
    dv, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, deterministic=False,
):  # fmt: skip
    packed = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    Kernel(3, softmax_scale, causal, *window_size, packed, softcap).backward(
        dout, q, k, v, out, softmax_lse, (dq, dk, dv)
    )
