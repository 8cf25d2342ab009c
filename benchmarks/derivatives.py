"""Times a Jacobian-vector product beside Inductor and eager, and a gradient penalty beside eager, on a GPU.

The product is plain code under our backend. Compiled code has no double backward, so the penalty is a direct call.
"""

import argparse
import itertools
from functools import partial

import torch

import attnrewrite
from attnrewrite import functional
from benchmarks.attention import OURS
from benchmarks.measure import median_times, peak_mib, relative_error
from benchmarks.site_races import compiled_apart, race_sites
from benchmarks.workloads import distance, inputs, scores

TOLERANCE = 0.05
WINDOWS = {"dense": (None, None), "causal": (None, 0), "window": (512, 0)}


def plain(window, q, k, v):
    (left, right), s = window, scores(q, k)
    s = s if right is None else s.masked_fill(distance(q) < -right, -torch.inf)
    s = s if left is None else s.masked_fill(distance(q) > left, -torch.inf)
    return s.softmax(-1) @ v


def direct(window, q, k, v):
    return functional.attention(*(x.transpose(1, 2) for x in (q, k, v)), window=window).transpose(1, 2)


def product(window, qkv, tangents):
    return torch.func.jvp(partial(plain, window), qkv, tangents)


def penalty(attention, qkv, upstream):
    """The forward pass, a backward pass with a graph, and the backward pass of the gradients' squares."""
    slopes = torch.autograd.grad(attention(*qkv), qkv, upstream, create_graph=True)
    return torch.autograd.grad(slopes, qkv, [x.detach() for x in slopes])


def steps_for(what, window, shape, device):
    qkv, others = (inputs(device, *shape) for _ in range(2))
    if what == "jvp":
        functions = {"eager": product, "inductor": compiled_apart(product), OURS: compiled_apart(product, backend=OURS)}
        return {who: partial(fn, window, qkv, others) for who, fn in functions.items()}
    qkv = [x.requires_grad_() for x in qkv]
    return {
        who: partial(penalty, partial(fn, window), qkv, others[0]) for who, fn in (("eager", plain), (OURS, direct))
    }


def prepare(site, device):
    what, mask, shape = site
    steps = steps_for(what, WINDOWS[mask], shape, device)
    with attnrewrite.record() as report:
        got = steps[OURS]()
    errors = [relative_error(got, step()) for step in steps.values()]
    torch.cuda.empty_cache()
    return steps, {"kernel": report.sites[0].kernel if report.sites else "direct", "right": max(errors) <= TOLERANCE}


def alone(length, device):
    """Plain code would not fit."""
    for what in ("jvp", "penalty"):
        step = steps_for(what, WINDOWS["causal"], (1, 16, length, 128), device)[OURS]
        assert all(x.isfinite().all() for x in step())
        ms = median_times({OURS: step}, device, rounds=3)[OURS]
        print(f"{what} at {length:,} causal tokens: {ms:.1f} ms, {peak_mib(step, device):,.0f} MiB with its results")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--long", type=int, default=65536, help="a length at which only attnrewrite runs")
    parser.add_argument("--jobs", type=int, default=4, help="how many sites compile at once")
    args = parser.parse_args()
    sites = itertools.product(("jvp", "penalty"), WINDOWS, [(2, 16, args.length, dim) for dim in (64, 128)])
    race_sites(dict(enumerate(sites)), prepare, "cuda", args.jobs)
    alone(args.long, "cuda")


if __name__ == "__main__":
    main()
