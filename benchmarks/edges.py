"""Times attention over edges on `csr` against Inductor alone, to find the size from which it pays."""

import argparse
import itertools

import torch
import torch.nn.functional as F

from benchmarks.attention import OURS
from benchmarks.site_races import compiled_apart, contenders, race_sites

SHAPES = [  # nodes, edges for each, heads, features
    (256, 8, 4, 16),
    (2708, 4, 8, 8),
    (2000, 30, 4, 64),
    (20000, 10, 1, 7),
    (50000, 10, 4, 16),
]
LARGE_SHAPES = [(20000, 16, 8, 32), (170000, 7, 8, 32), (50000, 100, 4, 16)]


def softmax_by_target(scores, target, nodes):
    index, empty = target[:, None].expand_as(scores), scores.new_zeros(nodes, scores.size(1))
    e = (scores - empty.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)[target]).exp()
    return e / (empty.scatter_add(0, index, e)[target] + 1e-16)


def dot_scores(q, k, v, source, target):
    weights = softmax_by_target((q[target] * k[source]).sum(-1) / 8, target, len(q))
    return torch.zeros_like(v).index_add(0, target, weights[..., None] * v[source])


def additive_scores(q, k, v, source, target):
    weights = softmax_by_target(F.leaky_relu(q.sum(-1)[target] + k.sum(-1)[source]), target, len(q))
    messages = weights[..., None] * v.index_select(0, source)
    return torch.zeros_like(v).scatter_add_(0, target.view(-1, 1, 1).expand_as(messages), messages)


def neighbours(q, k, v, source, target):
    nearest = source.view(len(q), -1)
    weights = ((q[:, None] * k[nearest]).sum(-1) / 8).softmax(1)
    return (weights[..., None] * v[nearest]).sum(1)


FORMS = {x.__name__: x for x in (dot_scores, additive_scores, neighbours)}


def prepare(site, device):
    name, mode, (nodes, degree, heads, dim) = site
    inputs = [
        *torch.randn(3, nodes, heads, dim, device=device),
        *torch.randint(nodes, (2, nodes * degree), device=device),
    ]
    ours = compiled_apart(FORMS[name], backend=OURS, options={"force": True})
    return contenders(
        {"inductor": compiled_apart(FORMS[name]), OURS: ours}, [x.clone() for x in inputs], mode == "train"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--jobs", type=int, default=1, help="how many sites compile at once")
    args = parser.parse_args()
    sites = itertools.product(args.only, ("infer", "train"), SHAPES + LARGE_SHAPES * (args.device != "cpu"))
    race_sites(dict(enumerate(sites)), prepare, args.device, args.jobs)


if __name__ == "__main__":
    main()
