"""Loops over slices of the queries, heads or batch."""

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import INF, check, compiled, grid, qkv, scores

N = 24


def plain(q, k, v):
    return scores(q, k).softmax(-1) @ v


def into_a_buffer(q, k, v, bias):
    out = torch.empty_like(q)
    for start in range(0, N, 7):
        out[:, :, start : start + 7] = plain(q[:, :, start : start + 7], k, v)
    return out


def causal_rows(q, k, v, bias):
    (i, j), parts = grid(q, k), []
    for rows in (slice(n, n + 8) for n in range(0, N, 8)):
        parts.append((scores(q[:, :, rows], k) + bias[:, rows]).masked_fill(j > i[rows], -INF).softmax(-1) @ v)
    return torch.cat(parts, 2)


def folded_heads(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    parts = []
    for at in (slice(n, n + 2) for n in range(0, 8, 2)):
        s = torch.baddbmm(q.new_empty(2, N, N), q[at], k[at].transpose(-1, -2), beta=0, alpha=0.25)
        parts.append(torch.bmm(s.softmax(-1), v[at]))
    return torch.cat(parts)


def edited_parts(q, k, v, bias):
    return [plain(part, k, v).mul_(2).view(2, -1) for part in q.split(6, 2)]


def local_masks(q, k, v, bias):
    """Each slice counts its rows from zero."""
    keep = torch.ones(8, N, dtype=torch.bool).tril()
    return torch.cat([scores(x, k).masked_fill(~keep, -INF).softmax(-1) @ v for x in q.split(8, 2)], 2)


def keys_that_change(q, k, v, bias):
    k, parts = k.detach().clone(), []
    for part in q.detach().split(8, 2):
        parts.append(plain(part, k, v))
        k.mul_(2)
    return torch.cat(parts, 2)


def over_the_queries(q, k, v, bias):
    q = q.detach().clone()
    for start in range(0, N - 8, 8):
        q[:, :, start + 8 : start + 16] = plain(q[:, :, start : start + 8], k.detach(), v.detach())
    return q


# With the number of slices in the call that joins them
LOOPS = {
    "into_a_buffer": (into_a_buffer, 3),
    "causal_rows": (causal_rows, 3),
    "folded_heads": (folded_heads, 4),
    "edited_parts": (edited_parts, 4),
    "each_head": (lambda q, k, v, _: torch.stack([plain(q[:, h], k[:, h], v[:, h]) for h in range(4)], 1), 4),
    "each_sample": (lambda q, k, v, _: [plain(*x) for x in zip(q, k, v, strict=True)], 2),
    "pairs_of_heads": (
        lambda q, k, v, _: [plain(*x) for x in zip(*(y.chunk(2, 1) for y in (q, k, v)), strict=True)],
        2,
    ),
    "heads_that_share_keys": (lambda q, k, v, _: [plain(x, k[:, :1], v[:, :1]) for x in q.chunk(2, 1)], 2),
    "masked_sdpa": (
        lambda q, k, v, bias: [
            F.scaled_dot_product_attention(q[:, :, n : n + 8], k, v, bias[:, n : n + 8]) for n in (8, 16)
        ],
        2,
    ),
}
LOOK_ALIKES = {
    "local_masks": local_masks,
    "keys_that_change": keys_that_change,
    "over_the_queries": over_the_queries,
    "overlapping": lambda q, k, v, _: [plain(q[:, :, n : n + 8], k, v) for n in (0, 4, 8)],
    "backwards": lambda q, k, v, _: [plain(q[:, :, n : n + 8], k, v) for n in (16, 8, 0)],
    "other_scales": lambda q, k, v, _: [plain(x * (n + 1), k, v) for n, x in enumerate(q.split(8, 2))],
    "other_values": lambda q, k, v, _: [plain(x, k, v + n) for n, x in enumerate(q.split(8, 2))],
    "blocks_on_the_diagonal": lambda q, k, v, _: [
        plain(*x) for x in zip(*(y.split(8, 2) for y in (q, k, v)), strict=True)
    ],
}


def arguments():
    return *qkv(N), torch.randn(4, N, N)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_becomes_one_call(name):
    fn, count = LOOPS[name]
    sites = check(fn, *arguments())
    assert all(site.rewritten for site in sites)
    assert sum(f"one call serves {count} slices" in site.reason for site in sites) == count


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_keep_a_call_for_each_slice(name):
    sites = check(LOOK_ALIKES[name], *arguments(), train=name != "keys_that_change")
    assert all(site.rewritten and "one call" not in site.reason for site in sites)


def stored(places, between=lambda out: 0, step=1):
    def fn(q, k, v, bias):
        out, seen = torch.zeros_like(q).repeat(1, 1, 2, 1), 0
        for start, part in zip(places, q.split(8, 2), strict=True):
            out[:, :, start : start + 8 * step : step] = plain(part, k, v)
            seen = seen + between(out)
        return out + seen

    return fn


def joined(join):
    return lambda q, k, v, _: join([plain(x, k, v) for x in q.split(8, 2)])


# With the number of slices that are still copied apart
GATHERINGS = {
    "into_a_buffer": (into_a_buffer, 0),
    "causal_rows": (causal_rows, 0),
    "folded_heads": (folded_heads, 0),
    "each_head": (LOOPS["each_head"][0], 0),
    "at an offset": (stored([5, 13, 21]), 0),
    "along another axis": (joined(lambda x: torch.cat(x, -1)), 0),
    "stacked last": (joined(lambda x: torch.stack(x, -1)), 0),
    "followed by more": (joined(lambda x: torch.cat([*x, torch.ones(2, 4, 3, x[0].size(3))], 2)), 0),
    "in another order": (joined(lambda x: torch.cat(x[::-1], 2)), 3),
    "one of them twice": (joined(lambda x: torch.cat([*x, x[0]], 2)), 3),
    "stored in another order": (stored([16, 8, 0]), 3),
    "stored with gaps": (stored([0, 10, 20]), 3),
    "stored over each other": (stored([0, 4, 8]), 3),
    "stored with a step": (stored([0, 8, 16], step=2), 3),
    "read meanwhile": (stored([0, 8, 16], torch.sum), 3),
}


@pytest.mark.parametrize("name", GATHERINGS)
def test_slices_that_are_put_together_again_are_never_apart(name):
    def note(graph, inputs):
        copies.extend(graph.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default))
        return graph

    (fn, count), copies = GATHERINGS[name], []
    assert "one call" in check(fn, *arguments(), rewritten=compiled(fn, compiler=note))[0].reason
    assert len(copies) == count


@pytest.mark.parametrize("fn", [causal_rows, stored([0, 8, 16]), joined(lambda x: torch.cat(x, 2))])
@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_the_whole_may_be_edited_before_the_backward_pass(fn, compiler):
    rewritten = compiled(fn, compiler=compiler)
    check(lambda *x: fn(*x).mul_(3), *arguments(), rewritten=lambda *x: rewritten(*x).mul_(3))


@pytest.mark.parametrize("options", [{"compiler": "inductor"}, {"verify": True}], ids=str)
def test_options(options):
    assert "one call" in check(causal_rows, *arguments(), **options)[0].reason


def test_a_stored_program():
    module = type("Module", (torch.nn.Module,), {"forward": lambda self, *args: edited_parts(*args)})()
    with attnrewrite.record() as report:
        stored = attnrewrite.rewrite(torch.export.export(module, arguments()), options={"force": True})
    assert "one call" in report.sites[0].reason
    check(edited_parts, *arguments(), rewritten=stored.module())
