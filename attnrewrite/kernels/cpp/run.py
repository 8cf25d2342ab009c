"""Gathers the arguments of each pass, and calls the core."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from ...compat.dispatch import TORCH_LIBRARY
from ...runtime.calls import Call, Gradients
from ...spec import AttentionSpec, masks
from ...spec.derivative import feels_delta
from ...spec.evaluate import band_limits, offsets_of, padded_extents
from ...spec.expr import SCORE
from ...spec.linear import MAX_EXTENT
from ..common import processor
from ..common.buckets import check_offsets
from .build import MAX_LIBRARIES, SKELETON, BuildError, Unavailable, library
from .codegen import source_of
from .pages import prefer_huge_pages
from .printer import TYPES, Slots
from .problem import Problem, Statistic, View
from .sums import LearnedSums

MOST_FEW_ROWS = 4  # as in skeleton/few_rows.h
BAD_INDEX = 0  # where in `env` the formulas flag an index out of range


@cache
def _core_source() -> str:
    return (SKELETON / "core.cpp").read_text()


def core() -> ctypes.CDLL:
    parallel_for()
    return library(_core_source())


@cache
def parallel_for() -> int | None:
    """Part of torch's stable C interface. Through it we run on torch's own threads, and link to nothing."""
    try:
        return ctypes.cast(ctypes.CDLL(TORCH_LIBRARY).torch_parallel_for, ctypes.c_void_p).value
    except (AttributeError, OSError) as error:
        raise Unavailable("this build of torch does not export torch_parallel_for") from error


@lru_cache(maxsize=MAX_LIBRARIES)
def _formulas(spec: AttentionSpec, slots: Slots, learned: tuple[int, ...]) -> ctypes.CDLL:
    return library(source_of(spec, slots, learned))


def forward(call: Call, out: Tensor, stats: Tensor) -> None:
    result, views = _in_float32(out), {}
    if masks.fills(call.spec).ceiling.uses(SCORE) and call.operands.k.numel():
        views["key_norm"] = torch.linalg.vector_norm(call.operands.k, dim=-1, dtype=torch.float32).amax(-1)
    views |= {"stats": stats.zero_().mT, **_pairs(call, out)}
    _run("forward", call, LearnedSums(call.spec, {}), views, {"out": result})
    out.copy_(result)
    if call.lse is not None:
        peak, total = stats[:, :, Statistic.PEAK], stats[:, :, Statistic.TOTAL]
        if call.peak is None:
            torch.add(peak, total.log(), out=call.lse)
        else:
            call.peak.copy_(peak).masked_fill_(empty := total == 0, -torch.inf)
            torch.log(total, out=call.lse).masked_fill_(empty, 0.0)


def backward(call: Call, out: Tensor, stats: Tensor, grad: Tensor, into: Gradients) -> None:
    if out.dtype != torch.float32 and call.spec.softmax and feels_delta(call.spec.score, tuple(into.tensors)):
        forward(call, out := torch.empty_like(out, dtype=torch.float32), stats := torch.empty_like(stats))
    targets = {"dq": into.q, "dk": into.k, "dv": into.v} | ({} if into.sink is None else {"dsink": into.sink})
    results, sums = {name: _in_float32(x) for name, x in targets.items()}, LearnedSums(call.spec, into.tensors)
    views = {"out": out, "stats": stats.mT, "grad": grad, "lse_grad": call.lse_grad, **_pairs(call, out)}
    _run("backward", call, sums, views, results)
    sums.finish()
    for name, target in targets.items():
        target.copy_(results[name])


def _pairs(call: Call, out: Tensor) -> dict[str, Tensor]:
    """Views of q and k for products of bfloat16 pairs. Both passes must choose alike, so strides are ignored."""
    q, k = call.operands[:2]
    if out.dtype != torch.bfloat16 or q.size(3) % 2 or q.size(2) <= MOST_FEW_ROWS or not processor.multiplies_pairs():
        return {}
    return {"q_pairs": _in_words(q), "k_pairs": _in_words(k)}


def _in_words(x: Tensor) -> Tensor:
    if x.stride(3) != 1 or any(n % 2 for n in (x.storage_offset(), *x.stride()[:3])):
        x = x.new_empty(x.shape).copy_(x)
    return x.view(torch.float32)


def _in_float32(x: Tensor) -> Tensor:
    """The buffer for a result. The core writes float32, so a half-precision result is copied from it afterwards."""
    result = x if x.dtype == torch.float32 else torch.empty_like(x, dtype=torch.float32)
    prefer_huge_pages(result)
    return result


def _readable(x: Tensor) -> Tensor:
    return x if x.dtype in TYPES else x.float() if x.is_floating_point() else x.long()


def _run(name: str, call: Call, sums: LearnedSums, inputs: dict[str, Any], results: dict[str, Tensor]) -> None:
    spec, (q, k, v, sink, tensors, sizes) = call.spec, call.operands
    batch, heads, queries, keys = extents = padded_extents(spec, call.operands)
    if max(*extents, *map(abs, sizes)) > MAX_EXTENT:
        raise BuildError(f"it takes axes of up to {MAX_EXTENT:,}")
    offsets = _checked_offsets(call, results) if spec.jagged else []
    if not batch * heads:
        return
    tensors = [_readable(x) for x in tensors]
    slots, words = Slots.pack(tensors, sums.tensors, sizes)
    env = (ctypes.c_int64 * len(words))(*words)
    views = {"q": q, "k": k, "v": v, "sink": sink, **inputs, **results}
    low, high = band_limits(masks.live(spec), sizes, queries, keys)
    padding = spec.jagged.padding if spec.jagged else None
    generated = _formulas(spec, slots, tuple(sums.totals))  # held, so that it stays loaded during the pass
    problem = Problem(
        **{field: View.of(x, bool(spec.jagged)) for field, x in views.items() if x is not None},
        **dict(zip(("query_offsets", "key_offsets"), (x.data_ptr() for x in offsets), strict=False)),
        **sums.fields,
        batch=batch,
        heads=heads,
        kv_heads=k.size(1),
        queries=queries,
        keys=keys,
        low=low,
        high=high,
        dim=q.size(3),
        value_dim=v.size(3),
        env=ctypes.addressof(env),
        formulas=ctypes.addressof(ctypes.c_char.in_dll(generated, "formulas")),
        parallel_for=parallel_for(),
        threads=torch.get_num_threads(),
        seed=0 if call.seed is None else int(call.seed),
        dropout=spec.dropout,
        counts_padding=padding is not None,
        padding=padding or 0.0,
        underflow=masks.UNDERFLOW,
    )
    if not getattr(core(), name)(ctypes.byref(problem)):
        raise MemoryError(f"attnrewrite: out of memory in the {name} pass of the kernel `cpp`")
    if env[BAD_INDEX]:
        raise IndexError("attnrewrite: the attention's formulas index a tensor out of its range")


def _checked_offsets(call: Call, results: dict[str, Tensor]) -> list[Tensor]:
    """Also zeroes the results, if the sequences leave any token out."""
    offsets = [x.contiguous() for x in offsets_of(call.spec, call.operands)]
    check_offsets(call, offsets)
    limits, tokens = padded_extents(call.spec, call.operands)[2:], call.operands.extents[2:]
    if any(x.diff().clamp(max=limit).sum() < n for x, limit, n in zip(offsets, limits, tokens, strict=True)):
        for x in results.values():
            x.zero_()
    return offsets
