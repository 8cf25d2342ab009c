"""A few new queries against whole histories, with mask rows picked by a boolean index."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import check, check_fused, compiled
from tests.jagged import programs as p

LIMIT, LENGTHS = 24, [24, 4, 11]


def inputs(new=4, lengths=LENGTHS, dtype=torch.int64):
    return torch.randn(new * len(lengths), 2, 16), *p.tokens(sum(lengths))[1:], p.offsets_of(lengths, dtype)


def cached(*args):
    return p.cached_hstu(LIMIT, 0.3, *args)


@pytest.mark.parametrize("parts", p.mask_parts(torch.tensor([3, 0, 6]), causal=()), ids=p.label)
def test_every_mask(parts):
    site = check_fused(lambda *args: p.cached_hstu(LIMIT, 0.3, *args, **parts), *inputs(), wide=False)
    assert site.mask.startswith("jagged") and "stay" not in site.reason
    assert not torch._dynamo.config.capture_dynamic_output_shape_ops


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("new", "lengths"), [(4, LENGTHS), (1, LENGTHS), (3, [9])])
def test_shapes(new, lengths, dynamic):
    site = check_fused(cached, *inputs(new, lengths, torch.int32), wide=False, dynamic=dynamic)
    assert site.mask.startswith("jagged")


@pytest.mark.parametrize("fullgraph", [False, True])
def test_under_inductor(fullgraph):
    rewritten = torch.compile(cached, backend="attnrewrite", fullgraph=fullgraph, options={"strict": True})
    assert check_fused(cached, *inputs(), wide=False, rewritten=rewritten).mask.startswith("jagged")


@pytest.mark.parametrize("lengths", [[24, 3, 11], [25, 4, 11]])
def test_sequences_that_eager_rejects(lengths):
    with pytest.raises(RuntimeError):
        cached(*inputs(lengths=lengths))
    with pytest.raises(RuntimeError, match="must hold its new queries"):
        compiled(cached)(*inputs(lengths=lengths))


def test_a_selection_that_is_no_run_keeps_its_graph_break():
    def f(q, k, v, rows, picked):
        return (F.silu(q @ k.mT) * rows.flatten(0, 1)[picked.view(-1)].view(-1, 2, 5)) @ v

    graphs = []
    picked = torch.tensor([[1, 0, 1, 1, 0], [0, 0, 0, 0, 1]], dtype=torch.bool)
    args = torch.randn(2, 2, 8), torch.randn(2, 5, 8), torch.randn(2, 5, 8), torch.randn(2, 5, 5), picked
    assert not check(f, *args, compiler=lambda graph, _: graphs.append(graph) or graph)
    assert len(graphs) == 2 and not torch._dynamo.config.capture_dynamic_output_shape_ops


def test_a_selection_that_meets_no_scores_is_left_as_it_is():
    def f(q, k, v, lengths):
        at = torch.arange(5)
        return q[(at >= lengths - 1) & (at < lengths)] * k[0, :1], (q @ k.mT).softmax(-1) @ v

    check_fused(f, *torch.randn(3, 1, 5, 8), torch.tensor([[0]]), fullgraph=True)


def test_a_run_that_may_be_short_is_left_as_it_is():
    def f(q, k, v, lengths):
        at = torch.arange(5)
        return q[(at >= lengths - 2) & (at < lengths)].sum() + (q @ k.mT).softmax(-1) @ v

    check_fused(f, *torch.randn(3, 2, 5, 8), torch.tensor([[1], [4]]), fullgraph=True)
