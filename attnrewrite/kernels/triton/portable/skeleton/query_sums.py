"""Lets the kernel for the gradients of the keys add up that of the queries too, which saves two of seven products.

The sums are float32, with a row for each place among the queries of each head.
"""

import triton
import triton.language as tl

from ...arguments import Inputs
from ...skeleton.constants import DIM_BLOCK, EVEN_KEYS, PRECISION
from ...skeleton.scalars import one_by_one
from ...skeleton.structures import QUERY_SIDE, Pairs
from ...skeleton.tiles import places_of, real_keys

LONGEST_STEP = tl.constexpr(128)


@triton.jit
def padded_queries(inputs: Inputs) -> tl.tensor:
    """With Hopper's double cells, the last step may lie wholly past the queries."""
    return tl.cdiv(places_of(inputs, QUERY_SIDE), LONGEST_STEP) * LONGEST_STEP


@triton.jit
def add_to_sums(Sums: tl.tensor, start: tl.tensor, dscore: tl.tensor, k: tl.tensor, pairs: Pairs) -> None:
    """`Sums` are those of one head, and the keys of `dscore` run down. A row past the last key may be infinite."""
    if not EVEN_KEYS:
        dscore = tl.where(real_keys(pairs.j, pairs.inputs), dscore, 0.0)
    # Between two transposes, Triton chooses the warps' shares of this product apart from those of the others.
    dq = tl.trans(tl.dot(tl.trans(dscore.to(k.dtype)), k, input_precision=PRECISION))
    places = tl.arange(0, dq.shape[1])[None, :] * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[:, None]
    tl.atomic_add(one_by_one(Sums + tl.cast(start, tl.int64) * DIM_BLOCK) + places, dq, sem="relaxed")
