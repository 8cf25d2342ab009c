"""Raises where a `mask_mod` or a `score_mod` would index a tensor out of range, without making the host wait."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.tensors import assert_async
from ..compat.wrappers import of_all_samples
from ..spec import algebra as al
from ..spec import linear
from ..spec.evaluate import Block, Span
from ..spec.expr import KEY, POSITION, QUERY, Expr, const, find, is_pairwise
from ..spec.pairs import BLOCK_ELEMENTS, extents_of


class Index(NamedTuple):
    slot: int
    dim: int
    formula: Expr


def check(
    indices: Sequence[Index],
    extents: Sequence[int],
    tensors: Sequence[Tensor],
    sizes: Sequence[int],
    offsets: Sequence[Tensor],
    traced: bool,
    name: str,
) -> None:
    """An index must lie in `[-length, length)` for every pair of a real query and a real key."""
    for slot, dim, index in indices:
        length, device = tensors[slot].size(dim), tensors[slot].device
        if _is_proven(index, _static(length), tuple(map(_static, extents)), tuple(map(_static, sizes))):
            continue
        counts = [x.diff().view(-1, 1, 1, 1) for x in offsets]
        box = [extents[0] if offsets else extents_of(index, extents)[0], *extents_of(index, extents)[1:]]
        inside = None
        for spans in [[(0, n) for n in box]] if traced else _pieces(box, every_pair=_deciding_sum(index) is None):
            values, real = _values(index, Block(spans, tensors, sizes, device), counts)
            holds = of_all_samples(((values >= -length) & (values < length)) | ~real).all()
            inside = holds if inside is None else inside & holds
        complaint = f"{name} indexes dimension {dim} of a {tensors[slot].ndim}-D tensor out of range"
        if traced or device.type != "cpu":
            assert_async(inside, complaint)  # type: ignore[arg-type]
        elif not inside:
            raise IndexError(f"{complaint}; its shape is {tuple(tensors[slot].shape)}")


def _static(n: Any) -> int | None:
    return n if isinstance(n, int) else None


@lru_cache(maxsize=1024)
def _is_proven(index: Expr, length: int | None, extents: tuple[int | None, ...], sizes: tuple[int | None, ...]) -> bool:
    known = {x: const(n) for x in find("size", index) if (n := sizes[x.value]) is not None}
    limits = {axis: n for axis, n in zip(POSITION, extents, strict=True) if n}
    low, high = linear.bounds(al.substitute(index, known), limits)
    return length is not None and -length <= low and high < length


def _pieces(box: Sequence[int], every_pair: bool) -> Iterator[list[Span]]:
    """Boxes that need little memory."""
    batch, heads, queries, keys = box
    rows = max(1, BLOCK_ELEMENTS // (heads * keys)) if every_pair else queries
    step = max(1, BLOCK_ELEMENTS // (heads * (queries * keys if every_pair else queries + keys)))
    for b, i in product(range(0, batch, step), range(0, queries, rows)):
        yield [(b, min(step, batch - b)), (0, heads), (i, min(rows, queries - i)), (0, keys)]


@lru_cache(maxsize=1024)
def _deciding_sum(index: Expr) -> tuple[Expr, Expr, Expr] | None:
    """`(sum, part of the query, part of the key)`, such that the index is in range if it is at both ends of the sum.

    For `(place[i] - place[j]).abs() // 4`, the least and greatest difference decide.
    """
    x, shifted = index, False
    while is_pairwise(x):
        if sides := linear.by_side(x, largest=2**63):
            return x, sides[1], sides[0]
        moving = [arg for arg in x.args if arg.uses(QUERY, KEY)]
        monotonic = x.op in ("add", "mul", "floordiv", "minimum", "maximum")
        if len(moving) > 1 or not (monotonic or (x.op == "abs" and not shifted)):
            return None
        x, shifted = moving[0], shifted or x.op in ("add", "mul")
    return (x, const(0), x) if x.uses(KEY) else (x, x, const(0))


def _values(index: Expr, block: Block, counts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Values of the index among which are its extremes, and which of them belong to real pairs."""
    start, length = block.spans[0]
    queries = keys = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=block.device)
    if counts:
        queries, keys = (block(axis) < counts[n][start : start + length] for axis, n in ((QUERY, 0), (KEY, -1)))
    if (deciding := _deciding_sum(index)) is None:
        return block(index), queries & keys
    ends = []
    for part, real in zip(map(block, deciding[1:]), (queries, keys), strict=True):
        part = torch.where(real, part, part[:, :, :1, :1])
        ends.append(torch.cat([part.amin((2, 3), keepdim=True), part.amax((2, 3), keepdim=True)], -1))
    fresh = Block(block.spans, block.tensors, block.sizes, block.device)
    return fresh(index, {deciding[0]: ends[0] + ends[1]}), queries[:, :, :1] & keys[..., :1]
