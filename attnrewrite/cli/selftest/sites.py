"""The attentions that are tested, each as a spec and as plain PyTorch. On a GPU, together they reach every scheme."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import AttentionSpec, Operands
from ...spec import algebra as al
from ...spec.expr import BATCH, HEAD, KEY, QUERY, SCORE, const, load
from ...spec.jagged import Jagged, Sequences
from ...spec.neighborhood import Window, mask_of

WINDOW, CAP, NEIGHBOURS, SCATTERED_SHARE = 256, 4.0, 7, 0.01
Function = Callable[..., Tensor]  # of q, k, v and the spec's tensors


class Shape(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    dim: int

    def for_a_cpu(self) -> Shape:
        queries, keys = (n // 4 if n > 512 else n for n in (self.queries, self.keys))
        return Shape(min(self.batch, 2), 4, max(1, 4 * self.key_heads // self.heads), queries, keys, self.dim)


class Program(NamedTuple):
    spec: AttentionSpec
    tensors: list[Tensor]
    eager: Function
    sdpa: Function | None = None


class Site(NamedTuple):
    make: Callable[[Shape, torch.device], Program]
    shape: Shape
    dtype: torch.dtype = torch.bfloat16
    trains: bool = True


def operands_of(program: Program, shape: Shape, dtype: torch.dtype, device: torch.device) -> Operands:
    sides = (shape.heads, shape.queries), *[(shape.key_heads, shape.keys)] * 2
    batch, tokens = (1, int(program.tensors[0][-1])) if program.spec.jagged else (shape.batch, None)
    q, k, v = (torch.randn(batch, heads, tokens or n, shape.dim, device=device).to(dtype) for heads, n in sides)
    return Operands(q, k, v, None, [x.to(dtype) if x.is_floating_point() else x for x in program.tensors], [])


def _attend(weigh: Function, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Tensor:
    if (group := q.size(1) // k.size(1)) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    return weigh(q @ k.mT * q.size(3) ** -0.5, *tensors) @ v


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.size(1) != k.size(1))


def _distances(shape: Shape, device: torch.device) -> Tensor:
    return torch.arange(shape.queries, device=device)[:, None] - torch.arange(shape.keys, device=device)


def _dense(shape: Shape, device: torch.device) -> Program:
    spec = AttentionSpec(al.mul(SCORE, const(shape.dim**-0.5))).with_hints(lengths=(shape.queries, shape.keys))
    return Program(spec, [], partial(_attend, lambda s: s.softmax(-1)), _sdpa)


def _masked(shape: Shape, keep: Tensor, spec_changes: dict[str, object], *tensors: Tensor) -> Program:
    spec, hidden = replace(_dense(shape, keep.device).spec, **spec_changes), ~keep  # type: ignore[arg-type]
    eager = partial(_attend, lambda s, *_: s.masked_fill(hidden, -math.inf).softmax(-1))
    return Program(spec, list(tensors), eager, lambda q, k, v, *_: _sdpa(q, k, v, keep))


def _causal(shape: Shape, device: torch.device) -> Program:
    program = _masked(shape, _distances(shape, device) >= 0, {"mask": al.le(KEY, QUERY)})
    return program._replace(sdpa=partial(_sdpa, causal=True))


def _window(shape: Shape, device: torch.device) -> Program:
    distances, mask = _distances(shape, device), al.and_(al.le(KEY, QUERY), al.lt(al.sub(QUERY, KEY), const(WINDOW)))
    return _masked(shape, (distances >= 0) & (distances < WINDOW), {"mask": mask})


def _capped(shape: Shape, device: torch.device) -> Program:
    score = al.mul(al.apply("tanh", al.mul(SCORE, const(shape.dim**-0.5 / CAP))), const(CAP))
    eager = partial(_attend, lambda s: (torch.tanh(s / CAP) * CAP).softmax(-1))
    return Program(replace(_dense(shape, device).spec, score=score), [], eager)


def _padded(shape: Shape, device: torch.device) -> Program:
    keep = torch.arange(shape.keys, device=device) < torch.tensor(_lengths(shape), device=device)[:, None]
    return _masked(shape, keep[:, None, None], {"mask": load(0, "bool", (BATCH, KEY))}, keep)


def _scattered(shape: Shape, device: torch.device) -> Program:
    keep = (torch.rand(shape.queries, shape.keys, device=device) < SCATTERED_SHARE).fill_diagonal_(True)
    program = _masked(shape, keep, {"mask": load(0, "bool", (QUERY, KEY))}, keep)
    return program._replace(spec=program.spec.with_hints(frozen=f"test {device}", occupancy=SCATTERED_SHARE))


def _neighbours(shape: Shape, device: torch.device) -> Program:
    at = torch.arange(side := math.isqrt(shape.keys), device=device)
    first = (at[:, None] - NEIGHBOURS // 2).clamp(0, side - NEIGHBOURS)
    near = (at >= first) & (at < first + NEIGHBOURS)
    return _masked(shape, torch.kron(near, near), {"mask": mask_of([Window(side, NEIGHBOURS)] * 2)})


def _biased(shape: Shape, device: torch.device) -> Program:
    spec, bias = _dense(shape, device).spec, torch.randn(shape.heads, shape.queries, shape.keys, device=device)
    spec = replace(spec, score=al.add(spec.score, load(0, "float", (HEAD, QUERY, KEY))))
    return Program(spec, [bias], partial(_attend, lambda s, bias: (s + bias).softmax(-1)), _sdpa)


def _linear(shape: Shape, device: torch.device) -> Program:
    return Program(replace(_causal(shape, device).spec, softmax=False), [], partial(_attend, torch.tril))


def _packed(shape: Shape, device: torch.device) -> Program:
    def each(attend: Function, *arguments: Tensor) -> Tensor:
        return torch.cat([attend(*x) for x in zip(*(x.split(lengths, 2) for x in arguments[:3]), strict=True)], 2)

    lengths, dense = _lengths(shape), _dense(shape, device)
    side = Sequences(load(0, "int", (BATCH,)), const(shape.keys), uncut=True)
    spec = replace(dense.spec, jagged=Jagged(side, side)).with_hints(lengths=None)
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return Program(spec, [offsets], partial(each, dense.eager), partial(each, _sdpa))


def _lengths(shape: Shape) -> list[int]:
    return [shape.keys - n * (shape.keys // shape.batch - 3) for n in range(shape.batch)]


SITES = {
    "dense": Site(_dense, Shape(1, 16, 16, 2048, 2048, 128)),
    "causal-gqa": Site(_causal, Shape(2, 8, 2, 2000, 2000, 64), torch.float16),
    "window": Site(_window, Shape(1, 8, 8, 2048, 2048, 256)),
    "soft-cap": Site(_capped, Shape(2, 8, 8, 1024, 1024, 64)),
    "padding": Site(_padded, Shape(4, 8, 8, 1024, 1024, 64)),
    "packed": Site(_packed, Shape(8, 8, 8, 1024, 1024, 64)),
    "learned-bias": Site(_biased, Shape(256, 2, 2, 160, 160, 32)),
    "short": Site(_dense, Shape(512, 4, 4, 49, 49, 32), torch.float16),
    "decoding": Site(_dense, Shape(4, 32, 8, 1, 4096, 128), trains=False),
    "neighbours": Site(_neighbours, Shape(1, 8, 8, 48 * 48, 48 * 48, 64)),
    "scattered": Site(_scattered, Shape(1, 8, 8, 2048, 2048, 64)),
    "linear": Site(_linear, Shape(1, 16, 16, 2048, 2048, 64)),
    "wide-heads": Site(_dense, Shape(1, 4, 4, 2048, 2048, 512)),
    "float32": Site(_causal, Shape(2, 8, 8, 1024, 1024, 64), torch.float32),
    "wide-float32": Site(_dense, Shape(1, 4, 4, 512, 512, 320), torch.float32, trains=False),
}
BASIC = {"causal-gqa", "packed", "learned-bias"}
# These kernels are made for one kind of site, or compile for long. All others get each site that they take.
ONLY_ON = {"csr": {"scattered"}, "flex": {"window"}, "tiled": BASIC}
