"""Runs a jagged call as a few padded ones, each over sequences of nearly the same length."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...runtime.calls import Call, Gradients, Padding
from ...runtime.derivatives.request import Derived, K, Q, Request, V
from ...spec import Operands
from ...spec import algebra as al
from ...spec.evaluate import offsets_of, padded_extents
from ...spec.expr import BATCH, KEY, QUERY, load
from ...spec.jagged import Sequences

MAX_WASTE = 1.25  # padded scores for each real one
FREE_SCORES = 2**16  # cost less than one more call
MAX_SCORES = 2**22  # of a bucket with several sequences, which bounds the copies


@dataclass(frozen=True)
class _Tokens:
    """Where the queries, or the keys, of a bucket's sequences lie among the packed tokens."""

    starts: Tensor
    lengths: Tensor

    def _places(self) -> tuple[Tensor, Tensor]:
        at = torch.arange(int(self.lengths.max()), device=self.starts.device)
        real = at < self.lengths[:, None]
        return real, (self.starts[:, None] + at)[real]

    def _range(self, x: Tensor) -> Tensor:
        return x.narrow(2, int(self.starts[0]), int(self.lengths[0]))

    def pad(self, x: Tensor) -> Tensor:
        if len(self.starts) == 1:
            return self._range(x)
        real, tokens = self._places()
        padded = x.new_zeros((len(real), x.size(1), real.size(1), x.size(3)))
        padded.transpose(1, 2)[real] = x[0].transpose(0, 1)[tokens]
        return padded

    def unpad(self, padded: Tensor, into: Tensor) -> None:
        if len(self.starts) == 1:
            self._range(into).copy_(padded)
        else:
            real, tokens = self._places()
            into[0].transpose(0, 1)[tokens] = padded.transpose(1, 2)[real]


def forward(run: Callable[[Call, Tensor], None], call: Call, out: Tensor) -> None:
    out.zero_()
    if call.lse is not None:
        call.lse.fill_(-torch.inf)
    for padded, queries, _ in _buckets(call):
        result = out.new_empty((*padded.operands.q.shape[:3], out.size(3)))
        lse = None if call.lse is None else call.lse.new_empty(result.shape[:3])
        run(padded._replace(lse=lse), result)
        queries.unpad(result, out)
        if call.lse is not None and lse is not None:
            queries.unpad(lse[..., None], call.lse[..., None])


def backward(run: Callable[[Call, Tensor, Gradients], None], call: Call, grad: Tensor, into: Gradients) -> None:
    for x in into[:3]:
        x.zero_()
    for padded, queries, keys in _buckets(call):
        dq, dk, dv = (x.new_empty(x.shape) for x in padded.operands[:3])
        lse_grad = None if call.lse_grad is None else _pad_rows(queries, call.lse_grad)
        run(padded._replace(lse_grad=lse_grad), queries.pad(grad), Gradients(dq, dk, dv, None, into.tensors))
        for rows, result, whole in zip((queries, keys, keys), (dq, dk, dv), into[:3], strict=True):
            rows.unpad(result, whole)


def derive(run: Callable[[Call, Request, Derived], None], call: Call, request: Request, into: Derived) -> None:
    """`run` adds to `pulled`, which holds zeros at first."""
    for x in (*into.value, *into.pushed):
        x.zero_()
    for lse in into.value[1:]:
        lse.fill_(-torch.inf)
    for padded, queries, keys in _buckets(call):
        sides = {Q: queries, K: keys, V: keys}
        directions = [_pad_variables(sides, x) for x in request.directions]
        upstream = [None if x is None else _pad_rows(queries, x) for x in request.upstream]
        value, pushed = ([_pad_rows(queries, x) for x in results] for results in into[:2])
        pulled = _pad_variables(sides, into.pulled)
        run(padded, request._replace(directions=directions, upstream=upstream), Derived(value, pushed, pulled))
        for x, whole in zip([*value, *pushed], [*into.value, *into.pushed], strict=True):
            queries.unpad(_with_features(x), _with_features(whole))
        for n in sides.keys() & pulled.keys():
            sides[n].unpad(pulled[n], into.pulled[n])


def _pad_variables(sides: Mapping[int, _Tokens], by_number: Mapping[int, Tensor]) -> dict[int, Tensor]:
    return {n: sides[n].pad(x) if n in sides else x for n, x in by_number.items()}


def _with_features(x: Tensor) -> Tensor:
    """A logsumexp has none."""
    return x if x.ndim == 4 else x[..., None]


def _pad_rows(queries: _Tokens, x: Tensor) -> Tensor:
    return queries.pad(x) if x.ndim == 4 else queries.pad(x[..., None])[..., 0]


def _buckets(call: Call) -> Iterator[tuple[Call, _Tokens, _Tokens]]:
    spec, (q, k, v, _, tensors, sizes) = call.spec, call.operands
    assert spec.jagged
    _, heads, *limits = padded_extents(spec, call.operands)
    offsets = offsets_of(spec, call.operands)
    check_offsets(call, offsets)
    sides = [_Tokens(x[:-1], x.diff().clamp(max=limit)) for x, limit in zip(offsets, limits, strict=True)]
    chosen, query_count, key_count = (load(len(tensors) + n, "int", (BATCH,)) for n in range(3))
    score, mask, gate = (al.substitute(x, {BATCH: chosen}) for x in spec.formulas)
    alone = replace(spec, score=score, mask=mask, gate=gate, jagged=None)
    together = replace(alone, mask=al.and_(mask, al.lt(QUERY, query_count), al.lt(KEY, key_count)))
    for n, members in enumerate(_group(sides[0].lengths.tolist(), sides[1].lengths.tolist(), heads)):
        ids = torch.tensor(members, device=q.device)
        queries, keys = (_Tokens(x.starts[ids], x.lengths[ids]) for x in sides)
        captured = [*tensors, ids, queries.lengths, keys.lengths]
        operands = Operands(queries.pad(q), keys.pad(k), keys.pad(v), None, captured, sizes)
        seed = None if call.seed is None else call.seed + n
        padding = None if spec.jagged.padding is None else Padding(spec.jagged.padding, limits[1] - keys.lengths)
        yield Call(together if len(ids) > 1 else alone, operands, [], seed, padding=padding), queries, keys


def check_offsets(call: Call, offsets: list[Tensor]) -> None:
    assert call.spec.jagged
    limits = padded_extents(call.spec, call.operands)[2:]
    for n, side in enumerate(call.spec.jagged.sides):
        _check_side(side, offsets[n], call.operands.extents[2 + n], limits[n])


def _check_side(side: Sequences, offsets: Tensor, tokens: int, limit: int) -> None:
    first, last, lengths = int(offsets[0]), int(offsets[-1]), offsets.diff()
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"the offsets decrease after sequence {int((offsets[1:] < offsets[:-1]).int().argmax())}")
    if first < 0 or last > tokens or (side.tight and (first, last) != (0, tokens)):
        raise ValueError(f"the offsets run from {first} to {last}, but there are {tokens} tokens")
    if (side.tight or side.uncut) and lengths.max() > limit:
        raise ValueError(f"a sequence has {int(lengths.max())} tokens, but the padded or maximum length is {limit}")


def _group(queries: list[int], keys: list[int], heads: int) -> Iterator[list[int]]:
    """Sorts the sequences by length, and starts a new bucket when padding would waste too much."""
    members: list[int] = []
    real = tallest = 0
    for b in sorted(range(len(keys)), key=lambda b: (-keys[b], -queries[b])):
        if not (scores := heads * queries[b] * keys[b]):
            continue
        padded = heads * (len(members) + 1) * max(tallest, queries[b]) * keys[members[0] if members else b]
        if members and padded > min(MAX_SCORES, MAX_WASTE * (real + scores) + FREE_SCORES):
            yield members
            members, real, tallest = [], 0, 0
        members.append(b)
        real, tallest = real + scores, max(tallest, queries[b])
    if members:
        yield members
