"""Biases that follow from the distance alone are computed for each distance, and never for each pair."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnrewrite
from tests.helpers import check_fused, compiled, grid, padding, qkv, scores

N, M, HEADS = 37, 53, 4


def buckets(distance):
    """Exact for near tokens, logarithmic for far ones, and apart for each direction."""
    result, distance = (distance > 0).long() * 16, distance.abs()
    far = 8 + (torch.log(distance.float() / 8) / math.log(5) * 8).long()
    result += torch.where(distance < 8, distance, torch.min(far, torch.full_like(far, 15)))
    return result


def gathered(table, distance):
    index = buckets(distance).expand(HEADS, -1, -1)
    return table.T[:, None].expand(-1, distance.size(0), -1).gather(2, index)


def in_place(table, distance):
    return table[:HEADS, :1, None] * (distance / 3).floor_().cos()


BY_DISTANCE = {
    "embedding": lambda table, d: F.embedding(buckets(d), table).permute(2, 0, 1)[None].contiguous(),
    "index": lambda table, d: table.T[:, buckets(d)],
    "negative index": lambda table, d: (table * 2)[(d / 4).trunc().long()].movedim(-1, 0),
    "index_select": lambda table, d: table.index_select(0, buckets(d).flatten()).view(*d.shape, -1).permute(2, 0, 1),
    "gather": gathered,
    "bucketize": lambda table, d: table[torch.bucketize(d.abs(), torch.arange(9) ** 2)].permute(2, 0, 1),
    "power": lambda table, d: (
        -table[0, :, None, None].abs() * torch.log1p(d.abs() ** table[1, :, None, None].sigmoid())
    ),
    "in place": in_place,
}
BY_PAIR = {
    "twice the key": lambda table, i, j: table.T[:, buckets(2 * j - i)],
    "sum": lambda table, i, j: table.T[:, buckets(j + i)],
    "rounded positions": lambda table, i, j: table.T[:, buckets(j // 2 - i // 2)],
    "a table for each query": lambda table, i, j: table.T[:, (buckets(j - i) + i) // 3],
    "running sum": lambda table, i, j: table.T[:, buckets(j - i)].cumsum(-1) / 9,
    "padding index": lambda table, i, j: F.embedding(buckets(j - i), table, padding_idx=3).permute(2, 0, 1),
    "detached part": lambda table, i, j: (table.T[:, buckets(j - i)].detach() + i).sin(),
}


def with_bias(bias):
    return lambda q, k, v, table: (scores(q, k) + bias(table, *grid(q, k)).to(q.dtype)).softmax(-1) @ v


def by_distance(bias):
    return with_bias(lambda table, i, j: bias(table, j - i))


def largest_tensors(found):
    """A compiler that notes the elements of the largest tensor in each graph."""

    def compiler(module, examples):
        values = [x.meta.get("example_value") for x in module.graph.nodes if x.users]
        found.append(max(x.numel() for x in values if torch.is_tensor(x) and 16 not in x.shape))
        return module

    return compiler


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BY_DISTANCE)
def test_no_matrix_is_left(name, dtype):
    args, sizes = [x.to(dtype) for x in (*qkv(N, M), torch.randn(32, HEADS))], []
    check_fused(by_distance(BY_DISTANCE[name]), *args, kernel="cpp", compiler=largest_tensors(sizes))
    assert sizes[0] < N * M


@pytest.mark.parametrize("name", BY_PAIR)
def test_look_alikes_keep_their_matrix(name):
    args, sizes = (*qkv(N, M), torch.randn(32, HEADS)), []
    check_fused(with_bias(BY_PAIR[name]), *args, kernel="cpp", compiler=largest_tensors(sizes))
    assert sizes[0] >= N * M


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_lengths_may_vary(compiler):
    fn, table = by_distance(BY_DISTANCE["embedding"]), torch.randn(32, HEADS)
    rewritten = compiled(fn, dynamic=True, kernel="cpp", compiler=compiler)
    assert "h, j + n0 - i" in check_fused(fn, *qkv(N, M), table, rewritten=rewritten).formula
    for lengths in ((9, 70), (90, 11)):
        with torch.compiler.set_stance("fail_on_recompile"):
            check_fused(fn, *qkv(*lengths), table, rewritten=rewritten)


def test_layers_share_the_vector_and_the_padding_stays_a_mask():
    def layers(q, k, v, table, keep):
        i, j = grid(q, k)
        mask = BY_DISTANCE["embedding"](table, j - i) + (~keep).to(q.dtype) * torch.finfo(torch.bfloat16).min
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, mask), k, v, mask)

    def compiler(module, examples):
        graphs.append(module.code)
        return module

    graphs, args = [], [x.bfloat16() for x in (*qkv(N, M), torch.randn(32, HEADS))]
    site = check_fused(layers, *args, padding([M, 20], M), count=2, kernel="cpp", compiler=compiler)
    assert graphs[0].count("aten.log.") == 1 and "round" not in site.formula and site.mask.startswith("data")


def test_an_index_out_of_range_raises():
    with pytest.raises(IndexError):
        compiled(by_distance(BY_DISTANCE["index"]), kernel="cpp")(*qkv(N, M), torch.randn(20, HEADS))


def test_a_site_that_is_left_alone_gets_no_vector():
    def returns_weights(q, k, v, table):
        i, j = grid(q, k)
        weights = (scores(q, k) + BY_DISTANCE["index"](table, j - i)).softmax(-1)
        return weights @ v, weights

    graphs = []
    compiled(returns_weights, compiler=lambda module, _: graphs.append(module.code) or module)(
        *qkv(N, M), torch.randn(32, HEADS)
    )
    assert graphs[0].count("aten.log.") == 1


def test_a_stored_program_holds_the_vector():
    class Layer(torch.nn.Module):
        forward = staticmethod(by_distance(BY_DISTANCE["embedding"]))

    args, length = (*qkv(N), torch.randn(32, HEADS)), torch.export.Dim("length", max=999)
    program = torch.export.export(Layer(), args, dynamic_shapes=[{2: length}] * 3 + [None])
    with attnrewrite.record() as report:
        rewritten = attnrewrite.rewrite(program, options={"force": True})
    longer = *qkv(M), args[3]
    torch.testing.assert_close(rewritten.module()(*longer), Layer()(*longer))
    assert "h, j + n0 - i" in report.sites[0].formula
