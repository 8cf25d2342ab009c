"""Reads an existing call of `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...spec import AttentionSpec, masks
from ...spec import algebra as al
from ...spec.expr import MINUS_INF, SCORE, TRUE, const
from ..core.operands import Operand, peel
from ..core.reading import Reading, check_site
from ..core.roles import Roles, sort_axes
from ..lifting.coords import Sizes, join
from ..lifting.digits import Axis, Index, broadcast, check_head_sizes, head_size, is_one, leaves, put, regroup, same
from ..lifting.lift import Lifter, fixed_number
from ..mismatch import Mismatch


def read_sdpa(program: Program, node: fx.Node) -> tuple[Reading, Callable[[Roles, Sizes], Reading]]:
    """Also returns a function that reads the call again with other roles of the axes, as jagged sequences need."""
    if program.modes[node].sdpa_chosen:
        raise Mismatch(node, "runs under `sdpa_kernel`, whose choice of kernel stands")
    node = program.lower(node)
    if not calls.is_aten(node):
        raise Mismatch(node, "could not be traced to ATen operators, as with tensor subclasses or torch.func")
    named = calls.arguments(node)
    check_site(program, node, [named[name] for name in ("query", "key", "value")])
    rate = fixed_number(example(named["dropout_p"]))
    if rate is None or rate >= 1 or not all(isinstance(named[name], bool) for name in ("is_causal", "enable_gqa")):
        raise Mismatch(node, "drops everything, or has arguments that change from call to call")
    read = partial(_read, program, node, float(rate))
    return read(_roles(program, node, named), Sizes()), read


def _read(program: Program, node: fx.Node, rate: float, roles: Roles, sizes: Sizes) -> Reading:
    named, dtype = calls.arguments(node), example(node).dtype
    lifter, index = Lifter(program, node, sizes, roles.extents(sizes)), roles.locate(roles.weights, roles.coords(sizes))
    scale = 1 / math.sqrt(int(example(named["query"]).size(-1))) if named["scale"] is None else named["scale"]
    score = al.mul(SCORE, al.mul(const(roles.scale), al.to_kind(lifter.number(scale), "float")))
    masked = named["attn_mask"] is not None
    mask = lifter.operand(named["attn_mask"], node, index) if masked else TRUE
    if mask.kind == "bool":
        score = al.where(mask, score, MINUS_INF)
    else:
        cast = program.modes[node].may_autocast(example(node).device)
        narrowed = cast and example(named["attn_mask"]).dtype != dtype
        score = al.add(score, al.round_to(mask, str(dtype).removeprefix("torch.")) if narrowed else mask)
    if named["is_causal"]:
        score = al.where(al.le(join(index[-1]), join(index[-2])), score, MINUS_INF)
    spec = masks.normalise(AttentionSpec(score, dropout=rate))
    return Reading(node, node, roles, spec, None, lifter.captured, sizes, "sdpa" if masked else "unmasked sdpa")


def _roles(program: Program, node: fx.Node, named: dict[str, Any]) -> Roles:
    def axis(size: Any) -> tuple[Axis, ...]:
        return () if is_one(size) else (Axis(size),)

    (*outer, query, value_feature), key_shape = map(axis, example(node).shape), example(named["key"]).shape
    if not (key := axis(key_shape[-2])):
        raise Mismatch(node, "has a single key, which leaves nothing to skip")
    check_head_sizes([key_shape[-1], example(node).size(-1)], key_shape[-2], node)
    feature = axis(head_size(key_shape[-1], node))

    def operand(name: str, *last: tuple[Axis, ...]) -> Operand:
        shape = example(named[name]).shape
        index: Index[Axis] = broadcast((*outer, *last), shape)
        if named["enable_gqa"] and index[-3] and not same(shape[-3], heads := example(node).size(-3)):
            if (split := regroup(index[-3], (shape[-3], heads // shape[-3]))) is None:
                raise Mismatch(node, "groups the heads of its keys and of its values differently")
            index = put(index, -3, split[0])
        return peel(program, Operand(named[name], index, example(node).dtype), node, node, scales=name != "value")

    q, k, v = operand("query", query, feature), operand("key", key, feature), operand("value", key, value_feature)
    v, weights = Operand(v.node, v.index, example(node).dtype), (*outer, query, key)
    return sort_axes(node, (q, k, v), weights, weights, (*outer, query, value_feature), leaves(key), leaves(feature))
