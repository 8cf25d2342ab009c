"""Each piece of advice is followed here, and the site must then fuse."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.distributed.fake_pg import FakeStore

import attnrewrite
from attnrewrite.patterns import Advice
from attnrewrite.planning import planner
from tests.helpers import INF, compiled, padding, qkv, scores
from tests.jagged import programs as jagged
from tests.offline.models import Wrapped
from tests.patterns.algebra import STATES

LIMIT = 24


def sites_of(fn, *args, **options):
    torch._dynamo.reset()
    with attnrewrite.record() as report:
        compiled(fn, **options)(*args)
    return report.sites


def learned(tensors):
    return [x.requires_grad_(x.is_floating_point()) for x in tensors]


def masked():
    return *qkv(), padding([9, 0], 24)


def weighing(weights):
    """From a function of the scores and of further arguments."""
    return lambda q, k, v, *rest: weights(scores(q, k), *rest) @ v


def over_sum(e):
    return e / e.sum(-1, keepdim=True)


def shifted(s):
    return s - s.amax(-1, keepdim=True).detach()


def overwritten(s):
    s[..., :2] = -INF
    return s.softmax(-1)


def edits_the_keys(edit, early):
    def attention(q, k, v):
        k = k.clone()
        weights = scores(q, k).softmax(-1)
        edited = edit(k) if early else None
        out = weights @ v
        return out, edited if early else edit(k)

    return attention


def with_its_peak(peak):
    return lambda q, k, v, *bias: ((s := sum(bias, scores(q, k))).softmax(-1) @ v, peak(s))


def cut_to(checks):
    def attention(q, k, v, length):
        n = length.max().item()
        torch._check(n >= 0), torch._check(n <= 24)
        if checks:
            torch._check(n > 0)
        return scores(q, k[:, :, :n]).softmax(-1) @ v[:, :, :n]

    return attention


def in_bits(fill):
    return lambda q, k, v, keep: STATES["logsumexp_in_bits"](scores(q, k).masked_fill(~keep, fill), v)


def with_state(logits):
    return lambda q, k, v, keep: STATES["whole_state"](logits(q @ k.mT, keep), v)


def padded(pad=jagged.pad_by_gather, weigh=lambda s, offsets: F.silu(s)):
    return jagged.around(weigh, LIMIT, pad)


def masks_the_padding(s, offsets):
    return F.silu(s) * jagged.is_real(offsets, LIMIT)[:, None, None]


def pad_clamped_early(x, offsets, limit):
    return x[jagged.rows_of(offsets, limit).clamp(max=x.size(0) - 2)] * jagged.is_real(offsets, limit)[..., None, None]


def positions(x, offsets):
    token = torch.arange(x.size(0))
    return (token - offsets[torch.searchsorted(offsets, token, right=True) - 1])[:, None, None]


def tokens():
    return *jagged.tokens(30), jagged.offsets_of([7, 20, 3])


plain = weighing(lambda s: s.softmax(-1))


class Case(NamedTuple):
    advice: Advice
    before: Callable
    after: Callable
    arguments: Callable = qkv
    options: dict = {}  # noqa: RUF012


CASES = {
    "one query": Case(
        Advice.ADD_A_DIMENSION,
        lambda q, k, v: (q[0, 0, 0] @ k.mT)[:, :, None].softmax(-1) @ v,
        lambda q, k, v: (q[0, 0, :1] @ k.mT).softmax(-1) @ v,
    ),
    "baddbmm with the values": Case(
        Advice.ADD_AFTERWARDS,
        lambda q, k, v: torch.baddbmm(q[0], scores(q[0], k[0]).softmax(-1), v[0]),
        lambda q, k, v: q[0] + plain(q[0], k[0], v[0]),
    ),
    "a late nan_to_num": Case(
        Advice.CLEAN_AFTER_SOFTMAX,
        weighing(lambda s: (s.softmax(-1) * 2).nan_to_num(0.0)),
        weighing(lambda s: s.softmax(-1).nan_to_num(0.0) * 2),
    ),
    "a length from data": Case(
        Advice.CHECK_THE_LENGTH,
        cut_to(False),
        cut_to(True),
        lambda: (*qkv(), torch.tensor([9, 3])),
        {"fullgraph": True},
    ),
    "max(dim)": Case(
        Advice.DETACH_THE_MAXIMUM,
        with_its_peak(lambda s: s.max(-1).values),
        with_its_peak(lambda s: s.max(-1).values.detach()),
        lambda: learned(qkv()),
    ),
    "a maximum in half precision": Case(
        Advice.DETACH_THE_MAXIMUM,
        with_its_peak(lambda s: s.amax(-1)),
        with_its_peak(lambda s: s.amax(-1).detach()),
        lambda: learned([x.half() for x in qkv()]),
    ),
    "a maximum beside added fills": Case(
        Advice.DETACH_THE_MAXIMUM,
        with_its_peak(lambda s: s.amax(-1)),
        with_its_peak(lambda s: s.amax(-1).detach()),
        lambda: (*learned(qkv()), torch.randn(2, 1, 1, 24)),
    ),
    "returned weights": Case(
        Advice.DROP_THE_OTHER_USE, lambda q, k, v: ((w := scores(q, k).softmax(-1)) @ v, w), plain
    ),
    "dropout of the scores": Case(
        Advice.DROPOUT_LAST,
        weighing(lambda s: F.dropout(s, 0.1).softmax(-1)),
        weighing(lambda s: F.dropout(s.softmax(-1), 0.1)),
    ),
    "exp2 of a fill": Case(Advice.FILL_WITH_INFINITY, in_bits(-1e6), in_bits(-INF), masked),
    "a subnormal epsilon": Case(
        Advice.LARGER_EPSILON,
        weighing(lambda s: (s.relu() + 1e-45).log().softmax(-1)),
        weighing(lambda s: (s.relu() + 1e-30).log().softmax(-1)),
    ),
    "a learned tensor under a log": Case(
        Advice.LARGER_EPSILON,
        weighing(lambda s, p: (s + (p + 1e-38).log()).softmax(-1)),
        weighing(lambda s, p: (s + (p + 1e-30).log()).softmax(-1)),
        lambda: learned([*qkv(), torch.rand(24, 24)]),
    ),
    "a scaled fill": Case(
        Advice.MASK_LAST,
        with_state(lambda s, keep: s.masked_fill(~keep, -1e9) * 0.3 / 6**0.5),
        with_state(lambda s, keep: (s * 0.3 / 6**0.5).masked_fill(~keep, -1e9)),
        masked,
    ),
    "an ignored bias": Case(
        Advice.PLAIN_PRODUCT,
        lambda q, k, v, bias: torch.baddbmm(bias, q[0], k[0].mT, beta=0).softmax(-1) @ v[0],
        lambda q, k, v, bias: torch.bmm(q[0], k[0].mT).softmax(-1) @ v[0],
        lambda: learned([*qkv(), torch.randn(4, 24, 24)]),
    ),
    "sliced scores": Case(
        Advice.SLICE_THE_OPERANDS,
        lambda q, k, v: (q @ k.mT)[..., 3:9].softmax(-1) @ v[:, :, 3:9],
        lambda q, k, v: (q @ k[:, :, 3:9].mT).softmax(-1) @ v[:, :, 3:9],
    ),
    "float64": Case(
        Advice.USE_FLOAT32,
        plain,
        lambda *xs: plain(*(x.float() for x in xs)).double(),
        lambda: [x.double() for x in qkv()],
    ),
    "a maximum ahead of the mask": Case(
        Advice.USE_SOFTMAX,
        weighing(lambda s, keep: over_sum(shifted(s).masked_fill(~keep, -1e9).exp()).nan_to_num(0.0)),
        weighing(lambda s, keep: s.masked_fill(~keep, -1e9).softmax(-1).nan_to_num(0.0)),
        masked,
    ),
    "no maximum": Case(
        Advice.USE_SOFTMAX,
        weighing(lambda s: over_sum(s.exp()).nan_to_num(0.0)),
        weighing(lambda s: s.softmax(-1).nan_to_num(0.0)),
    ),
    "a partial overwrite": Case(
        Advice.WHOLE_MATRIX,
        weighing(overwritten),
        weighing(lambda s: s.masked_fill(torch.arange(24) < 2, -INF).softmax(-1)),
    ),
    "overwritten keys": Case(
        Advice.WRITE_LATER, edits_the_keys(torch.Tensor.zero_, True), edits_the_keys(torch.Tensor.zero_, False)
    ),
}
# These sites fuse either way. The advice is how to lose their padding too.
PADDED = {
    Advice.CHANGE_BEFORE_PADDING: (
        padded(lambda x, *rest: jagged.pad_by_gather(x, *rest) * torch.arange(LIMIT)[:, None, None]),
        padded(lambda x, offsets, limit: jagged.pad_by_gather(x * positions(x, offsets), offsets, limit)),
    ),
    Advice.INDEX_BY_OFFSETS: (padded(pad_clamped_early), padded()),
    Advice.MASK_THE_PADDING: (padded(jagged.gather_only), padded(jagged.gather_only, masks_the_padding)),
}


def test_no_advice_is_without_a_case():
    tested_apart = {Advice.BATCH_WITHOUT_VMAP, Advice.FIX_THE_SIZE, Advice.NEED_NO_WEIGHTS, Advice.REDISTRIBUTE}
    assert {x.advice for x in CASES.values()} | set(PADDED) | tested_apart == set(Advice)


@pytest.mark.parametrize("name", CASES)
def test_following_the_advice_fuses_the_site(name):
    advice, before, after, arguments, options = CASES[name]
    (site,) = sites_of(before, *arguments(), kernel="tiled", **options)
    assert not site.rewritten and site.advice == advice and site.reason.endswith(advice), site.reason
    (site,) = sites_of(after, *arguments(), kernel="tiled", **options)
    assert site.rewritten, site.reason


@pytest.mark.parametrize("advice", PADDED, ids=lambda x: x.name)
def test_following_the_advice_removes_the_padding(advice):
    (before,), (after,) = (sites_of(fn, *tokens(), kernel="tiled") for fn in PADDED[advice])
    assert before.reason.endswith(advice) and "jagged" not in before.mask, before.reason
    assert after.rewritten and after.mask.startswith("jagged"), after.reason


@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_multihead_attention_that_returns_its_weights(trains, average):
    layer, x = torch.nn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True).train(trains), qkv()[0][0]
    with torch.set_grad_enabled(trains):
        (site,) = attnrewrite.explain(layer, x, x, x, average_attn_weights=average).sites
        after = attnrewrite.explain(layer, x, x, x, average_attn_weights=average, need_weights=False)
    assert site.missed and site.advice == Advice.NEED_NO_WEIGHTS
    assert len(after.sites + after.fused) == 1 and not after.unseen
    with torch.set_grad_enabled(trains):
        sites = sites_of(lambda x: layer(x, x, x, need_weights=False), x)
    assert [x.rewritten for x in sites] == [True] * (not after.fused)


def test_keys_that_are_sharded_by_token():
    def gathering(q, k, v):
        return plain(q, *(x.redistribute(placements=[Replicate()]) for x in (k, v)))

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        args = [DTensor.from_local(x, mesh, [Shard(2)]) for x in qkv(64, batch=1)]
        assert [site.advice for site in sites_of(plain, *args, force=False)] == [Advice.REDISTRIBUTE]
        assert [site.rewritten for site in sites_of(gathering, *args, force=False) + sites_of(plain, *args)] == [
            True
        ] * 2
    finally:
        dist.destroy_process_group()


def stored_site(fn, args, shapes=None, **settings):
    with attnrewrite.record() as report:
        program = torch.export.export(Wrapped(fn), tuple(args), dynamic_shapes=shapes)
        attnrewrite.rewrite(program, options={"force": True}, **settings)
    (site,) = report.sites
    return site


def test_a_stored_program_with_a_dynamic_head_size():
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(24, 24).tril() > 0)

    assert stored_site(fn, qkv(), (({3: torch.export.Dim.DYNAMIC},) * 3,)).advice == Advice.FIX_THE_SIZE
    assert stored_site(fn, qkv()).rewritten


def test_a_stored_program_under_vmap():
    assert stored_site(torch.func.vmap(plain), qkv()).advice == Advice.BATCH_WITHOUT_VMAP
    assert stored_site(plain, qkv()).rewritten


def test_a_portable_program():
    capped, biased = weighing(lambda s: s.tanh().softmax(-1)), weighing(lambda s, bias: (s + bias).softmax(-1))
    assert stored_site(capped, qkv(), portable=True).advice == "rewrite it without `portable`"
    assert stored_site(capped, qkv()).rewritten
    args = *learned(qkv()), torch.randn(2, 1, 1, 24)
    assert "`torch.no_grad()`, or rewrite it without `portable`" in stored_site(biased, args, portable=True).advice
    assert stored_site(torch.no_grad()(biased), args, portable=True).rewritten and stored_site(biased, args).rewritten


def three_calls(q, k, v):
    return (s := scores(q, k)).softmax(-1) @ v, (-s).amax(), (s / 2).logsumexp(-1)


NO_GAIN = {
    "tiny": (weighing(lambda s: s.tanh().softmax(-1)), qkv),
    "sdpa": (F.scaled_dot_product_attention, masked),
    "flex": (flex_attention, qkv),
    "three calls": (three_calls, lambda: qkv(256, dim=128, batch=1)),
}


@pytest.mark.parametrize("name", NO_GAIN)
def test_no_gain_has_one_reason_and_force_overrules_it(name):
    fn, arguments = NO_GAIN[name]
    (site,) = sites_of(fn, *arguments(), force=False)
    assert site.advice == planner.USE_FORCE and site.reason.count(";") == 1, site.reason
    assert [x.rewritten for x in sites_of(fn, *arguments())] == [True]


@pytest.mark.parametrize(
    "options", [{"kernel": "sdpa"}, {"exclude": ["cpp", "tiled", "flex", "csr", "triton"]}], ids=str
)
def test_kernels_that_are_ruled_out(options):
    fn, arguments = NO_GAIN["tiny"]
    (site,) = sites_of(fn, *arguments(), force=False, **options)
    assert site.advice == (planner.ALLOW_OTHERS_AND_FORCE if "kernel" in options else None)
    assert sum(f"{name}: " in site.reason for name in site.alternatives) == 1 < len(site.alternatives), site.reason
    assert [x.rewritten for x in sites_of(fn, *arguments())] == [True]


def talking_heads(q, k, v, mix):
    mixed = torch.einsum("bhij,hg->bgij", scores(q, k), mix).softmax(-1)
    return torch.einsum("bhij,hg->bgij", mixed, mix) @ v


def weights_without_gradient(q, k, v):
    s = scores(q, k)
    with torch.no_grad():
        weights = s.softmax(-1)
    return weights @ v


@pytest.mark.parametrize("fn", [talking_heads, lambda q, k, v, _: weights_without_gradient(q, k, v)])
def test_no_advice_where_none_is_known_to_help(fn):
    sites = sites_of(fn, *learned([*qkv(), torch.randn(4, 4)]))
    assert sites and not any(site.rewritten or site.advice for site in sites)
