"""Which pads and unpads disappear, and that those which must stay do."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnrewrite
from tests.helpers import INF, check, check_fused, compiled, results
from tests.jagged import programs as p

LIMIT, LENGTHS = 24, [24, 0, 7, 1, 18]
TARGETS = torch.tensor([4, 0, 7, 0, 2])


def inputs(lengths=LENGTHS, dtype=torch.int64):
    return *p.tokens(sum(lengths)), p.offsets_of(lengths, dtype)


def silu(scores, offsets):
    return F.silu(scores).tril()


def check_unpadded(fn, *args, **options):
    """Nothing that has the padded length may be left of the queries, keys, values or scores."""
    graphs = []
    site = check_fused(fn, *args, wide=False, compiler=lambda graph, _: graphs.append(graph) or graph, **options)
    assert site.mask.startswith("jagged") and "stay" not in site.reason, site
    values = [node.meta.get("example_value") for node in graphs[-1].graph.nodes]
    floats = [x for x in values if torch.is_tensor(x) and x.is_floating_point()]
    assert not [x.shape for x in floats if x.ndim > 2 and x.size(-1) != 1 and LIMIT in map(int, x.shape)]
    return site


def check_padded(fn, *args, because=""):
    site = check_fused(fn, *args, wide=False)
    assert "jagged" not in site.mask and because in site.reason, site


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("spelling", p.SPELLINGS)
def test_spellings(spelling, dynamic, dtype):
    train = spelling != "torch"  # its unpad has no derivative
    fn = p.around(silu, LIMIT, *p.SPELLINGS[spelling])
    assert check_unpadded(fn, *inputs(dtype=dtype), train=train, dynamic=dynamic).mask == "jagged & causal"


@pytest.mark.parametrize("parts", p.mask_parts(TARGETS), ids=p.label)
def test_every_mask_with_a_sequence_that_is_too_long(parts):
    q, k, v = p.tokens(70)
    offsets = p.offsets_of([31, 0, 7, 1, 18], start=5)
    check_unpadded(lambda *args: p.hstu(LIMIT, 0.3, *args, **parts), q, k, v, offsets)


@pytest.mark.parametrize("shape", [(), (sum(LENGTHS),)])
def test_learned_scales(shape):
    check_unpadded(lambda *args: p.hstu(LIMIT, 0.3, *args), *inputs(), torch.rand(shape))


@pytest.mark.parametrize(
    ("spelling", "lengths"), [("fbgemm", [1]), ("fbgemm", [0, 1, 0]), ("gather", [19]), ("gather", [1, 1])], ids=str
)
def test_axes_of_one(spelling, lengths):
    check_unpadded(p.around(silu, LIMIT, *p.SPELLINGS[spelling]), *inputs(lengths))


def written_offsets(lengths, place=slice(1, None), fill=torch.zeros):
    offsets = fill(len(lengths) + 1, dtype=torch.int32)
    offsets[place] = lengths.cumsum(0)
    return offsets


@pytest.mark.parametrize(
    ("offsets_of", "jagged"),
    [
        (written_offsets, True),
        (lambda n: written_offsets(n, fill=torch.ones), False),
        (lambda n: written_offsets(n, slice(-1)).index_fill_(0, torch.tensor(3), 33), False),
        (lambda n: written_offsets(n).clamp_(min=1), False),
    ],
)
def test_offsets_that_are_written_into_zeros(offsets_of, jagged):
    def f(q, k, v, lengths):
        def weigh(scores, _):
            return scores.masked_fill(lengths.view(-1, 1, 1, 1) <= torch.arange(LIMIT), -INF).softmax(-1)

        return p.around(weigh, LIMIT, *p.SPELLINGS["fbgemm"])(q, k, v, offsets_of(lengths))

    (check_unpadded if jagged else check_padded)(f, *p.tokens(33), torch.tensor([24, 2, 7]))


@pytest.mark.parametrize("spelling", ["fbgemm", "gather"])
def test_within_a_checkpoint(spelling):
    fn = p.around(silu, LIMIT, *p.SPELLINGS[spelling])
    site = check_fused(lambda *args: checkpoint(fn, *args, use_reentrant=False), *inputs(), wide=False)
    assert site.mask == "jagged & causal" and "stay" not in site.reason


@pytest.mark.parametrize(
    "starts_of",
    [
        lambda n: written_offsets(n)[:-1],
        lambda n: F.pad(n.cumsum(0), (1, 0))[:-1],
        lambda n: torch.cat([n.new_zeros(1), n.cumsum(0)])[:-1],
        lambda n: n.cumsum(0) - n,
    ],
)
def test_code_that_starts_from_lengths_and_has_no_heads(starts_of):
    def f(x, lengths):
        starts, at, token = starts_of(lengths), torch.arange(LIMIT), torch.arange(x.size(0))
        real = at < lengths.clamp(max=LIMIT)[:, None]
        padded = x[(starts[:, None] + at) * real]
        out = (padded @ padded.mT).masked_fill(~real[:, None], -INF).softmax(-1) @ padded
        owner = torch.repeat_interleave(lengths, output_size=x.size(0))
        return out[owner, token - starts[owner]]

    assert check_unpadded(f, torch.randn(33, 16), torch.tensor([24, 2, 7])).mask == "jagged"


def test_grouped_heads_with_other_sequences_for_the_keys():
    def f(q, k, v, offsets, key_offsets):
        padded = p.pad_by_fbgemm(q, offsets, LIMIT).transpose(1, 2)
        k, v = (p.pad_by_fbgemm(x, key_offsets, 9).transpose(1, 2).repeat_interleave(2, 1) for x in (k, v))
        return p.unpad_by_fbgemm((F.silu(padded @ k.mT) @ v).transpose(1, 2), offsets, q.size(0))

    key_offsets = p.offsets_of([3, 9, 0, 12, 5])
    check_unpadded(f, torch.randn(50, 4, 16), *p.tokens(29)[1:], p.offsets_of(LENGTHS), key_offsets)


def test_projections_that_end_in_an_activation():
    def f(x, weight, offsets):
        return p.around(silu, LIMIT)(*F.silu(x @ weight).view(-1, 3, 2, 16).unbind(1), offsets)

    check_unpadded(f, torch.randn(50, 8), torch.randn(8, 96) / 3, p.offsets_of(LENGTHS))


def test_an_existing_sdpa_call():
    def f(q, k, v, offsets):
        padded = (p.pad_by_gather(x, offsets, LIMIT).transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*padded, p.is_real(offsets, LIMIT)[:, None, None])
        return p.unpad_by_gather(out.transpose(1, 2), offsets, q.size(0))

    check_unpadded(f, *inputs([24, 3, 7]))


def test_a_padded_result_keeps_only_its_queries_padded():
    site = check_fused(p.around(silu, LIMIT, unpad=lambda x, *_: x), *inputs())
    assert site.mask.startswith("jagged") and "queries stay padded" in site.reason


def test_queries_that_change_after_the_pad_stay_padded_alone():
    def f(q, k, v, offsets):
        padded, k, v = (p.pad_by_fbgemm(x, offsets, LIMIT).transpose(1, 2) for x in (q, k, v))
        out = F.silu(padded * torch.arange(LIMIT)[:, None].cos() @ k.mT) @ v
        return p.unpad_by_fbgemm(out.transpose(1, 2), offsets, q.size(0))

    site = check_fused(f, *inputs(), wide=False)
    assert site.mask == "jagged" and "queries stay padded, as `mul`" in site.reason


def test_a_kernel_without_jagged_tokens_gets_padded_ones():
    fn = p.around(lambda s, _: s.masked_fill(torch.ones(LIMIT, LIMIT).triu(1) > 0, -INF).softmax(-1), LIMIT)
    assert check_fused(fn, *inputs(), kernel="sdpa").mask == "causal"


def shifted_pad(x, offsets, limit):
    return x[(p.rows_of(offsets, limit) + 1).clamp(max=x.size(0) - 1)] * p.is_real(offsets, limit)[..., None, None]


def early_clamp(x, offsets, limit):
    return x[p.rows_of(offsets, limit).clamp(max=x.size(0) - 2)] * p.is_real(offsets, limit)[..., None, None]


def short_zeroing(x, offsets, limit):
    return p.gather_only(x, offsets, limit) * (offsets.diff()[:, None] - 1 > torch.arange(LIMIT))[..., None, None]


def long_zeroing(x, offsets, limit):
    return p.gather_only(x, offsets, limit) * (offsets.diff()[:, None] >= torch.arange(LIMIT))[..., None, None]


@pytest.mark.parametrize(
    ("pad", "because"),
    [
        (shifted_pad, "not known to put each token"),
        (early_clamp, "not known to put each token"),
        (short_zeroing, "changes the padded tokens"),
        (long_zeroing, "not known to be masked"),
        (p.gather_only, "not known to be masked"),
        (lambda *args: p.pad_by_fbgemm(*args, fill=1.0), "not known to be masked"),
    ],
)
def test_padding_that_counts_stays(pad, because):
    check_padded(p.around(lambda s, _: F.silu(s), LIMIT, pad), *inputs(), because=because)


def test_other_lengths_than_those_of_the_offsets_prove_nothing():
    def weigh(scores, offsets, lengths):
        return scores.masked_fill(lengths.view(-1, 1, 1, 1) <= torch.arange(LIMIT), -INF).softmax(-1)

    check_padded(p.around(weigh, LIMIT), *inputs(), torch.tensor([24, 3, 9, 1, 20]), because="not known to be masked")


def test_values_with_other_offsets_stay_padded():
    def f(q, k, v, offsets, others):
        q, k, v = (p.pad_by_fbgemm(*x, LIMIT).transpose(1, 2) for x in ((q, offsets), (k, offsets), (v, others)))
        return F.silu(q @ k.mT) @ v

    check_padded(f, *inputs(), p.offsets_of(LENGTHS[::-1]), because="other offsets")


def reversed_unpad(x, offsets, total):
    token = torch.arange(total)
    owner = torch.searchsorted(offsets, token, right=True) - 1
    return x[owner, offsets[owner + 1] - 1 - token]


def left_sided_unpad(x, offsets, total):
    token = torch.arange(total)
    owner = (torch.searchsorted(offsets, token) - 1).clamp(min=0)
    return x[owner, (token - offsets[owner]) % LIMIT]


def unpad_after_an_edit(x, offsets, total):
    offsets[1:3] -= 2
    return p.unpad_by_fbgemm(x, offsets, total)


@pytest.mark.parametrize(
    "unpad",
    [
        reversed_unpad,
        left_sided_unpad,
        unpad_after_an_edit,
        lambda x, offsets, total: p.unpad_by_fbgemm(x, offsets // 2, total),
        lambda x, offsets, total: p.unpad_by_fbgemm(x, offsets, total) + x.sum(),
    ],
)
def test_other_unpads_stay(unpad):
    site = check_fused(p.around(silu, LIMIT, p.pad_by_fbgemm, unpad), *inputs(), wide=False, train=False)
    assert "queries stay padded" in site.reason


def test_a_new_total_compiles_nothing():
    fn = p.around(silu, LIMIT)
    rewritten = compiled(fn, dynamic=True)
    with attnrewrite.record() as report:
        for lengths in ([3, 9, 2], [24, 0, 8], [5, 5, 5, 6]):
            check(fn, *inputs(lengths), rewritten=rewritten)
    assert [site.mask for site in report.sites] == ["jagged & causal"]


def test_inductor_and_verify():
    fn = lambda *args: p.hstu(LIMIT, 0.3, *args, num_targets=TARGETS)  # noqa: E731
    assert check_fused(fn, *inputs(), wide=False, compiler="inductor", verify=True).mask.startswith("jagged")


def test_the_unpadded_result_may_be_edited():
    def f(*args):
        return p.around(lambda s, _: s.softmax(-1), LIMIT)(*args).mul_(2)

    check_unpadded(f, *inputs())


def test_a_gather_that_cannot_hold_a_sequence_raises_as_eager_does():
    fn, args = p.around(silu, LIMIT), inputs([5, 30])
    with pytest.raises(IndexError):
        fn(*args)
    with pytest.raises(ValueError, match="30 tokens, but the padded or maximum length is 24"):
        results(compiled(fn), args, False)
