"""Computes a `LinearForm`. Compilers see through this operator, and fuse the steps around the products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import always, hint, is_static
from ...runtime.library import LIBRARY
from ...spec import Operands, parse
from ...spec.algebra import ONE
from ...spec.distances import widened
from ...spec.evaluate import Block, evaluate_size
from ...spec.expr import HEAD, TRUE
from . import fused
from .chunks import Decay, scan
from .form import LinearForm, Side, read_linear_form
from .steps import product, shifted

PRODUCTS_TO_FILL_A_GPU, MIN_SEGMENT = 512, 256  # the latter in tokens


def _attend(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], sizes: list[Any], spec: str, heads_last: bool
) -> Tensor:
    form, dtype = read_linear_form(parse(spec)), q.dtype
    assert isinstance(form, LinearForm)
    operands = Operands(q, k, v, None, tensors, sizes)
    block = Block.whole(operands.extents, list(map(widened, tensors)), sizes, q.device)
    if not (is_fused := fused.takes(form, operands)):
        q, k, v = q.float(), k.float(), v.float()  # a state needs more range and more digits than any score
    if form.shift or any(x.uses(HEAD) for x in (form.scale, form.key.factor, form.key.mask)):
        k, v = (x[:, :, None].expand(-1, -1, q.size(1) // x.size(1), -1, -1).flatten(1, 2) for x in (k, v))
    k, live = _weighed_keys(k, form.key, block), _live_rows(form, block, q.size(2))
    q = q if live is None else torch.where(live, q, 0)
    if form.shift:
        causal = block(form.scale)[..., None], evaluate_size(form.shift, sizes), form.strict, _decay(form, block)
        out = fused.scan(q, k, v, *causal, heads_last) if is_fused else scan(q, k, v, *causal)
    else:
        rows = _in_segments(q.unflatten(1, (k.size(1), -1)).flatten(2, 3))
        state = product(_in_segments(k).mT, _in_segments(v)).sum(2)
        state = state if form.scale is ONE else state * block(form.scale)
        out = product(rows, state[:, :, None].expand(*rows.shape[:3], -1, -1).contiguous())
        out = out.reshape(*q.shape[:3], v.size(3))
    if form.query.factor is not ONE:
        out = out * (block(form.query.factor) if live is None else torch.where(live, block(form.query.factor), 0))
    return (out if live is None else torch.where(live, out, 0)).to(dtype)


def _in_segments(x: Tensor) -> Tensor:
    """A product that sums over all tokens of a few heads would leave most of a GPU idle."""
    if x.is_cpu or not is_static(x.size(2)):
        return x[:, :, None]
    tokens, wanted = int(x.size(2)), PRODUCTS_TO_FILL_A_GPU // max(1, hint(x.size(0) * x.size(1)))
    count = max(n for n in range(1, max(1, min(wanted, tokens // MIN_SEGMENT)) + 1) if tokens % n == 0)
    return x.unflatten(2, (count, tokens // count))


def _weighed_keys(k: Tensor, side: Side, block: Block) -> Tensor:
    factor = block(side.factor).mT
    if side.mask is not TRUE:
        k, factor = (torch.where(block(side.mask).mT, x, 0) for x in (k, factor))
    return k if side.factor is ONE else (k * factor).to(k.dtype)


def _live_rows(form: LinearForm, block: Block, queries: Any) -> Tensor | None:
    """The queries that see a key, unless all do. The others give zeros, whatever they and their factors hold."""
    live = None if form.query.mask is TRUE else block(form.query.mask)
    shift = evaluate_size(form.shift, block.sizes) - int(form.strict) if form.shift else None
    if form.key.mask is TRUE and (shift is None or always(shift >= 0)):
        return live
    keys = block(form.key.mask).expand(-1, -1, -1, block.spans[3][1]).mT
    if shift is None:
        sees = keys.any(2, keepdim=True)
    else:
        places = keys.size(2) + queries + torch.sym_max(shift, 0)
        sees = shifted(shifted(keys.float(), 0, places).cumsum(2), -shift, queries) > 0
    return sees if live is None else live & sees


def _decay(form: LinearForm, block: Block) -> Decay | None:
    if not form.decay:
        return None
    return Decay(block(form.decay.rate)[..., None], block(form.decay.level)[:, :, 0] if form.decay.level else None)


ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor[] tensors, SymInt[] sizes, str spec, bool heads_last"
LIBRARY.define(f"linear_attention({ARGUMENTS}) -> Tensor")
LIBRARY.impl("linear_attention", _attend, "CompositeImplicitAutograd")
OPERATOR = torch.ops.attnrewrite.linear_attention.default
