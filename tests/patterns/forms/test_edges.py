"""Attention over edge lists and gathered neighbours."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import attnrewrite
from attnrewrite.kernels.csr import edge_loops
from tests.helpers import check, check_fused, check_left_alone, compiled, results, threads

EDGES, HEADS, DIM, NEAREST = 203, 3, 20, 7


def graph(targets=30, sources=30, edges=EDGES, dtype=torch.float32, heads=HEADS, dim=DIM):
    """Unsorted, with duplicate edges, and with none at the last two nodes."""
    ends = torch.stack([torch.randint(n - 2, (edges,)) for n in (sources, targets)])
    ends[:, 1:4] = ends[:, :1]
    return *(torch.randn(n, heads, dim, dtype=dtype) for n in (targets, sources, sources)), ends


def take(x, index):
    return x[index]


def select(x, index):
    return x.index_select(0, index)


def gather(x, index):
    return x.gather(0, index.view(-1, 1, 1).expand(-1, *x.shape[1:]))


def add_by_index(messages, target, count):
    return messages.new_zeros(count, *messages.shape[1:]).index_add(0, target, messages)


def add_by_scatter(messages, target, count):
    index = target.view(-1, *[1] * (messages.ndim - 1)).expand_as(messages)
    return messages.new_zeros(count, *messages.shape[1:]).scatter_add_(0, index, messages)


def add_by_put(messages, target, count):
    return messages.new_zeros(count, *messages.shape[1:]).index_put((target,), messages, accumulate=True)


def softmax(scores, target, count, shifts=True):
    if shifts:
        index, empty = (target % count)[:, None].expand_as(scores), scores.new_zeros(count, scores.size(1))
        scores = scores - empty.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)[target]
    e = scores.exp()
    return e / (add_by_put(e, target, count)[target] + 1e-16)


def dots(q, k):
    return (q * k).sum(-1) / 4


def layer(pick=take, add=add_by_index, score=dots, weigh=lambda w, v: w[..., None] * v, shifts=True):
    def attention(q, k, v, ends):
        source, target = ends[0], ends[1]
        weights = softmax(score(pick(q, target), pick(k, source)), target, len(q), shifts)
        return add(weigh(weights, pick(v, source)), target, len(q))

    return attention


def check_lean(fn, *args, count=1, per_edge=EDGES * HEADS, **options):
    """No tensor may be left that has more than one number for each edge and head. Returns the graph."""
    graphs = []
    site = check_fused(fn, *args, count=count, compiler=lambda graph, _: graphs.append(graph) or graph, **options)
    values = [node.meta.get("example_value") for node in graphs[-1].graph.nodes]
    largest = max(per_edge, *(x.numel() for x in args))
    owners = [x for x in values if torch.is_tensor(x) and x.is_floating_point() and any(x.stride())]
    assert site.kernel == "csr" and not [x.shape for x in owners if x.numel() > largest]
    return graphs[-1]


@pytest.mark.parametrize(("pick", "add"), [(take, add_by_index), (select, add_by_scatter), (gather, add_by_put)])
@pytest.mark.parametrize("shifts", [True, False])
def test_spellings_on_a_bipartite_graph(pick, add, shifts):
    check_lean(layer(pick, add, shifts=shifts), *graph(30, 41))


@pytest.mark.parametrize(
    "score",
    [lambda q, k: torch.einsum("ehd,ehd->eh", q * 0.25, k), lambda q, k: (q[:, :, None] @ k[..., None]).flatten(1)],
)
def test_other_products(score):
    check_lean(layer(score=score), *graph())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    check_fused(layer(), *graph(dtype=dtype))


def test_additive_scores_with_a_leaky_relu_and_returned_weights():
    def f(x, left, right, ends):
        source, target = ends.int()
        weights = softmax(F.leaky_relu((x * left).sum(-1)[target] + (x * right).sum(-1)[source], 0.2), ends[1], len(x))
        return add_by_index(x[source] * weights.unsqueeze(-1), target, len(x)), weights

    x, *_, ends = graph()
    check_lean(f, x, *torch.randn(2, HEADS, DIM) / 4, ends)


def test_dropout_draws_what_eager_draws():
    fn, args = layer(weigh=lambda w, v: F.dropout(w, 0.4)[..., None] * v), graph()
    with attnrewrite.record() as report:
        got, want = (torch.manual_seed(1) and results(f, args, True) for f in (compiled(fn), fn))
    torch.testing.assert_close(got, want)
    assert report.sites[0].rewritten


def test_a_batch_that_shares_its_edges_and_adds_to_a_residual():
    def f(q, k, v, ends):
        source, target = ends
        e = (q[:, target] * k[:, source]).sum(-1, keepdim=True).tanh().exp()
        weights = e / e.new_zeros(*q.shape[:2], 1).index_add_(1, target, e)[:, target]
        out = v * 1
        out.index_add_(1, target, out[:, source] * weights)
        return out

    *qkv, ends = graph()
    check_lean(f, *(x.transpose(0, 1) for x in qkv), ends)


def test_one_graph_serves_any_counts_of_nodes_and_edges():
    fn = layer(select, add_by_scatter)
    rewritten = compiled(fn, dynamic=True, compiler="aot_eager")
    check_fused(fn, *graph(30, 41), rewritten=rewritten)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(fn, *graph(50, 33, 77), rewritten=rewritten)


def test_edges_that_a_mask_selects_may_be_none():
    def f(q, k, v, ends):
        return layer()(q, k, v, ends[:, ends[0] != ends[1]])

    rewritten, (*qkv, ends) = compiled(f, fullgraph=True, compiler="aot_eager"), graph()
    check_fused(f, *qkv, ends, rewritten=rewritten)
    check(f, *qkv, ends[[0, 0]], rewritten=rewritten)


@pytest.mark.parametrize(("pick", "add"), [(take, add_by_put), (select, add_by_index)])
def test_indices_out_of_range(pick, add):
    fn, args = layer(pick, add), graph()
    rewritten = compiled(fn)
    check_fused(fn, *args, rewritten=rewritten)
    for side in (0, 1):
        for index in (-30, -1, -31, 30):
            ends = args[3].clone()
            ends[side, 5] = index
            if pick is take and -30 <= index < 0:
                check(fn, *args[:3], ends, rewritten=rewritten)
                continue
            for f in (fn, rewritten):
                with pytest.raises((IndexError, RuntimeError)):
                    results(f, (*args[:3], ends), True)


def test_layers_share_the_sorting_unless_the_edges_change():
    def f(q, k, v, ends, edits=False):
        x = layer()(q, k, v, ends)
        if edits:
            ends[1].clamp_(max=9)
        return layer()(x @ torch.eye(DIM, dtype=x.dtype), k, x, ends)

    assert check_lean(f, *graph(), count=2).code.count("attnrewrite.sort_edges") == 1
    assert (
        check_lean(lambda *args: f(*args, True), *graph(), count=2, train=False).code.count("attnrewrite.sort_edges")
        == 2
    )


def test_training_sorts_once_for_each_side(monkeypatch):
    def f(q, k, v, ends):
        return layer(select, add_by_scatter)(checkpoint(layer(), q, k, v, ends, use_reentrant=False), k, v, ends)

    def g(q, k, v, ends):
        return layer()(layer()(q, k, v, ends), k, v, ends)

    check_fused(f, *graph(), count=2, compiler="aot_eager")
    sort, calls = edge_loops.sort, []
    monkeypatch.setattr(edge_loops, "sort", lambda *args: calls.append(1) or sort(*args))
    check_fused(g, *graph(), count=2, compiler="aot_eager")
    assert len(calls) == 2


def test_the_caller_may_edit_the_nodes_before_the_backward_pass():
    def gradient(fn):
        x = leaf * 1
        out = fn(x, x, x, ends)
        x.detach().zero_()
        return torch.autograd.grad(out.sin().sum(), leaf)

    leaf, *_, ends = graph()
    leaf.requires_grad_()
    torch.testing.assert_close(gradient(compiled(layer(), compiler="aot_eager")), gradient(layer()))


def edited_values(q, k, v, ends):
    (source, target), v = ends, v * 1
    picked = v[source]
    v.mul_(2)
    return add_by_index(softmax(dots(q[target], k[source]), target, len(q))[..., None] * picked, target, len(q))


def edited_messages(weights, v):
    messages = weights[..., None] * v
    messages[:9].zero_()
    return messages


def reducing(reduction, **more):
    def add(messages, target, count):
        index = target.view(-1, 1, 1).expand_as(messages)
        return messages.new_ones(count, HEADS, DIM).scatter_reduce(0, index, messages, reduction, **more)

    return add


def add_by_feature(messages, target, count):
    index = (target.view(-1, 1, 1) + torch.arange(HEADS * DIM).view(HEADS, DIM)) % count
    return messages.new_zeros(count, HEADS, DIM).scatter_add(0, index, messages)


@pytest.mark.parametrize(
    ("fn", "because"),
    [
        (layer(add=reducing("amax")), "does not simply add"),
        (layer(add=reducing("sum", include_self=False)), "does not simply add"),
        (layer(add=lambda x, at, n: x.new_zeros(n, HEADS, DIM).index_add(0, at, x, alpha=2)), "does not simply add"),
        (layer(add=add_by_feature), "whole rows"),
        (layer(weigh=lambda w, v: w[..., None] * (v + 1)), "not plainly gathered"),
        (layer(weigh=lambda w, v: w[..., None] * v.detach()), "not plainly gathered"),
        (layer(weigh=lambda w, v: w[..., None] * v.relu_()), "not plainly gathered"),
        (layer(weigh=edited_messages), "other than weights times"),
        (edited_values, "overwrites an input"),
    ],
)
def test_look_alikes(fn, because):
    check_left_alone(fn, *graph(), because=because)


def test_scores_that_are_no_plain_dots_stay_as_written():
    for score in (lambda q, k: dots(q, k + 1), lambda q, k: dots(q.detach(), k), lambda q, k: dots(q, k[..., :1])):
        assert "computed as written" in check_fused(layer(score=score), *graph()).reason


def test_a_router_and_a_convolution_are_no_attention():
    def f(x, gate, ends):
        routed = add_by_index(x[ends[0]] * (x[:, 0] @ gate).softmax(-1)[ends[0], :, None], ends[1], len(x))
        degrees = add_by_index(x.new_ones(EDGES), ends[1], len(x))
        return add_by_index(routed[ends[0]] * degrees.reciprocal()[ends[1], None, None], ends[1], len(x))

    x, *_, ends = graph()
    assert not check(f, x, torch.randn(DIM, HEADS), ends)


@pytest.mark.parametrize(("count", "edges", "gains"), [(2, 2500, True), (1, 2500, False), (2, EDGES, False)])
def test_by_default_only_where_it_gains(count, edges, gains):
    with threads(count):
        assert check(layer(), *graph(edges=edges), force=False, train=False)[0].rewritten == gains


def test_options_and_stored_programs():
    check_left_alone(layer(), *graph(), exclude="csr", because="`exclude`")
    check_left_alone(layer(), *graph(), kernel="tiled", because="the option `kernel`")
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, q, k, v, ends: layer()(q, k, v, ends)})
    with attnrewrite.record() as report:
        attnrewrite.rewrite(torch.export.export(module(), graph()), options={"force": True})
    assert "stored program" in report.sites[0].reason


def by_indexing(x, nearest):
    return x[torch.arange(len(x))[:, None, None], nearest]


def by_gather(x, nearest):
    index = nearest.flatten(1)[..., None].expand(-1, -1, HEADS * DIM)
    return x.flatten(2).gather(1, index).view(*nearest.shape, HEADS, DIM)


def by_broadcast_gather(x, nearest):
    every_pair = x[:, None].expand(-1, nearest.size(1), -1, -1, -1)
    return every_pair.gather(2, nearest[..., None, None].expand(-1, -1, -1, HEADS, DIM))


@pytest.mark.parametrize("pick", [by_indexing, by_gather, by_broadcast_gather])
def test_nearest_neighbours(pick):
    def f(q, k, v, nearest, bias):
        weights = (torch.einsum("bnhd,bnkhd->bhnk", q, pick(k, nearest)) / 4 + bias).softmax(-1)
        return torch.einsum("bhnk,bnkhd->bnhd", weights, pick(v, nearest))

    nearest, bias = torch.randint(11, (2, 15, NEAREST)), torch.randn(HEADS, 15, NEAREST)
    check_lean(f, torch.randn(2, 15, HEADS, DIM), *torch.randn(2, 2, 11, HEADS, DIM), nearest, bias)


def test_gathered_keys_that_several_queries_share_go_to_the_tiles():
    def f(q, k, v, nearest):
        return (q @ k[nearest].mT).softmax(-1) @ v[nearest]

    assert check_fused(f, torch.randn(9, 5, DIM), *torch.randn(2, 11, DIM), torch.randint(11, (9, 7))).kernel != "csr"


def test_a_graph_without_edges_is_left_alone():
    def attend(q, k, v, ends):
        source, target = ends
        e = (q[target] * k[source]).sum(-1).exp()
        weights = e / (add_by_index(e, target, len(q))[target] + 1e-16)
        return add_by_index(v[source] * weights[..., None], target, len(q))

    check_left_alone(attend, *graph(edges=0), because="no edges")
