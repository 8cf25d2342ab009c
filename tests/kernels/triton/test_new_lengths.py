"""A server must not stop to build a kernel because a length is new. The kernels are compiled for an absent H100."""

import os
import random
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch

from attnrewrite import functional
from attnrewrite.kernels import Target
from attnrewrite.kernels.triton.sm90 import scheme as sm90
from attnrewrite.runtime import timings
from tests.helpers import INF, compiled, forget_plans, grid, needs_triton, padding, qkv, results, scores
from tests.jagged.programs import offsets_of


def padded_window(q, k, v, keep):
    i, j = grid(q, k)
    return scores(q, k).masked_fill(~keep | ((i - j).abs() > 64), -INF).softmax(-1) @ v


def stored_mask(q, k, v, keep):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, keep)


def calls():
    """For each kind of site, a function of the batch, the length and the tokens that calls it."""
    window, stored = (compiled(fn, True, kernel="triton", force=True) for fn in (padded_window, stored_mask))

    def packed(batch, length, *qkv):
        tokens = (x.transpose(1, 2).flatten(0, 1) for x in qkv)
        functional.attention(*tokens, cu_seqlens_q=offsets_of([length] * batch), max_seqlen_q=length)

    return {
        "window": lambda batch, length, *qkv: results(window, [*qkv, padding([length] * batch, length)], True),
        "stored": lambda batch, length, *qkv: stored(*qkv, torch.ones(batch, 1, length, length, dtype=torch.bool)),
        "direct": lambda batch, length, *qkv: functional.attention(*(x.transpose(1, 2) for x in qkv), causal=True),
        "packed": packed,
    }


def build_ahead():
    """Inductor gets to see both passes, and the first call of either then finds all its kernels."""
    from tests.kernels.triton.ahead_of_time import absent_gpu

    forget_plans()
    ahead, later, args = set(), set(), [*(x.bfloat16() for x in qkv(300, dim=64, heads=3)), padding([300, 9], 300)]
    with (
        absent_gpu(
            "sm_90", lambda launch, kernel: (ahead if torch.compiler.is_compiling() else later).add(kernel.hash)
        ),
        torch.compiler.config.patch(force_disable_caches=True),
    ):
        results(compiled(padded_window, True, kernel="triton", compiler="inductor"), args, True)
    assert len(later) == 6 and ahead == later, (len(ahead), len(later))


def time_candidates():
    """To name them, a scheme reads the tile map of the call."""
    from tests.kernels.triton.ahead_of_time import absent_gpu

    args = [*(x.bfloat16() for x in qkv(200, dim=128, heads=2)), padding([200, 9], 200)]
    pays = sm90.sharing_pays
    with (
        absent_gpu("sm_90"),
        mock.patch.object(sm90, "sharing_pays", pays),
        mock.patch("attnrewrite.rewriting.rewriter.target_of", return_value=Target("cpu", tunes=True)),
        mock.patch.object(timings, "fastest", side_effect=lambda question, steps, device: next(iter(steps))) as fastest,
    ):
        compiled(stored_mask, True, kernel="triton", force=True)(args[0][:, :, :1], *args[1:])
    assert fastest.called


def main():
    from tests.kernels.triton.ahead_of_time import absent_gpu

    draw, kernels = random.Random(0), defaultdict(set)
    with absent_gpu("sm_90", lambda launch, kernel: kernels[name, kernel.name].add(kernel.hash)):
        for name, call in calls().items():  # noqa: B007
            for length in (700, 256, 1024, 1025, 64, 17, 2, *draw.sample(range(3, 1500), 10)):
                batch = draw.randint(2, 9)
                call(batch, length, *(x.bfloat16() for x in qkv(length, dim=64, heads=2, batch=batch)))
    assert {name for name, kernel in kernels if kernel == "hopper_forward_kernel"} == set(calls())
    assert {len(built) for built in kernels.values()} == {1}, {key: len(built) for key, built in kernels.items()}


@needs_triton
def test_one_kernel_serves_all_lengths_and_is_built_ahead():
    options = {"cwd": Path(__file__).parents[3], "env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    done = subprocess.run([sys.executable, "-m", __name__], capture_output=True, **options)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    main()
    build_ahead()
    time_candidates()
