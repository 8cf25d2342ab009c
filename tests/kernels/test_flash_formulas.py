"""FlashAttention 4 with our formulas and tile maps, against stand-ins for it and for the CuTe DSL."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from attnrewrite.kernels import Target
from attnrewrite.kernels.flash.formulas import redo
from attnrewrite.kernels.flash.formulas.blocks import BlockSize, block_lists
from attnrewrite.kernels.flash.formulas.form import form_of
from attnrewrite.kernels.flash.formulas.mods import mods_for
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.evaluate import Block
from attnrewrite.spec.expr import BATCH, KEY, QUERY, SCORE, const, load
from tests.doubles import HOPPER, pretend
from tests.doubles.flash_mods import BlockSparseTensorsTorch, call_mod
from tests.helpers import check_fused, compiled, needs_triton, padding, qkv
from tests.kernels import flash_formulas
from tests.kernels.cases import added, masked_by
from tests.kernels.flash_cases import CASES, Case, only, sinks_in_a_window
from tests.kernels.flash_formulas import EXTENTS, MASKS, SCORES, SIZES
from tests.kernels.flash_watch import check_case

BLACKWELL, CPU = Target("cuda", (10, 0)), torch.device("cpu")
DOCUMENTS = AttentionSpec(SCORE, al.eq(load(0, "int", (BATCH, QUERY)), load(0, "int", (BATCH, KEY))))
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    pretend(monkeypatch, HOPPER, "flash_attn_4")


def printed(spec):
    tensors = flash_formulas.tensors()
    mods = mods_for(spec, Operands(*qkv(), None, tensors, SIZES), with_mask=True)
    return mods, Block.whole(EXTENTS, tensors, SIZES, CPU)


@pytest.mark.parametrize("name", MASKS)
def test_a_printed_mask(name):
    mods, block = printed(AttentionSpec(SCORE, MASKS[name]))
    expected = block(MASKS[name]).expand(EXTENTS)
    assert expected.any() and not expected.all() and mods.score is None
    assert torch.equal(call_mod(mods.mask, mods.tensors, EXTENTS), expected)


@pytest.mark.parametrize("name", SCORES)
def test_a_printed_score_and_its_derivative(name):
    (mods, block), scale = printed(spec := AttentionSpec(SCORES[name])), form_of(spec).scale
    products, grad = torch.randn(EXTENTS, requires_grad=True), torch.randn(EXTENTS)
    expected, scaled = block(spec.score, {SCORE: products}), products.detach() * scale
    torch.testing.assert_close(call_mod(mods.score, mods.tensors, EXTENTS, scaled), expected, equal_nan=True)
    slopes = call_mod(mods.score_backward, mods.tensors, EXTENTS, grad, scaled) * scale
    torch.testing.assert_close(slopes, torch.autograd.grad(expected, products, grad)[0])


@needs_triton
@interpreted
@pytest.mark.parametrize(("size", "by_key"), [(BlockSize(128, 64), False), (BlockSize(256, 128), True)])
def test_block_lists_are_exact_for_documents(size, by_key):
    ids = (torch.arange(600) >= 280).long()[None]
    lists = block_lists(DOCUMENTS.mask, Operands(*qkv(600, batch=1), None, [ids], []), size, by_key)
    blocks = BlockSparseTensorsTorch(*lists.as_arguments(*lists.indices.shape[3:]), size)
    partial, full = (x[..., :: size.queries, :: size.keys] for x in blocks.kinds(600, 600, by_key))
    keep = (ids[:, None, :, None] == ids).float()
    live, masked = (F.max_pool2d(x, size, ceil_mode=True).bool() for x in (keep, 1 - keep))
    assert torch.equal(partial | full, live) and not live.all() and not (full & (partial | masked)).any()
    assert torch.equal(full[..., :-1, :-1], ~masked[..., :-1, :-1]) and full.any()  # a ragged block may be partial


@needs_triton
@interpreted
@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("sinks in a window", HOPPER),
        ("rows filled everywhere", BLACKWELL),
        ("fills in a bias", BLACKWELL),
    ],
)
def test_against_eager(name, target, monkeypatch):
    pretend(monkeypatch, target, "flash_attn_4")
    check_case(CASES[name]._replace(dims=(8, 8)), "cpu")


@needs_triton
@interpreted
def test_dynamic_lengths_share_one_graph():
    def logits(s, i, j, keep):
        return only(keep | (j == s.size(3) - 1), s)

    cases = [Case(logits, lambda n=n: [padding([n, 9], n)], (40, n), (16, 16), train=False) for n in (300, 400)]
    rewritten = compiled(cases[0].attend, dynamic=True, kernel="flash_attn_4", compiler="aot_eager")
    check_case(cases[0], "cpu", rewritten)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_case(cases[1], "cpu", rewritten)


@needs_triton
@interpreted
@pytest.mark.parametrize("on_the_device", [False, True])
def test_huge_logits_and_their_sinks_are_redone(on_the_device, monkeypatch):
    def logits(s, i, j, sinks, bias):
        return sinks_in_a_window(s.float() + bias.detach().float() * 8, i, j, sinks.float() + 2.0**18)

    monkeypatch.setattr(redo, "can_redo_on_the_device", lambda spec, operands: on_the_device)
    more = [torch.randn(2), torch.full((2, 1, 1), 2.0**15)]
    case = Case(logits, lambda: more, (20, 20), (16, 16), dtype=torch.half, skips=False, redone=True)
    check_case(case, "cpu")


def test_a_bias_that_fills_a_whole_head_gives_the_average():
    bias = torch.randn(2, 4, 1, 24).index_fill(1, torch.tensor(2), torch.finfo(torch.bfloat16).min)
    check_case(
        Case(
            lambda s, i, j, x: s + x.detach(),
            lambda: [bias],
            (24, 24),
            (8, 8),
            (4, 4),
            train=False,
            skips=False,
            redone=True,
        ),
        "cpu",
    )


@needs_triton
@interpreted
def test_nan_in_an_added_mask_reaches_the_output():
    q, k, v, mask = (x.bfloat16() for x in (*qkv(), torch.zeros(24, 24)))
    mask[3, 5] = torch.nan
    assert torch.equal(compiled(added, kernel="flash_attn_4")(q, k, v, mask).isnan(), added(q, k, v, mask).isnan())


@needs_triton
def test_without_a_tile_map_it_warns_and_visits_all_blocks(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no such architecture")

    monkeypatch.setattr("attnrewrite.kernels.triton.skipping.tile_map.Mapper._plan", fail)
    args = *(x.half() for x in qkv(20, 300)), padding([300, 9], 300)
    with pytest.warns(UserWarning, match="a pass over all blocks.*no such architecture"):
        check_fused(masked_by(lambda i, j, keep: keep), *args, kernel="flash_attn_4")


def choice(spec, target, sink=None, learned=False, **options):
    q = torch.empty(2, 8, 4096, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    tensors = [torch.empty(2, 4096, dtype=torch.float32 if learned else torch.int64, requires_grad=learned)]
    return plan(spec, Operands(q, q, q, sink, tensors, []), target, Options(**options))


@needs_triton
@pytest.mark.parametrize(
    ("target", "options", "chosen"),
    [
        (BLACKWELL, {}, True),
        (Target("cuda", (11, 0)), {}, True),
        (BLACKWELL, {"exclude": ("flash_attn_4",)}, False),
        (Target("cuda", (12, 0)), {"kernel": ("flash_attn_4",)}, False),
        (HOPPER, {"exclude": ("triton",), "force": True}, False),
        (HOPPER, {"kernel": ("flash_attn",)}, False),
        (HOPPER, {"kernel": ("flash_attn_4",)}, True),
    ],
)
def test_where_it_is_chosen(target, options, chosen, monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.is_interpreted", lambda: False)
    found = choice(DOCUMENTS, target, **options)
    assert ("with these formulas" in found.reason) == chosen
    assert not chosen or "flash_attn_4" not in found.alternatives


@pytest.mark.parametrize(
    ("spec", "target", "more", "because"),
    [
        (AttentionSpec(al.add(SCORE, load(0, "float", (BATCH, KEY)))), BLACKWELL, {"learned": True}, "no gradient"),
        (replace(DOCUMENTS, dropout=0.1), BLACKWELL, {}, "without gates or dropout"),
        (replace(DOCUMENTS, zero_nan_rows=True), BLACKWELL, {}, "rows of NaN"),
        (DOCUMENTS, BLACKWELL, {"sink": torch.empty(2, 8, 1).expand(2, 8, 4096)}, "one sink for each head"),
        (DOCUMENTS, replace(BLACKWELL, deterministic=True), {}, "not deterministic"),
        (AttentionSpec(al.div(const(1.0), SCORE)), BLACKWELL, {}, "products of zero"),
    ],
)
def test_refusals(spec, target, more, because):
    found = choice(spec, target, kernel=("flash_attn_4",), **more)
    assert found.provider is None and because in found.reason
