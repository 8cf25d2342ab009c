"""Times calls of `flex_attention` as they are and as we replace them, on a GPU, to find where replacing pays."""

import itertools
import multiprocessing

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .measure import median_times

SHAPES = [(4, 16, 1024, 64), (2, 16, 4096, 128)]  # batch, heads, length, head size
MODS = {  # of the scores and of the mask
    "causal": (None, lambda b, h, i, j: j <= i),
    "window": (None, lambda b, h, i, j: (j <= i) & (i - j < 256)),
    "cap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), None),
    "alibi": (lambda s, b, h, i, j: s + torch.exp2(-(h + 1) / 2) * (j - i), lambda b, h, i, j: j <= i),
    "distance in a window": (lambda s, b, h, i, j: s - (i - j).abs() / 64, lambda b, h, i, j: (i - j).abs() < 128),
}


def compare(name, shape, all_compiled, device_is_free):
    score_mod, mask_mod = MODS[name]
    blocks = mask_mod and create_block_mask(mask_mod, None, None, shape[2], shape[2], device="cuda")
    args = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]

    def call(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks)

    def step(fn, trains):
        def run():
            with torch.set_grad_enabled(trains):
                out = fn(*args)
            return torch.autograd.grad(out, args, out.detach()) if trains else out

        run()
        return run

    try:
        both = {
            "flex": torch.compile(call),
            "ours": torch.compile(call, backend="attnrewrite", options={"force": True}),
        }
        modes = {mode: {who: step(fn, mode == "train") for who, fn in both.items()} for mode in ("infer", "train")}
    finally:
        all_compiled.wait()
    with device_is_free:
        for mode, steps in modes.items():
            flex, ours = median_times(steps, "cuda", lead_ms=2, rounds=11).values()
            print(f"{name:22}{shape!s:20}{mode}: Flex {flex:.3f} ms, ours {ours:.3f}, {flex / ours:.2f}x", flush=True)


def main():
    context, cases = multiprocessing.get_context("spawn"), list(itertools.product(MODS, SHAPES))
    shared = context.Barrier(len(cases)), context.Lock()
    jobs = [context.Process(target=compare, args=(*case, *shared)) for case in cases]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()


if __name__ == "__main__":
    main()
