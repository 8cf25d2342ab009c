"""Scores far beyond the range in which a float32 logsumexp is precise, and beyond the reach of ordinary fills."""

import pytest
from torch.utils.checkpoint import checkpoint

from attnrewrite import functional
from tests.helpers import INF, check, check_fused, compiled, grid, padding, qkv


def attend(q, k, v, change=lambda s, i, j: s):
    return change(q @ k.mT * 24**-0.5, *grid(q, k)).softmax(-1) @ v


PROGRAMS = {
    "dense": attend,
    "causal": lambda *x: attend(*x, lambda s, i, j: s.masked_fill(j > i, -INF)),
    "window": lambda *x: attend(*x, lambda s, i, j: s.masked_fill((j - i).abs() > 9, -1e9)),
    "added": lambda *x: attend(*x, lambda s, i, j: s + (j > i) * -1e9),
    "checkpointed": lambda *x: checkpoint(attend, *x, use_reentrant=False),
}


def inputs(size):
    q, k, v = qkv(70, dim=24, heads=2)
    return q * size, k * size, v


@pytest.mark.parametrize("kernel", ["sdpa", "cpp", "tiled"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_the_cpu(name, kernel):
    fused = compiled(PROGRAMS[name], kernel=kernel)
    check_fused(PROGRAMS[name], *inputs(1), rewritten=fused)
    for size in (7, 10, 15, 100, 3e3, 1e6, 1e12):
        check(PROGRAMS[name], *inputs(size), rewritten=fused)


@pytest.mark.parametrize("name", ["dense", "causal"])
def test_a_direct_call(name):
    def direct(*args):
        return functional.attention(*(x.transpose(1, 2) for x in args), causal=name == "causal").transpose(1, 2)

    check(PROGRAMS[name], *inputs(3e3), rewritten=direct)


def test_scores_that_overcome_a_fill_added_to_the_bias_of_a_library():
    def f(q, k, v, keep):
        return attend(q, k, v, lambda s, i, j: s + ~keep * -1e9)

    check_fused(f, *inputs(1e6), padding([70, 30], 70), kernel="math", train=False)
