"""Estimates a site's time on an H100, as written and on each kernel, from its operations and bytes.

The estimates only have to tell a clear loss from a gain. `python -m benchmarks.random_sites` checks the decisions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..compat.symbols import guard, hint, is_static
from ..kernels.common.reach import reached_share
from ..runtime.provider import TYPICAL_LENGTH, has_backward
from ..runtime.speeds import Pace, Speed
from ..spec import AttentionSpec, Operands, Original, masks
from ..spec.evaluate import padded_extents
from ..spec.expr import BATCH, HEAD

BYTES_PER_SECOND = 2.7e12
MULTIPROCESSORS, ROWS_OF_A_BLOCK = 132, 64
LAUNCH = 3e-6  # seconds, for each kernel of the plain code
CALL = 8e-6  # for each pass of a fused kernel
UPGRADE = 8e-6  # that a pass must save beside SDPA, for its tile map and its time on the host
PRODUCT_TERAFLOPS = {"half": 650, "tf32": 300, "float32": 48}  # of cuBLAS
MASKED_SDPA = {
    "half": Speed(Pace(330, 1.0), Pace(250, 3.0)),
    **dict.fromkeys(("tf32", "float32"), Speed(Pace(28), Pace(26))),
}
TOO_MANY_SCORES = 2**30  # to keep in memory, even where that would be faster


@dataclass(frozen=True)
class Work:
    """One call of a site."""

    heads: int  # in the whole batch
    queries: int
    keys: int
    dim: int
    value_dim: int
    group: int  # query heads for each key head
    itemsize: int
    precision: str
    live: float  # the share of the pairs that a kernel which skips tiles visits, as far as formulas show
    loaded_bytes: int  # of masks and biases that vary with both the batch and the head, and so miss the cache
    trains: bool

    @staticmethod
    def of(spec: AttentionSpec, operands: Operands, original: Original) -> Work:
        """A length that varies counts as long, but for SDPA with few queries, where the host's time would tell."""
        q, k, v = operands[:3]
        batch, heads, *lengths = map(hint, extents := operands.extents)
        sizes = tuple(map(hint, operands.sizes))
        live = 1.0 if None in sizes else reached_share(masks.live(spec), *lengths, ROWS_OF_A_BLOCK, sizes)
        queries, keys = (hint(n) if is_static(n) else max(hint(n), TYPICAL_LENGTH) for n in extents[2:])
        keys = lengths[1] if original == "sdpa" and queries < ROWS_OF_A_BLOCK else keys
        loaded = sum(x.itemsize for x in stored_like_scores(spec, operands)) * batch * heads * queries * keys
        shape = batch * heads, queries, keys, hint(q.size(3)), hint(v.size(3)), heads // hint(k.size(1))
        return Work(*shape, q.itemsize, _precision(q), live, loaded, has_backward(operands))

    @property
    def pairs(self) -> int:
        return self.heads * self.queries * self.keys

    def token_bytes(self, width: int, share_of_keys: float = 1.0) -> float:
        return self.heads * (self.queries + self.keys * share_of_keys / self.group) * width * self.itemsize


def _precision(q: Tensor) -> str:
    return "half" if q.itemsize == 2 else "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "float32"


def stored_like_scores(spec: AttentionSpec, operands: Operands) -> list[Tensor]:
    """The masks and biases that have an element for each score."""
    extents = [hint(n) for n in padded_extents(spec, operands)]
    axes = [axis for axis, n in zip((BATCH, HEAD), extents, strict=False) if n > 1]
    tensors = (operands.tensors[x.value] for x in masks.matrix_loads(*spec.formulas) if all(map(x.uses, axes)))
    return [x for x in tensors if hint(x.numel()) >= math.prod(extents)]


def fits_in_memory(operands: Operands) -> bool:
    """Whether the scores do. Dynamic sizes get a guard, so that a longer call is planned again."""
    return guard(math.prod(operands.extents) < TOO_MANY_SCORES)


def gain(work: Work, original: Original, seconds: float) -> float | None:
    """The time of the code as written, over that of a kernel. None if it is not known."""
    if original == "sdpa":
        return on_a_kernel(work, MASKED_SDPA[work.precision], False) / (seconds + UPGRADE * (1 + work.trains))
    return _as_a_matrix(work) / seconds if original == "matrix" else None


def _as_a_matrix(work: Work) -> float:
    """With the steps between the products in one kernel, as under Inductor."""
    scores, rate = work.pairs * work.itemsize, PRODUCT_TERAFLOPS[work.precision] * 1e12
    products = sum(
        max(2 * work.pairs * n / rate, (scores + work.token_bytes(n)) / BYTES_PER_SECOND) + LAUNCH
        for n in (work.dim, work.value_dim)
    )
    forward = products + (2 * scores + work.loaded_bytes) / BYTES_PER_SECOND + LAUNCH
    return forward + work.trains * (2 * products + 3 * scores / BYTES_PER_SECOND + LAUNCH)


def on_a_kernel(work: Work, speed: Speed, skips: bool) -> float:
    dim, live = work.dim + speed.more_features, work.live if skips else 1.0
    moved = work.token_bytes(dim + work.value_dim, min(1.0, live * work.queries)) + work.loaded_bytes * live

    def one_pass(pace: Pace, features: int, passes_over_memory: int, splits_keys: bool) -> float:
        packed = work.group if splits_keys else 1
        blocks = work.heads / packed * math.ceil(work.queries * packed / ROWS_OF_A_BLOCK)
        for_a_pair = max(2 * features / pace.teraflops, pace.picoseconds) + pace.more_picoseconds
        computing = blocks * ROWS_OF_A_BLOCK * work.keys * live * for_a_pair * 1e-12
        busy = 1.0 if splits_keys else min(1.0, blocks / MULTIPROCESSORS)
        return max(computing, passes_over_memory * moved / BYTES_PER_SECOND) / busy + CALL

    forward = one_pass(speed.forward, dim + work.value_dim, 1, speed.splits_keys)
    return forward + work.trains * one_pass(speed.backward, 3 * dim + 2 * work.value_dim, 3, False)
