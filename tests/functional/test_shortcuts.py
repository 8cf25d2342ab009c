"""Calls of `attention` that skip the checks and the planner, because one like them has run."""

from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from attnrewrite.functional import attention, general
from tests.helpers import TRITON_DEVICE, needs_triton
from tests.jagged.programs import offsets_of

pytestmark = needs_triton


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """Counts the calls that take the long way."""
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    monkeypatch.setattr(general, "checked", spy := mock.Mock(wraps=general.checked))
    return spy


def tokens(queries, keys, batch=(1,), heads=2, dim=16):
    return [torch.randn(*batch, n, h, dim, device=TRITON_DEVICE) for n, h in ((queries, heads), (keys, 1), (keys, 1))]


def assert_right(checks, *args, **options):
    got = attention(*args, **options)
    with mock.patch.dict("os.environ", ATTNREWRITE_KERNEL="tiled"):
        want = attention(*args, **options)
    checks.call_count -= 1
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-4)
    assert all(x.is_contiguous() for x in (got if isinstance(got, tuple) else [got]))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (5, 2), "return_lse": True}], ids=str)
def test_new_lengths_take_the_shortcut_where_the_mask_stays_the_same(options, checks):
    for queries, keys in [(20, 20), (23, 23), (31, 31), (18, 18)]:
        assert_right(checks, *tokens(queries, keys), **options)
    assert checks.call_count == 2  # for the exact plan, and for the general one
    for queries, keys in [(20, 25), (25, 20), (1, 30), (1, 1), (21, 21)]:
        assert_right(checks, *tokens(queries, keys), **options)


def test_packed_sequences(checks):
    for lengths in ([5, 20], [9, 21], [11, 11], [3, 0, 25]):
        offsets = offsets_of(lengths).to(TRITON_DEVICE)
        assert_right(checks, *tokens(sum(lengths), sum(lengths), ()), causal=True, cu_seqlens_q=offsets)
    assert checks.call_count == 2  # for the exact plan, and for the general one
    other = offsets_of([10, 10, 8]).to(TRITON_DEVICE)
    for keys in (offsets, other, offsets):
        assert_right(checks, *tokens(28, 28, ()), causal=True, cu_seqlens_q=offsets, cu_seqlens_k=keys, max_seqlen_q=25)
    assert_right(checks, *tokens(0, 0, ()), causal=True, cu_seqlens_q=offsets * 0)


def test_a_plan_serves_no_call_with_further_arguments(checks):
    args, ones = tokens(9, 9), torch.ones(2, device=TRITON_DEVICE)
    for _ in range(2):
        for options in ({}, {"softcap": 1.0}, {"softcap": 2.0}):
            assert_right(checks, *args, **options)
    assert checks.call_count == 3
    table, lengths = ones[:1, None].long() - 1, ones[:1].long()
    for options in (
        {"bias": args[1][0, :, 0, 0]},
        {"sinks": ones},
        {"score_mod": lambda s, b, h, i, j: -s},
        {"page_table": table, "seqused_k": lengths},
    ):
        assert_right(checks, *args, **options)
    for options in ({"aux_tensors": [ones]}, {"seqused_k": lengths}):
        with pytest.raises(ValueError, match="needs"):
            attention(*args, **options)


def test_a_length_in_a_tensor_takes_the_shortcut(checks):
    offsets = offsets_of([5, 9]).to(TRITON_DEVICE)
    for limit in (9, offsets.diff().max()):
        assert_right(checks, *tokens(14, 14, ()), cu_seqlens_q=offsets, max_seqlen_q=limit)
    assert checks.call_count == 1


def test_other_layouts_and_scales(checks):
    q, k, v = tokens(20, 20, dim=32)
    for scale in (None, 0.3, 0.4, -0.5):
        for part in (slice(16), slice(1, 17), slice(0, 32, 2), slice(12)) if scale is None else [slice(16)] * 2:
            assert_right(checks, q[..., part], k[..., part], v[..., part], scale=scale)


def test_bad_arguments_still_raise():
    (q, k, v), offsets = tokens(20, 20), offsets_of([5, 15]).to(TRITON_DEVICE)
    for n in (24, 20):
        attention(*tokens(n, n), causal=True), attention(*tokens(n, n, ()), cu_seqlens_q=offsets, max_seqlen_q=20)
    for args in [(q, k, v[:, :9]), (q[:, :0], k, v), (q[:0], k[:0], v[:0]), (q, k[0], v), (q, k.half(), v), (q, k, 1)]:
        with pytest.raises((ValueError, TypeError)):
            attention(*args, causal=True)
    with pytest.raises(TypeError, match="dense"):
        attention(q.to_sparse(), k, v, causal=True)
    with pytest.raises(TypeError, match="True or False"):
        attention(q, k, v, causal=1)
    for bad, limit in [
        (offsets[:1], 20),
        (offsets.float(), 20),
        (offsets, -1),
        (offsets, 20.0),
        (offsets.tolist(), 20),
    ]:
        with pytest.raises((ValueError, TypeError)):
            attention(q[0], k[0], v[0], cu_seqlens_q=bad, max_seqlen_q=limit)


def test_whatever_must_see_the_call_does(checks):
    q, k, v = tokens(20, 20)
    attention(q, k, v)
    assert attention(q, k, v.clone().requires_grad_()).requires_grad
    with torch.autocast(TRITON_DEVICE, torch.float16):
        assert attention(q, k, v).dtype == torch.float16
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(attention(q, k, forward_ad.make_dual(v, v)))
    torch.testing.assert_close(tangent, out)
    with FlopCounterMode(display=False):
        attention(q, k, v)
    assert checks.call_count == 5


@pytest.mark.filterwarnings("error:attnrewrite")
def test_plans_are_made_for_a_subclass_of_tensor(checks):
    class Tagged(torch.Tensor):
        pass

    for keys in (300, 310, 330):
        assert_right(checks, *(x.as_subclass(Tagged) for x in tokens(1, keys)), window=(200, 0))


def test_a_window_of_floats_is_refused_after_an_equal_one_of_ints():
    attention(*(qkv := tokens(20, 20)), window=(5, 2))
    with pytest.raises((TypeError, ValueError), match="window"):
        attention(*qkv, window=(5.0, 2))


def test_a_view_that_negates(checks):
    q, k, v = tokens(20, 20)
    values = torch.complex(v, v).conj().imag
    assert_right(checks, q, k, torch.complex(v, v).imag)
    assert_right(checks, q, k, values)
