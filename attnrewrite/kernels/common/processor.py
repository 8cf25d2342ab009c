"""The features and sizes that decide between the CPU's kernels. `python -m benchmarks.small` measures the sizes."""

from __future__ import annotations

import math
from functools import cache

import torch

from ...compat.symbols import hint
from ...runtime.provider import Offer, Rank, trains
from ...spec import AttentionSpec, Operands
from ...spec.evaluate import padded_extents

TINY = 2**17  # scores
SHORT_ROW = 64  # keys, and features
MORE_WITH_SHORT_ROWS = 8  # times as many scores as are tiny
FEW_QUERIES = 2  # take about as long as one, since reading the keys dominates
DECODED_QUERIES = 4  # with more, `cpp` is faster on AMD at any size that is not tiny
SMALL_DENSE, SMALL_CAUSAL = 2**20, 2**18  # scores, below which PyTorch's kernel is over before ours has gained


@cache
def _capabilities() -> dict[str, object]:
    return dict(torch.cpu.get_capabilities())


def _is_amd() -> bool:
    return "AMD" in str(_capabilities().get("cpu_name"))


def multiplies_pairs() -> bool:
    """Whether AVX-512 has bfloat16 products, and they are known to be faster than those of float32."""
    return (
        _is_amd() and bool(_capabilities().get("avx512_bf16")) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def has_faster_products(dtype: torch.dtype) -> bool:
    """Whether PyTorch may have matrix units to multiply with, or `cpp` only the baseline's short vectors."""
    if dtype != torch.float32 and _capabilities().get("amx_tile"):
        return True
    return torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")


def favours_sdpa(operands: Operands, causal: bool) -> bool:
    """Whether SDPA is likely to beat `cpp` on dense or causal attention. It uses MKL, which was timed only on AMD."""
    extents, dtype = [hint(n) for n in operands.extents], operands.q.dtype
    small = TINY if _is_amd() and extents[2] > DECODED_QUERIES else SMALL_CAUSAL if causal else SMALL_DENSE
    if has_faster_products(dtype) or math.prod(extents) * _weight_of_a_score(operands) < small:
        return True
    return not (causal or _is_amd())


def _weight_of_a_score(operands: Operands) -> float:
    """The limits are for heads of 64. In training on AMD, `cpp` pays that much sooner with wider ones."""
    return max(hint(operands.q.size(3)) / 64, 1) if trains(operands) and _is_amd() else 1


def too_tiny(spec: AttentionSpec, operands: Operands) -> Offer | None:
    """No gain, if the plain code is over before a kernel starts."""
    return _under(TINY, spec, operands)


def too_small_to_train(spec: AttentionSpec, operands: Operands) -> Offer | None:
    """No gain. In training, even `sdpa` runs behind our operator, and short rows of narrow heads save it little."""
    if not trains(operands):
        return None
    is_short = max(hint(operands.k.size(2)), hint(operands.q.size(3))) <= SHORT_ROW
    return _under(TINY * (MORE_WITH_SHORT_ROWS if is_short else 1), spec, operands)


def _under(limit: int, spec: AttentionSpec, operands: Operands) -> Offer | None:
    """A dynamic size may grow, so is never under the limit."""
    batch, heads, queries, keys = padded_extents(spec, operands)
    if spec.jagged or not all(isinstance(n, int) for n in (batch, queries, keys)):
        return None
    rows, group = hint(batch * heads), hint(heads // operands.k.size(1))  # plain code also copies the keys of a group
    if rows * max(queries, FEW_QUERIES * group) * keys * _weight_of_a_score(operands) >= limit:
        return None
    return Offer(Rank.NO_GAIN, f"{rows * queries * keys:,} scores take less time than the call of a fused kernel")


def lone_queries(operands: Operands) -> Offer | None:
    """No gain, if each float32 key meets one query. The plain code then reads the keys once, and has few scores."""
    q, k = operands[:2]
    lone = q.dtype == torch.float32 and hint(q.size(2) * q.size(1)) == hint(k.size(1))
    return Offer(Rank.NO_GAIN, "with one query for each key head, the plain products are faster") if lone else None
