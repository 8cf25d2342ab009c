"""Holds a function on DTensors to what it gives in one process."""

from collections import Counter
from functools import cache

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._pytree import tree_leaves

import attnrewrite
from tests.helpers import INF, assert_within_contract, compiled, grid, results

ALL, BATCH, HEADS, TOKENS = Replicate(), Shard(0), Shard(1), Shard(2)
GATHERS_KEYS = {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}


@cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


def beside(x, like):
    """A tensor that every rank builds for itself."""
    if not isinstance(like, DTensor):
        return x
    return DTensor.from_local(x, like.device_mesh, [Replicate()] * like.device_mesh.ndim, run_check=False)


def scores(q, k):
    return q @ k.transpose(-2, -1) * 0.25


def causal(q, k, v):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(beside(j > i, q), -INF).softmax(-1) @ v


def counting(counts):
    """A compiler that counts the collectives of both passes."""

    def count(graph, _):
        names = (str(x.target) for x in graph.graph.nodes)
        counts.update(x.split(".")[1] for x in names if x.startswith(("_c10d_functional.", "_dtensor.")))
        del counts["wait_tensor"], counts["_wrap_tensor_autograd"]
        return make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=count, bw_compiler=count, partition_fn=min_cut_rematerialization_partition)


def on_mesh(fn, mesh, placements):
    """Takes and gives whole tensors, so gradients come back through the collectives."""

    def run(*args):
        pairs = zip(args, placements, strict=True)
        everywhere = [Replicate()] * mesh.ndim
        parts = [
            x if p is None else DTensor.from_local(x, mesh, everywhere).redistribute(placements=tree_leaves(p))
            for x, p in pairs
        ]
        out = fn(*(x.contiguous() if torch.is_tensor(x) else x for x in parts))
        run.placements = getattr(out, "placements", None)
        return out.full_tensor() if isinstance(out, DTensor) else out

    return run


def check(fn, args, placements, mesh=(2,), train=True, rewritten=None, **options):
    """Returns the sites, and the collectives that the compiled code has."""
    counts, mesh = Counter(), mesh_of(*mesh)
    ours = on_mesh(rewritten or compiled(fn, **{"compiler": counting(counts)} | options), mesh, placements)
    with attnrewrite.record() as report:
        got = results(ours, args, train)
    assert_within_contract(got, results(fn, args, train), results(fn, args, train, torch.float64))
    if not rewritten:
        eager = on_mesh(fn, mesh, placements)
        eager(*args)
        assert ours.placements == eager.placements
    return report.sites, dict(counts)


def check_fused(fn, args, placements, part, collectives=None, **options):
    (site,), counts = check(fn, args, placements, **options)
    assert site.rewritten and site.reason.endswith(part), site.reason
    assert counts == (collectives or {}), counts
    return site


def spread(x, *placements, mesh=(2,)):
    return distribute_tensor(x, mesh_of(*mesh), placements, src_data_rank=None)
