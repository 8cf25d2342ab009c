"""Times attention over edges on `csr` against Inductor alone, to find the size from which it pays."""

import argparse
import itertools
import time

import torch
import torch.nn.functional as F

SHAPES = [  # nodes, edges for each, heads, features
    (256, 8, 4, 16),
    (2708, 4, 8, 8),
    (2000, 30, 4, 64),
    (20000, 10, 1, 7),
    (50000, 10, 4, 16),
]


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


def milliseconds(functions, args, trains, seconds=2.0):
    """The best time of each. They take turns, so that a busy machine slows all alike."""

    def step(fn):
        start = time.perf_counter()
        out = fn(*args)
        if trains:
            torch.autograd.grad(out, args[:3], out.detach())
        if out.is_cuda:
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    rounds, end = [list(map(step, functions))], time.perf_counter() + seconds
    while time.perf_counter() < end or len(rounds) < 6:
        rounds.append(list(map(step, functions)))
    return map(min, zip(*rounds, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="dot_scores,additive_scores,neighbours")
    options = parser.parse_args()
    functions = [x for x in (dot_scores, additive_scores, neighbours) if x.__name__ in options.only]
    for fn, trains, (nodes, degree, heads, dim) in itertools.product(functions, (False, True), SHAPES):
        torch.compiler.reset()
        qkv = [torch.randn(nodes, heads, dim, device=options.device, requires_grad=trains) for _ in range(3)]
        args = [*qkv, *torch.randint(nodes, (2, nodes * degree), device=options.device)]
        ours = torch.compile(fn, backend="attnrewrite", options={"force": True})
        plain, fused = milliseconds((torch.compile(fn), ours), args, trains)
        label = f"{fn.__name__}, {'training' if trains else 'inference'}, {nodes} x {degree} x {heads} x {dim}"
        print(f"{label:55} Inductor {plain:8.3f} ms, csr {fused:8.3f} ms, {plain / fused:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
