"""PyTorch's FlexAttention, with the spec's formulas as its score and mask functions."""

from __future__ import annotations

import operator
import threading
import types
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..compat.dynamo import without_recompile_limit
from ..runtime.calls import Call
from ..runtime.constant_cache import made_once
from ..runtime.provider import Offer, Rank, Refusal, Target, learned_slots, trains
from ..spec import AttentionSpec, Operands, masks
from ..spec import algebra as al
from ..spec.evaluate import DTYPES, OPERATORS, evaluate_size
from ..spec.expr import POSITION, SCORE, TRUE, Expr, walk
from ..spec.pairs import extents_of, strips
from .adapters.autograd_function import AutogradFunctionProvider

BLOCK = 128
_patching = threading.RLock()  # threads share the config in torch 2.11, and would restore each other's patch


class Flex(AutogradFunctionProvider):
    name = "flex"

    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        if not spec.softmax or spec.gate is not al.ONE or spec.dropout or operands.sink is not None:
            return Refusal("it computes a plain softmax, without sinks, gates or dropout")
        if target.device not in ("cpu", "cuda") or spec.hints.lengths is None or operands.sizes:
            return Refusal("it takes fixed lengths, on the CPU or a GPU")
        if learned_slots(operands) or spec.zero_nan_rows:
            return Refusal("it has no gradient for a bias here, and does not clean up NaN")
        if trains(operands) and (target.device == "cpu" or masks.fills(spec).unfilled is not TRUE):
            return Refusal("it has no backward pass on the CPU, and a wrong one for a row of finite fills")
        if not all(16 <= int(x.size(3)) <= 256 for x in operands[:3]):
            return Refusal("it takes head sizes from 16 to 256")
        return Offer(Rank.NO_GAIN, "FlexAttention is used only on request", skips=True)

    def attend(self, call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        spec, extents = call.spec, extents_of(call.spec.mask, call.operands.extents)
        tensors = [x.detach() for x in call.operands.tensors]

        def make() -> tuple[Tensor, ...]:
            return _block_lists(spec.mask, extents, tensors, q.device)

        lists = made_once(("flex", spec, *extents), q.device, make) if masks.is_fixed(spec) else make()
        with _patching, without_recompile_limit():
            return _compiled(spec)(q.contiguous(), k.contiguous(), v.contiguous(), lists, tensors)


def _block_lists(mask: Expr, extents: Sequence[int], tensors: Sequence[Tensor], device: torch.device) -> Any:
    """Counts and indices of the partial blocks, then of the full ones."""
    sums = []
    for _, strip in strips(mask, extents, tensors, (), device, BLOCK):
        strip = F.pad(strip, (0, -strip.size(1) % BLOCK, 0, -strip.size(0) % BLOCK))
        sums.append(strip.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).sum((1, 3)))
    kept_pairs = torch.cat(sums).unflatten(0, (*extents[:2], -1))
    kinds = ((kept_pairs > 0) & (kept_pairs < BLOCK**2)).int(), (kept_pairs == BLOCK**2).int()
    return tuple(x.int() for kind in kinds for x in (kind.sum(-1), kind.argsort(dim=-1, descending=True, stable=True)))


@lru_cache(maxsize=64)
def _compiled(spec: AttentionSpec) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    scale, logit, keep = masks.plain_scale(spec), _function(masks.logit(spec)), _function(spec.mask)

    def attend(q: Tensor, k: Tensor, v: Tensor, lists: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return keep(i, b, h, i, j, tensors)

        def score_mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return logit(score.float(), b, h, i, j, tensors)

        layout: dict[str, Any] = {"BLOCK_SIZE": BLOCK, "mask_mod": mask_mod, "seq_lengths": (q.size(2), k.size(2))}
        blocks = BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], **layout)
        return flex_attention(q, k, v, None if scale else score_mod, blocks, scale or 1.0, q.size(1) != k.size(1))

    own = types.FunctionType(attend.__code__.replace(), globals(), closure=attend.__closure__)  # Dynamo caches by code
    return torch.compile(own, dynamic=False, fullgraph=True)


def _function(formula: Expr) -> Callable[..., Tensor]:
    """Straight-line code of `(score, b, h, i, j, tensors)`, which Dynamo can trace."""
    graph = fx.Graph()
    values: dict[Expr, Any] = {x: graph.placeholder(x.value) for x in (SCORE, *POSITION)}
    tensors, like = graph.placeholder("tensors"), values[POSITION[0]]
    for x in walk(formula):
        args = tuple(values[arg] for arg in x.args)
        if x.op == "var":
            node = values[x]
        elif x.op == "const":
            number = al.round_to(x, "float32").value if x.kind == "float" else evaluate_size(x, ())
            node = graph.call_method("new_full", (like, (), number), {"dtype": DTYPES[x.kind]})
        elif x.op == "load":
            node = graph.call_function(operator.getitem, (tensors, x.value))
            node = graph.call_function(operator.getitem, (node, args)) if args else node
        elif x.op in ("round", "to_float", "to_int"):
            node = graph.call_method("to", (args[0], getattr(torch, x.value) if x.value else DTYPES[x.kind]))
        else:
            node = graph.call_function(OPERATORS[x.op], args)
        values[x] = graph.call_method("to", (node, DTYPES[x.kind]))
    graph.output(values[formula])
    graph.eliminate_dead_code()
    return fx.GraphModule({}, graph).forward
