"""`score_mod`, the bias, the cap, sinks, and functions with auxiliary tensors, against plain code."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from attnrewrite.functional import attention, changing, mask_mods
from attnrewrite.runtime import fused
from tests.functional.reference import assert_like, reference
from tests.functional.test_attention import OURS, offsets, tensors
from tests.helpers import INF

QUERIES, KEYS = [20, 0, 9, 3], [7, 4, 30, 0]
# name -> (the shape of a learned tensor, the options that use it)
OPTIONS = {
    "cap": ((), lambda w: {"softcap": 1.5, "causal": True}),
    "bias": ((2, 20, 30), lambda w: {"bias": w}),
    "sinks": ((2,), lambda w: {"sinks": w, "causal": True}),
    "table": ((2, 60), lambda w: {"score_mod": lambda s, b, h, i, j: s + w[h, j - i]}),
    "all in their order": (
        (2, 30),
        lambda w: {
            "softcap": 2.0,
            "bias": w[:, None],
            "score_mod": lambda s, b, h, i, j: torch.where(j == 2, -INF, s * w[h, 0].exp() - (i - j).abs() / (9 + b)),
            "mask_mod": lambda b, h, i, j: w[0, j] > -1,
            "sinks": w[:, 1],
            "window": (12, 3),
            "return_lse": True,
        },
    ),
}
SCORE_MODS = {
    "ALiBi": lambda s, b, h, i, j: s + torch.exp2(-(h + 1) * 8.0 / 2) * (j - i) + 2 ** (-h.float()) * abs(j - 3),
    "powers": lambda s, b, h, i, j: s**3 / 9 - (i - j) ** 2 / 50 + (1 + s.square()) ** -0.5 + 3 / (2 + s**2),
    "kinks": lambda s, b, h, i, j: F.relu(s).clamp(max=1.5) + s.clamp_min(-0.5) + torch.minimum(s, j / 9) + s.abs(),
    "smooth": lambda s, b, h, i, j: F.silu(s) + (1 - s.sigmoid()).sqrt() + (j + 1).log2() * torch.tanh(s),
    "fills": lambda s, b, h, i, j: s.masked_fill(j > i + 4, -1e9).where(j != 3, torch.full_like(s, -INF)),
    "by the score": lambda s, b, h, i, j: torch.where(s > 0, s, s * 0.1).to(s.dtype),
    "no score": lambda s, b, h, i, j: (i - j).abs().float().neg(),
}


def compare(name, packed, device="cpu", dtype=torch.float32, wrap=lambda fn: fn, train=True):
    shape, options = OPTIONS[name]
    layout = {"cu_seqlens_q": offsets(QUERIES, device), "cu_seqlens_k": offsets(KEYS, device)} if packed else {}
    layout |= {"max_seqlen_q": 20, "max_seqlen_k": 30} if packed else {}
    sizes = ([sum(QUERIES)], [sum(KEYS)]) if packed else ([2, 20], [2, 30])
    args = *tensors(*sizes, kv_heads=1, dtype=dtype, device=device), torch.randn(shape).to(device, dtype)
    ours = wrap(lambda q, k, v, w: attention(q, k, v, **layout, **options(w)))
    assert_like(ours, lambda q, k, v, w: reference(q, k, v, **layout, **options(w)), args, train)


@OURS
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.thinned(3)
def test_outputs_and_gradients(name, packed, kernel, device, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    compare(name, packed, device)


@pytest.mark.parametrize("name", ["cap", "bias", "sinks"])
def test_the_planners_choice_in_half_precision(name):
    compare(name, False, dtype=torch.bfloat16)
    compare(name, False, dtype=torch.bfloat16, train=False)


@pytest.mark.parametrize("packed", [False, True])
def test_one_graph(packed):
    compare(
        "all in their order", packed, wrap=partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=packed)
    )


@pytest.mark.parametrize("name", SCORE_MODS)
def test_what_a_score_mod_may_do(name, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    ours, plain = (partial(fn, score_mod=SCORE_MODS[name]) for fn in (attention, reference))
    assert_like(ours, plain, args := tensors([2, 20]))
    assert_like(torch.compile(ours, backend="eager", fullgraph=name != "ALiBi"), plain, args)


def test_a_sink_after_the_same_call_without_one():
    args, sinks = tensors([1, 9]), torch.tensor([1.0, -INF])
    attention(*args)
    torch.testing.assert_close(attention(*args, sinks=sinks), reference(*args, sinks=sinks))


@pytest.mark.parametrize("keys", [0, 5])
def test_sinks_of_minus_infinity_beside_queries_without_keys(keys):
    layout = {"cu_seqlens_q": offsets([4, 5]), "cu_seqlens_k": offsets([0, keys]), "return_lse": True}
    ours, plain = (lambda q, k, v, w, fn=fn: fn(q, k, v, sinks=w, **layout) for fn in (attention, reference))
    assert_like(ours, plain, [*tensors([9], [keys]), torch.tensor([0.5, -INF])])


@pytest.mark.parametrize("kernel", ["cpp", "tiled", "sdpa"])
def test_a_bias_that_hides_every_key(kernel, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", kernel)
    bias = torch.randn(2, 20, 30).index_fill(1, torch.tensor(3), -INF).index_fill(2, torch.tensor(0), -INF)
    assert_like(partial(attention, bias=bias.double()), partial(reference, bias=bias), tensors([2, 20], [2, 30]))


def test_numbers_in_a_score_mod_build_two_kernels(monkeypatch):
    specs, text_of = set(), fused.route_text
    changing._history.cache_clear()
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    monkeypatch.setattr(fused, "route_text", lambda route: specs.add(route.spec) or text_of(route))
    for n in range(1, 5):
        mods = {"score_mod": lambda s, b, h, i, j, n=n: s * (n / 3) + j % n, "mask_mod": lambda b, h, i, j, n=n: j != n}
        assert_like(partial(attention, **mods), partial(reference, **mods), tensors([1, 9]))
    assert len(specs) == 2


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_auxiliary_tensors(packed, compiles, monkeypatch):
    """Block-causal video attention: special tokens, in block -1, see and are seen by all."""

    def mask_mod(b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
        row, column = aux_tensors[0][seqlen_info.offset_q + q_idx], aux_tensors[0][seqlen_info.offset_k + kv_idx]
        return ((column <= row) | (row < 0)) & (kv_idx != seqlen_info.seqlen_k - 2)

    def score_mod(score, b, h, q_idx, kv_idx, seqlen_info, aux_tensors):
        return score * aux_tensors[1][h] * 9 / seqlen_info.seqlen_q

    def ours(q, k, v, gains):
        return attention(q, k, v, mask_mod=mask_mod, score_mod=score_mod, aux_tensors=[blocks, gains], **layout)

    def plain(q, k, v, gains):
        def mask_mod(b, h, i, j):
            row, column = blocks[starts[b] + i], blocks[starts[b] + j]
            return ((column <= row) | (row < 0)) & (j != lengths[b] - 2)

        return reference(
            q, k, v, mask_mod=mask_mod, score_mod=lambda s, b, h, i, j: s * gains[h] * 9 / lengths[b], **layout
        )

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    monkeypatch.setattr(mask_mods, "stored", None)
    blocks = (torch.arange(20) + 2) // 4 - 1
    starts, lengths = torch.tensor([[0, 13], [13, 7]] if packed else [[0, 0], [20, 20]])
    layout = {"cu_seqlens_q": offsets([13, 7])} if packed else {}
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours
    assert_like(ours, plain, [*tensors([20] if packed else [2, 20]), torch.rand(2) + 0.5])


def test_six_arguments_without_auxiliary_tensors_in_a_stored_mask():
    layout = {"cu_seqlens_q": offsets([13, 7])}
    ours = partial(attention, mask_mod=lambda b, h, i, j, info, aux: (j + info.seqlen_k).sin() > 0, **layout)
    assert_like(
        ours, partial(reference, mask_mod=lambda b, h, i, j: (j + 13 - 6 * b).sin() > 0, **layout), tensors([20])
    )


@pytest.mark.parametrize("convert", [torch.tensor, np.int64])
def test_lengths_that_are_not_python_integers(convert):
    layout = {"cu_seqlens_q": offsets([13, 7]), "max_seqlen_q": convert(13), "max_seqlen_k": convert(15)}
    assert_like(partial(attention, **layout), partial(reference, **layout), tensors([20]))


def test_a_length_in_a_tensor_breaks_no_graph_and_is_checked():
    ends, args = offsets([13, 7]), tensors([20])
    call = torch.compile(
        lambda n: attention(*args, cu_seqlens_q=ends, max_seqlen_q=n), backend="aot_eager", fullgraph=True
    )
    torch.testing.assert_close(call(ends.diff().max()), reference(*args, cu_seqlens_q=ends))
    with pytest.raises(RuntimeError, match="longer than max_seqlen_q"):
        call(ends.diff().min())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": -1.0}, "softcap must be positive"),
        ({"softcap": INF}, "softcap must be a finite number"),
        ({"bias": torch.ones(9, 9, dtype=torch.bool)}, "bias must be a dense floating-point tensor, not torch.bool"),
        ({"bias": torch.ones(3, 9, 9)}, r"shape \(3, 9, 9\) does not broadcast to the scores' \(2, 2, 9, 9\)"),
        ({"bias": torch.ones(9, 10)}, "does not broadcast"),
        ({"bias": torch.ones(1, 1, 1, 9, 9)}, "does not broadcast"),
        ({"bias": torch.ones(9, 9, device="meta")}, "bias is on meta"),
        ({"sinks": torch.ones(3)}, "each of the 2 heads"),
        ({"sinks": 1.0}, "sinks must be a dense floating-point tensor"),
        ({"score_mod": 2.0}, r"function of \(score, b, h, i, j\)"),
        ({"score_mod": lambda s, b, h, i, j: s > 0}, "floating-point tensor, not torch.bool"),
        ({"score_mod": lambda s, b, h, i, j: s.sin()}, "score_mod uses `sin`"),
        ({"score_mod": lambda s, b, h, i, j: s**1.7}, "score_mod uses `pow` in this form"),
        ({"score_mod": lambda s, b, h, i, j: s + (j / 3).long()}, "score_mod uses `long` in this form"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(9)}, "`add` on a whole tensor"),
        ({"score_mod": lambda s, b, h, i, j: s if i > 0 else -s}, "score_mod gets tensors"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(4)[j]}, r"score_mod indexes .* \(4,\) by 9 keys"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(9)[i + j]}, "score_mod indexes .* out of range"),
        ({"aux_tensors": [torch.ones(1)]}, "needs a mask_mod or a score_mod"),
        ({"aux_tensors": torch.ones(1), "mask_mod": lambda *args: None}, "must be a list of tensors"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        attention(*tensors([2, 9]), **options)


def test_a_packed_sequence_that_is_longer_than_the_bias():
    with pytest.raises(ValueError, match="a sequence has 13 tokens"):
        attention(*tensors([20]), cu_seqlens_q=offsets([13, 7]), bias=torch.ones(12, 12))
