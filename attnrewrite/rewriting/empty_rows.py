"""A softmax over a row without keys is NaN in eager, and zero in most kernels.

That shows in a finite result only if the program looks for the NaN, as in `torch.where(out.isnan(), x, out)`. In such
a graph, those rows are set to NaN again.
"""

from __future__ import annotations

import math

from torch import Tensor, fx

from ..capture import calls
from ..kernels.adapters.dense_bias import logit_without_score
from ..spec import AttentionSpec, Operands, Original, masks
from ..spec.evaluate import Block

FIND_NAN = {"isnan", "isfinite", "nan_to_num", "nansum", "nanmean", "nanmedian", "nanquantile", "fmax", "fmin"}


def looks_for_nan(module: fx.GraphModule) -> bool:
    steps = (x for graph in calls.graphs_of(module) for x in graph.nodes if x.op.startswith("call"))
    return any(map(_finds_nan, steps))


def _finds_nan(node: fx.Node) -> bool:
    """Also as `x != x` does."""
    name = calls.name_of(node).strip("_")
    return name in FIND_NAN or (name in ("eq", "ne") and len(node.args) == 2 and node.args[0] is node.args[1])


def may_have_nan_rows(spec: AttentionSpec, original: Original) -> bool:
    """SDPA and FlexAttention give zeros themselves."""
    by_hand = spec.softmax and original not in ("sdpa", "unmasked sdpa", "flex")
    may_lack_keys = spec.jagged is not None and spec.jagged.queries.offsets != spec.jagged.keys.offsets
    return by_hand and not spec.zero_nan_rows and (may_lack_keys or not masks.keeps_a_plain_score(spec))


def empty_rows(spec: AttentionSpec, operands: Operands) -> Tensor:
    """With the output's axes, of size 1 where nothing varies. A sink counts as a key."""
    tensors = [x.detach() for x in operands.tensors]
    logits = Block.whole(operands.extents, tensors, operands.sizes, operands.q.device)(logit_without_score(spec))
    empty = (logits == -math.inf).all(-1, keepdim=True)
    return empty if operands.sink is None else empty & (operands.sink == -math.inf)[..., None]
