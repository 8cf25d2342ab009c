"""`dense_to_jagged(x, offsets)` is `dense_to_jagged(x, offsets, tokens)[: offsets[-1]]`, given enough tokens.

Those that were padded by the same offsets are enough, and the unpad then has a shape that the jagged proof can use.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...capture.sizes import size_nodes
from ...compat.unbacked import defines_one_size, move_binding
from ..core.candidates import PRODUCTS
from .restatement import Restatement, take_place

aten = torch.ops.aten
MAX_STEPS = 8


def unpads_without_a_total(program: Program) -> Iterator[Restatement]:
    for node in [x for x in program.graph.nodes if calls.name_of(x) == "dense_to_jagged"]:
        if not calls.is_operator(calls.resolved(node)) or not all(map(calls.is_item_of_tuple, node.users)):
            continue
        named = calls.arguments(node)
        if named["total_L"] is None and len(named["x_offsets"]) == 1 and defines_one_size(node):
            product, pad = _product_behind(named["dense"]), _pad_by(program, named["x_offsets"][0], node)
            if product and pad:
                yield Restatement(product, partial(_give_a_total, program, node, example(_padded(pad)).size(0)))


def _product_behind(node: fx.Node) -> fx.Node | None:
    for _ in range(MAX_STEPS):
        if calls.name_of(node) in PRODUCTS | {calls.SDPA}:
            return node
        node = next(iter(node.all_input_nodes), node)
    return None


def _padded(pad: fx.Node) -> Any:
    return pad.args[0] if pad.args else pad.kwargs["values"]


def _pad_by(program: Program, offsets: fx.Node, unpad: fx.Node) -> fx.Node | None:
    pads = (x for x in offsets.users if calls.name_of(x) in calls.PADS and x < unpad)
    one_level = (x for x in pads if sum(isinstance(example(y), torch.Tensor) for y in x.all_input_nodes) == 2)
    return max((x for x in one_level if not program.writers(offsets, x, unpad)), default=None)


def _give_a_total(program: Program, unpad: fx.Node, tokens: Any) -> None:
    named, (values, *rest) = calls.arguments(unpad), example(unpad)
    (offsets,), count = named["x_offsets"], values.size(0)
    with program.tracing(unpad):
        whole, end = values.new_empty((tokens, *values.shape[1:])), example(offsets)[-1]
    last = program.insert(aten.select.int, (offsets, 0, -1), {}, end, unpad, program.storage(offsets))
    item = program.insert(aten.item.default, (last,), {}, count, unpad)
    move_binding(unpad, item, tokens)
    arguments = named["dense"], [offsets], *size_nodes(program, [tokens], unpad)
    complete = program.insert(unpad.target, arguments, {}, (whole, *rest), unpad)
    rows = program.insert(operator.getitem, (complete, 0), {}, whole, unpad)
    cut = program.insert(aten.narrow.default, (rows, 0, 0, item), {}, values, unpad, program.storage(rows))
    for user in [x for x in unpad.users if x.args[1] in (0, -2)]:
        take_place(program, user, cut)
    unpad.replace_all_uses_with(complete)
    program.erase(unpad)
