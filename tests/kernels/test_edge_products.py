"""Each implementation of the two products over edges, with its gradients."""

import importlib

import pytest
import torch

from attnrewrite.kernels.csr import edge_chunks, edge_loops, edges
from tests.helpers import TRITON_DEVICE, check, needs_triton, threads


def plain(q, k, v, source, target):
    messages = (q[target] * k[source]).sum(-1, keepdim=True) * v[source]
    return messages.new_zeros(len(q), *v.shape[1:]).index_add(0, target, messages)


def fused(q, k, v, source, target):
    lists = edges.listed(target, len(q)), source
    return edges.SUMS(edges.DOTS(q, k, *lists), v, *lists)


def inputs(count, dim, value_dim, device="cpu"):
    """The keys have their heads first in memory, and the values their features."""
    qkv = torch.randn(9, 3, dim), torch.randn(3, 7, dim).transpose(0, 1), torch.randn(value_dim, 3, 7).permute(2, 1, 0)
    return [x.to(device) for x in (*qkv, torch.randint(1, 7, (count,)), torch.randint(8, (count,)))]


@pytest.mark.parametrize("name", ["loops", "chunks", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize(("count", "dim", "value_dim"), [(150, 3, 50), (70, 136, 8), (0, 3, 3)])
def test_against_plain_code(name, count, dim, value_dim, monkeypatch):
    implementation = importlib.import_module(f"attnrewrite.kernels.csr.edge_{name}")
    monkeypatch.setattr(edges, "_implementation", lambda *_: implementation)
    monkeypatch.setattr(edge_chunks, "CHUNK_FLOATS", 2**10)
    monkeypatch.setattr(edge_loops, "FLOATS_FOR_A_THREAD", 2**6)
    with threads(3):
        check(plain, *inputs(count, dim, value_dim, TRITON_DEVICE if name == "triton" else "cpu"), rewritten=fused)


def test_without_a_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in edge_loops.obstacle(11)
    check(plain, *inputs(40, 11, 11), rewritten=fused)


def test_second_derivatives():
    def penalised(fn):
        def run(q, *rest):
            return torch.autograd.grad(fn(q, *rest).square().sum(), q, create_graph=True)

        return run

    check(penalised(plain), *inputs(40, 3, 3), rewritten=penalised(fused))
