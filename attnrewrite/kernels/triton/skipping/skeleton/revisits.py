"""Finds the heads in which a row needed the skipped tiles."""

import triton
import triton.language as tl

STEP = tl.constexpr(1024)


@triton.jit(do_not_specialize=["queries", "pitch"], do_not_specialize_on_alignment=["Stats"])
def revisits_kernel(
    Stats: tl.tensor, Revisited: tl.tensor, queries: tl.tensor, pitch: tl.tensor, ROW: tl.constexpr, ROWS: tl.constexpr
) -> None:
    Stats += (tl.program_id(0).to(tl.int64) * ROWS + ROW) * pitch
    found = tl.zeros([STEP], tl.float32)
    for start in range(0, queries, STEP):
        i = start + tl.arange(0, STEP)
        found = tl.maximum(found, tl.load(Stats + i, i < queries, 0.0))
    tl.store(Revisited + tl.program_id(0), tl.max(found))
