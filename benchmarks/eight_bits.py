"""Times `precision="8bit"` beside our half precision and SDPA on a GPU, the quantisation counted.

SageAttention's Triton release (`sageattention==1.0.6`) runs too if it is installed. It takes no window.
Our kernel is pinned, so 8 bits also run where a site would find them slower and stay in half precision.
"""

import argparse
import importlib.util
import math
import os
from functools import partial

import torch
import torch.nn.functional as F

import attnrewrite
from attnrewrite import functional
from attnrewrite.planning.eight_bits.judging import FIRST_ATTENTIONS
from benchmarks.attention import OURS
from benchmarks.measure import relative_error
from benchmarks.site_races import compiled_apart, race_sites

GRID = 16, 32, 32
WINDOWS = {
    "3-D window of 12 x 24 x 24": {"kernel_size": (12, 24, 24)},
    "3-D window of 8 x 16 x 16": {"kernel_size": (8, 16, 16)},
    "3-D window of 12 x 24 x 24, stride 4 x 8 x 8": {"kernel_size": (12, 24, 24), "stride": (4, 8, 8)},
    "3-D window of 5 x 9 x 9": {"kernel_size": (5, 9, 9)},
}
SITES = [("dense", 128), ("causal", 128), *((name, 128) for name in WINDOWS), ("dense", 64)]


def steps_for(mask, q, k, v):
    """The tensors are `[batch, tokens, heads, dim]`."""

    def on_the_grid(precision):
        """From one line, so that the timed calls belong to the site that has finished measuring."""
        tokens = (x.unflatten(1, GRID) for x in (q, k, v))
        return functional.neighborhood_attention(*tokens, **WINDOWS[mask], precision=precision)

    if mask in WINDOWS:
        return {"half": partial(on_the_grid, None), OURS: partial(on_the_grid, "8bit")}

    def sdpa(q, k, v):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first, is_causal=mask == "causal").transpose(1, 2)

    functions = {"half": compiled_apart(sdpa, backend=OURS), "sdpa": sdpa}
    functions[OURS] = compiled_apart(sdpa, backend=OURS, options={"precision": "8bit"})
    if importlib.util.find_spec("sageattention"):
        from sageattention import sageattn

        functions["sage"] = partial(sageattn, tensor_layout="NHD", is_causal=mask == "causal")
    return {who: partial(fn, q, k.clone() if who == "sage" else k, v) for who, fn in functions.items()}  # it edits k


def prepare(site, device, heads=24):
    mask, dim = site
    steps = steps_for(mask, *torch.randn(3, 1, math.prod(GRID), heads, dim, device=device, dtype=torch.bfloat16))
    with attnrewrite.record() as report:
        outputs = {who: step() for who, step in steps.items()}
    errors = {who: relative_error([x], [outputs["half"]]) for who, x in outputs.items() if who in (OURS, "sage")}
    (verdict,) = report.precisions
    for _ in range(FIRST_ATTENTIONS):  # these calls measure
        steps[OURS]()
    outcome = ", ".join([verdict.objection or "8 bits", *(f"{who} off by {x:.1%}" for who, x in errors.items())])
    return steps, {"kernel": outcome, "right": errors[OURS] <= verdict.bound}


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    os.environ["ATTNREWRITE_KERNEL"] = "triton"
    race_sites(dict(enumerate(SITES)), prepare, "cuda", jobs=len(SITES))


if __name__ == "__main__":
    main()
