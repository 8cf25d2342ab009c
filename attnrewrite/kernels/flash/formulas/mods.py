"""Builds the functions that FlashAttention 4 traces into its kernels, and the tensors that they read."""

from __future__ import annotations

import hashlib
import importlib
import logging
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....spec import AttentionSpec, Operands
from ....spec.expr import Expr, find
from .form import SCALED, form_of
from .printer import PRELUDE, Auxiliary, Printer

log = logging.getLogger("attnrewrite")
# Tensors of other dtypes are converted first.
READABLE = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
POSITION = "batch, head, q_idx, kv_idx, seqlen_info, aux_tensors"
SCORES = {"scaled": "scores"}  # our variables, and the vectors that hold them


class Mods(NamedTuple):
    score: Callable[..., Any] | None
    score_backward: Callable[..., Any] | None
    mask: Callable[..., Any] | None
    tensors: list[Tensor] | None


def mods_for(spec: AttentionSpec, operands: Operands, with_mask: bool) -> Mods:
    slots, sizes = _slots(spec, with_mask)
    axes = tuple(_varying_axes(operands.tensors[n]) for n in slots)
    tensors = [_readable(operands.tensors[n], kept) for n, kept in zip(slots, axes, strict=True)]
    tensors += [operands.q.new_full((1,), operands.sizes[n], dtype=torch.int64) for n in sizes]
    score, score_backward, mask = _functions(spec, with_mask, axes, importlib.import_module("cutlass"))
    return Mods(score, score_backward, mask, tensors or None)


@lru_cache(maxsize=1024)
def _slots(spec: AttentionSpec, with_mask: bool) -> tuple[list[int], list[int]]:
    """Of the tensors and of the sizes that the functions read."""
    formulas = [form_of(spec).logit, *[form_of(spec).keep] * with_mask]
    return sorted({x.value for x in find("load", *formulas)}), sorted({x.value for x in find("size", *formulas)})


def _varying_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(n for n in range(x.ndim) if x.size(n) > 1 and x.stride(n))


def _readable(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With only those axes, or as a vector of one element. At most one axis may have a stride of 1."""
    x = x.detach().as_strided([x.size(n) for n in axes] or [1], [x.stride(n) for n in axes] or [1])
    x = x.view(torch.int8) if x.dtype == torch.bool else x
    if x.dtype not in READABLE:
        x = x.to(torch.float32 if x.is_floating_point() else torch.int16 if x.itemsize == 1 else torch.int64)
    return x.contiguous() if x.stride().count(1) > 1 else x


@lru_cache(maxsize=512)
def _functions(
    spec: AttentionSpec, with_mask: bool, axes: tuple[tuple[int, ...], ...], cutlass: ModuleType
) -> list[Callable[..., Any] | None]:
    form, (slots, sizes) = form_of(spec), _slots(spec, with_mask)
    tensors = {slot: Auxiliary(n, axes[n]) for n, slot in enumerate(slots)}
    places = {slot: n for n, slot in enumerate(sizes, len(slots))}

    def build(formula: Expr, vectors: dict[str, str]) -> Callable[..., Any]:
        return _define(_source(formula, vectors, Printer(tensors, places, spec.bfloat16_scores)), cutlass)

    scores = [(form.logit, SCORES), (form.gradient, {"dlogit": "grads"} | SCORES)]
    return [
        *(None if form.logit is SCALED else build(*x) for x in scores),
        build(form.keep, {}) if with_mask else None,
    ]


def _source(formula: Expr, vectors: dict[str, str], printer: Printer) -> str:
    """The function gets short vectors. Its loop runs while the DSL traces, so the kernel has none.

    Tiles reach past the last query and key. There, a score or a load is computed for the last one instead.
    """
    result, body = printer(formula), [f"{name} = Float32({vector}[n])" for name, vector in vectors.items()]
    body += ["b, h, i, j = Int32(batch[n]), Int32(head[n]), Int32(q_idx[n]), Int32(kv_idx[n])"]
    if formula.kind == "float" or "load" in formula.operators:
        for token, length in (("i", "seqlen_q"), ("j", "seqlen_k")):
            body.append(f"{token} = greatest(least({token}, Int32(seqlen_info.{length}) - Int32(1)), Int32(0))")
    lines = [
        f"def mod({', '.join([*vectors.values(), POSITION])}):",
        f"    results = cute.make_rmem_tensor(kv_idx.shape, {'Boolean' if formula.kind == 'bool' else 'Float32'})",
        "    for n in range(cute.size(kv_idx.shape)):",
        *(f"        {line}" for line in (*body, *printer.lines, f"results[n] = {result}")),
        "    return results.load()",
    ]
    return "\n".join([PRELUDE, *lines, ""])


def _define(source: str, cutlass: ModuleType) -> Callable[..., Any]:
    digest = hashlib.sha256(source.encode()).hexdigest()
    log.debug("generated CuTe source %s:\n%s", digest[:32], source)
    namespace: dict[str, Any] = {"cutlass": cutlass}
    exec(compile(source, f"<attnrewrite {digest[:32]}>", "exec", dont_inherit=True), namespace)
    namespace["mod"].__cute_hash__ = digest  # what FlashAttention caches its kernels by
    return namespace["mod"]
