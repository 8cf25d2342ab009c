"""Decoding from a pool of pages, which a table gathers."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import INF, TRITON_DEVICE, check_fused, compiled, needs_triton, scores

BATCH, HEADS, KV_HEADS, DIM, PAGES, PAGE, USED = 3, 4, 2, 16, 40, 24, 7
KEYS = PAGE * USED
IN_PLACE = "reads the pages where they lie"
# The shape of a pool, and how `[batch, kv_heads, keys, dim]` comes from it
LAYOUTS = {
    "tokens first": ((PAGES, PAGE, KV_HEADS, DIM), lambda x, t: x[t].flatten(1, 2).transpose(1, 2)),
    "heads first": ((PAGES, KV_HEADS, PAGE, DIM), lambda x, t: x[t].transpose(1, 2).flatten(2, 3)),
    "heads outermost": ((KV_HEADS, PAGES, PAGE, DIM), lambda x, t: x[:, t].flatten(2, 3).transpose(0, 1)),
    "index_select": (
        (PAGES, PAGE, KV_HEADS, DIM),
        lambda x, t: x.index_select(0, t.flatten() % PAGES).view(BATCH, -1, KV_HEADS, DIM).transpose(1, 2),
    ),
    "cut short": ((PAGES, PAGE, KV_HEADS, DIM), lambda x, t: x[t].flatten(1, 2)[:, 3:150].transpose(1, 2)),
    "one layer of many": ((2, PAGES, PAGE, KV_HEADS, DIM), lambda x, t: x[1][t].flatten(1, 2).transpose(1, 2)),
    "single tokens": ((PAGES, KV_HEADS, DIM), lambda x, t: x[t].transpose(1, 2)),
    "whole sequences": ((PAGES, KV_HEADS, KEYS, DIM), lambda x, t: x[t[:, 0]]),
    "one key head": ((PAGES, PAGE, DIM), lambda x, t: x[t].flatten(1, 2)[:, None]),
}
LOOK_ALIKES = {
    "a page for each head": ((PAGES, PAGE, DIM), lambda x, t: x[torch.stack([t, t.flip(1)], 1)].flatten(2, 3)),
    "some of the heads": ((PAGES, PAGE, 3, DIM), lambda x, t: x[t].flatten(1, 2).transpose(1, 2)[:, :KV_HEADS]),
    "changed afterwards": ((PAGES, PAGE, KV_HEADS, DIM), lambda x, t: x[t].add_(1).flatten(1, 2).transpose(1, 2)),
}


def decode(gather, other_values=False, sdpa=False):
    def step(q, key_pool, value_pool, table, lengths):
        k, v = gather(key_pool, table), gather(value_pool, table.flip(0) if other_values else table)
        keep = torch.arange(k.size(2), device=q.device) < lengths
        if sdpa:
            return F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)
        k, v = (x.repeat_interleave(HEADS // x.size(1), 1) for x in (k, v))
        return scores(q, k).masked_fill(~keep, -INF).softmax(-1) @ v

    return step


def arguments(pool, queries=1, used=USED, device="cpu"):
    table = torch.randint(-PAGES, PAGES, (BATCH, used), dtype=torch.int32)
    lengths = torch.tensor([2, 70, 999]).view(-1, 1, 1, 1)
    q, keys, values = map(torch.randn, [(BATCH, HEADS, queries, DIM), pool, pool])
    return [x.to(device) for x in (q, keys, values, table, lengths)]


def is_paged(fn, *args, **options):
    graphs = []
    options = {"train": False, "compiler": lambda module, _: graphs.append(module.code) or module} | options
    check_fused(fn, *args, **options)
    return '"paged"' in graphs[0]


@pytest.mark.parametrize("sdpa", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name, sdpa):
    pool, gather = LAYOUTS[name]
    assert is_paged(decode(gather, sdpa=sdpa), *arguments(pool, queries=1 + sdpa), kernel="tiled")


@needs_triton
@pytest.mark.parametrize("name", ["tokens first", "heads outermost", "cut short", "single tokens", "whole sequences"])
def test_triton_reads_them_in_place(name):
    pool, gather = LAYOUTS[name]
    site = check_fused(decode(gather), *arguments(pool, device=TRITON_DEVICE), kernel="triton", train=False)
    assert IN_PLACE in site.reason


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_gathered(name):
    pool, gather = LOOK_ALIKES[name]
    assert not is_paged(decode(gather), *arguments(pool), kernel="tiled")


def test_they_are_gathered_for_two_tables_for_training_for_long_prompts_and_for_other_kernels():
    pool, gather = LAYOUTS["tokens first"]
    assert not is_paged(decode(gather, other_values=True), *arguments(pool), kernel="tiled")
    assert not is_paged(decode(gather), *arguments(pool), kernel="tiled", train=True)
    assert not is_paged(decode(gather), *arguments(pool, queries=65), kernel="tiled")
    assert not is_paged(decode(gather), *arguments(pool), kernel="cpp")


def test_a_write_to_the_pool_counts_only_if_it_comes_before_the_gather():
    pool, gather = LAYOUTS["tokens first"]

    def before(q, key_pool, value_pool, table, lengths):
        key_pool[table[:, 0], 1] = q[:, :KV_HEADS, 0]
        return decode(gather)(q, key_pool, value_pool, table, lengths)

    def after(*args):
        return decode(lambda x, t: (gather(x, t), x.zero_())[0])(*args)

    assert is_paged(before, *arguments(pool), kernel="tiled") and not is_paged(after, *arguments(pool), kernel="tiled")


@needs_triton
def test_a_pool_that_triton_would_have_to_copy_is_gathered():
    fn = decode(lambda x, t: x[t].permute(0, 2, 1, 4, 3).flatten(2, 3))
    assert not is_paged(fn, *arguments((PAGES, KV_HEADS, DIM, PAGE), device=TRITON_DEVICE), kernel="triton")


def test_all_sizes_may_be_dynamic():
    pool, gather = LAYOUTS["tokens first"]
    assert is_paged(decode(gather), *arguments(pool), kernel="tiled", dynamic=True)


def test_the_table_may_grow():
    pool, gather = LAYOUTS["tokens first"]
    fn = decode(gather)
    rewritten = compiled(fn, kernel="tiled", compiler="inductor")
    for used in (3, 9, 13):
        with torch.compiler.set_stance("fail_on_recompile" if used == 13 else "default"):
            check_fused(fn, *arguments(pool, used=used), rewritten=rewritten, train=False)


def test_a_page_that_does_not_exist_raises():
    pool, gather = LAYOUTS["tokens first"]
    args = arguments(pool)
    args[3][0, -1] = PAGES
    with pytest.raises(IndexError):
        compiled(decode(gather), kernel="tiled")(*args)


@needs_triton
def test_tiled_stands_in_if_the_kernel_fails(monkeypatch):
    pool, gather = LAYOUTS["tokens first"]
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.Triton._forward", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="tiled"):
        assert is_paged(decode(gather), *arguments(pool, device=TRITON_DEVICE), kernel="triton", strict=False)


def test_a_stored_program_keeps_the_gather():
    pool, gather = LAYOUTS["tokens first"]

    class Step(torch.nn.Module):
        forward = staticmethod(torch.no_grad()(decode(gather)))

    args = tuple(arguments(pool))
    program = attnrewrite.rewrite(torch.export.export(Step(), args), options={"force": True})
    torch.testing.assert_close(program.module()(*args), Step()(*args))
    assert "paged" not in str(program)
