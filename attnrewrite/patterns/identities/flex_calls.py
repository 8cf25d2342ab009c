"""A call of `flex_attention`, with its `score_mod` and `mask_mod` applied to whole grids of positions.

The block lists count as they do in compiled FlexAttention: a block that is listed as full ignores the `mask_mod`, and
one that is not listed is masked.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.program import FLEX
from ...capture.templates import Template
from ...compat.dynamo import is_compiling_a_frame
from ...compat.flex import BlockList, FlexCall, flex_call
from ...compat.symbols import always, hint, is_static
from .restatement import Restatement
from .scalar_functions import on_grids
from .whole_calls import can_be_spelled_out, replace_call, traced

log = logging.getLogger("attnrewrite")


def flex_calls(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if node.op == "call_function" and calls.name_of(node) == "flex_attention" and _suits(program, node):
            code = partial(_attention, [hint(n) for n in example(node)[0].stride()])
            try:
                template, inputs = traced(program, node, code)
            except Exception as error:  # the call stays opaque
                log.debug("%s stays opaque: %s", node.name, error)
                continue
            yield Restatement(node, partial(_apply, program, node, template, inputs))


def _suits(program: Program, node: fx.Node) -> bool:
    """A stored program may run on any device, or uncompiled, where the block lists are ignored."""
    if not is_compiling_a_frame() or not all(calls.is_item_of_tuple(x) for x in node.users):
        return False
    if any(x.args[1] != 0 and x.users for x in node.users):  # the logsumexp or the largest score
        return False
    return can_be_spelled_out(program, node)


def _apply(program: Program, node: fx.Node, template: Template, inputs: list[fx.Node]) -> None:
    node.meta[FLEX] = True
    replace_call(program, node, template, inputs)


def _attention(strides: list[int], *arguments: Any) -> tuple[Tensor]:
    call = flex_call(*arguments)
    if call.names_a_backend:
        raise ValueError("its choice of kernel stands")
    q, k, v = call.qkv
    if not always(q.size(1) == k.size(1)):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q.float() @ k.float().mT * call.scale
    places = [
        torch.arange(n, device=q.device).view([-1 if axis == dim else 1 for axis in range(4)])
        for dim, n in enumerate(scores.shape)
    ]
    scores = on_grids(call.score_mod, [scores, *places], call.score_tensors).float()
    scores = scores.masked_fill(~_kept(call, places), -math.inf)
    out = torch.ops.aten._safe_softmax(scores, -1).to(v.dtype) @ v
    order = sorted(range(4), key=lambda dim: -strides[dim])
    if order != sorted(order):  # later views rely on the strides
        out = out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    return (out,)


def _kept(call: FlexCall, places: list[Tensor]) -> Tensor:
    kept = on_grids(call.mask_mod, places, call.mask_tensors).bool()
    if call.partial_blocks is None:
        return kept
    columns = (places[3].numel() + call.block_size[1] - 1) // call.block_size[1]
    counts = call.partial_blocks[0]
    if call.full_blocks is not None and call.full_blocks[0].shape != counts.shape:
        raise ValueError("its two lists of blocks differ in shape")
    listed = counts.new_zeros((*counts.shape, columns + 1), dtype=torch.bool)
    if call.full_blocks is not None:
        listed = _marked(listed, call.full_blocks)
        kept = kept | _look_up(listed, places, call.block_size)
    return _look_up(_marked(listed, call.partial_blocks), places, call.block_size) & kept


def _marked(table: Tensor, blocks: BlockList) -> Tensor:
    """The table has a place for each block, and a spare column for the entries past a row's count."""
    (counts, indices), spare = blocks, table.size(-1) - 1
    used = torch.arange(indices.size(-1), device=indices.device) < counts[..., None]
    return table.scatter(-1, torch.where(used, indices, spare).clamp(0, spare).long(), True)


def _look_up(table: Tensor, places: list[Tensor], block_size: tuple[int, int]) -> Tensor:
    """The lists repeat along the batch and the heads. A clamp shows the matcher that an index is in range."""

    def within(x: Tensor, size: int) -> Tensor:
        return x if is_static(size) and is_static(x.numel()) else x.clamp(max=size - 1).clamp(min=0)

    b, h = (x if always(x.numel() == n) else within(x % n, n) for x, n in zip(places[:2], table.shape, strict=False))
    i, j = (within(x // step, n) for x, step, n in zip(places[2:], block_size, table.shape[2:], strict=True))
    return table[b, h, i, j]
