import pytest
import torch

from attnrewrite.functional import cached_hstu_attention, hstu_attention
from tests.helpers import check, compiled
from tests.jagged import programs as p

LIMIT, LENGTHS = 140, [70, 0, 150, 3]
TARGETS = torch.tensor([4, 0, 80, 3], dtype=torch.int32)


def agree(plain, direct, args, device, **settings):
    args = [x.to(device) for x in args]
    settings = {name: x.to(device) if torch.is_tensor(x) else x for name, x in settings.items()}
    plain, direct = (lambda *xs, f=f: f(LIMIT, 0.3, *xs, **settings) for f in (plain, direct))
    check(plain, *args, rewritten=direct, wide=False)


@pytest.mark.parametrize("parts", p.mask_parts(TARGETS), ids=p.label)
@pytest.mark.thinned(5)
def test_every_mask(parts, kernel, device):
    agree(p.hstu, hstu_attention, (*p.tokens(230, 1), p.offsets_of(LENGTHS, start=2)), device, **parts)


@pytest.mark.parametrize("parts", p.mask_parts(TARGETS[:2], causal=()), ids=p.label)
def test_every_cached_mask(parts, kernel, device):
    args = torch.randn(10, 1, 16), *p.tokens(145, 1)[1:], p.offsets_of([140, 5], torch.int32)
    agree(p.cached_hstu, cached_hstu_attention, args, device, **parts)


@pytest.mark.parametrize("shape", [(), (40,)])
def test_learned_scales(shape, kernel, device):
    def direct(*args):
        return hstu_attention(*args[:-1], attn_scale=args[-1], sort_by_length=True)

    agree(p.hstu, direct, (*p.tokens(40), p.offsets_of([33, 7]), torch.rand(shape)), device)


@pytest.mark.parametrize("scale", [1.0, torch.tensor(1.0), torch.ones(40)], ids=["number", "scalar", "tokens"])
def test_a_scale_keeps_float16_in_range(scale, kernel, device):
    def run(f, limit):
        return lambda *args: 16 * f(limit, 0.3, *args, attn_scale=scale.to(device) if torch.is_tensor(scale) else scale)

    args = *((x / 10).half().to(device) for x in p.tokens(40)), p.offsets_of([33, 7]).to(device)
    check(
        lambda *xs: run(p.hstu, 33)(*(x.float() for x in xs[:3]), xs[3]).to(xs[0].dtype),
        *args,
        rewritten=run(hstu_attention, 2048),
    )


@pytest.mark.parametrize("huge", [2**31 - 1, 2**63 - 1, 2**64])
@pytest.mark.parametrize("name", ["max_attn_len", "contextual_seq_len", "min_full_attn_seq_len"])
def test_huge_settings_do_not_overflow(name, huge):
    args = 40, 0.3, *p.tokens(40), p.offsets_of([33, 7])
    expected = p.hstu(*args, **{"max_attn_len": 3, name: 1000})
    torch.testing.assert_close(hstu_attention(*args, **{"max_attn_len": 3, name: huge}), expected)


def test_grouped_heads_and_strided_slices(kernel, device):
    def split(f, repeats):
        def call(limit, alpha, x, offsets):
            k, v = (y.repeat_interleave(2, 1) if repeats else y for y in (x[:, 4:6], x[:, 6:, :5]))
            return f(limit, alpha, x[:, :4], k, v, offsets)

        return call

    agree(split(p.hstu, True), split(hstu_attention, False), (torch.randn(40, 8, 12), p.offsets_of([33, 7])), device)


def test_new_queries_that_no_token_matches_give_zeros():
    q, k, v = p.tokens(8)
    out = cached_hstu_attention(5, 0.3, q, k, v, p.offsets_of([2, 6]))
    assert (out.abs().sum((1, 2)) > 0).tolist() == [False, False, True, True, True, True, True, False]


def test_no_tokens():
    q, k, v = (x.requires_grad_() for x in p.tokens(0))
    out = hstu_attention(8, 0.3, q, k, v, torch.zeros(3, dtype=torch.int64))
    assert out.shape == (0, 2, 8) and torch.autograd.grad(out.sum(), k)[0].shape == k.shape


def test_dropout_needs_training():
    args = 40, 0.3, *p.tokens(40), p.offsets_of([33, 7])
    assert torch.equal(hstu_attention(*args, dropout_pr=0.5, training=False), hstu_attention(*args))
    assert not torch.equal(hstu_attention(*args, dropout_pr=0.5), hstu_attention(*args))


def test_compiles_to_one_graph_for_all_totals():
    def f(q, k, v, offsets):
        return hstu_attention(40, 0.3, q, k, v, offsets, max_attn_len=5)

    rewritten = torch.compile(f, backend="attnrewrite", fullgraph=True, dynamic=True)
    check(f, *p.tokens(40), p.offsets_of([33, 7]), rewritten=rewritten, wide=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(f, *p.tokens(23), p.offsets_of([3, 20]), rewritten=rewritten, wide=False)
    args = 40, 0.3, torch.randn(4, 2, 16), *p.tokens(40)[1:], p.offsets_of([33, 7])
    torch.testing.assert_close(compiled(cached_hstu_attention, dynamic=True)(*args), cached_hstu_attention(*args))


Q, K, V = p.tokens(10)
GOOD = {"max_seq_len": 8, "alpha": 0.3, "q": Q, "k": K, "v": V, "seq_offsets": p.offsets_of([4, 6])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q[None]}, r"q must be \[tokens, heads, dim\]"),
        ({"k": K[:, :1]}, "do not fit together"),
        ({"q": torch.randn(10, 3, 16)}, "do not divide"),
        ({"q": Q[:8]}, "differ in their number of tokens"),
        ({"seq_offsets": torch.tensor([0.0, 10.0])}, "int32 or int64"),
        ({"seq_offsets": torch.tensor([0])}, "one entry more"),
        ({"seq_offsets": torch.tensor([0, 7, 4, 10])}, "decrease after sequence 1"),
        ({"seq_offsets": torch.tensor([0, 11])}, "from 0 to 11, but there are 10 tokens"),
        ({"num_targets": torch.tensor([1])}, "1 entries for 2 sequences"),
        ({"attn_scale": torch.ones(3)}, "attn_scale must be"),
        ({"attn_scale": "1"}, "a number or a tensor"),
        ({"max_seq_len": 2**31}, "at most"),
        ({"max_seq_len": 0}, "at least 1"),
        ({"max_attn_len": 1.5}, "must be an integer"),
        ({"dropout_pr": 1.0}, "less than 1"),
        ({"alpha": float("nan")}, "finite"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hstu_attention(**GOOD | changes)


def test_a_query_count_that_the_batch_does_not_divide():
    with pytest.raises(ValueError, match="3 queries, which the batch of 2"):
        cached_hstu_attention(8, 0.3, Q[:3], K, V, GOOD["seq_offsets"])
