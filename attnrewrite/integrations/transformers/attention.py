"""The function that a model's layers call. It picks between a kernel and the layer's own eager code."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.output_capturing import _active_collector

from ...compat.deferred import Deferred
from ...compat.dynamo import may_break_graph, outside_graphs
from ...compat.fakes import is_traced
from ...compat.upcasting import upcast_attention, upcasts_scores
from ...report import Unseen, note, start_logging
from ...report.callers import current_caller
from . import fused
from .masks import additive
from .usual import eager_function, is_usual, terms_of

log = logging.getLogger("attnrewrite")


def attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The mask holds all of causality, windows, padding and packing, so the options that repeat them are not read."""
    if attention_mask is None and options.get("block_indices") is not None:  # "eager" would have got a mask for them
        raise ValueError('attn_implementation="attnrewrite" takes no `block_indices` in place of a mask; use "sdpa"')
    if isinstance(attention_mask, Deferred):  # made outside any graph, even if this layer is compiled
        if torch.compiler.is_dynamo_compiling() and not may_break_graph():
            _refuse_a_full_graph()
        return _uncompiled(module, query, key, value, attention_mask, options)
    if attention_mask is not None and attention_mask.dtype == torch.bool:
        attention_mask = additive(attention_mask, query.dtype)
    if is_traced(query):  # the backend then fuses and reports it like any other plain code
        return _eager(module, query, key, value, attention_mask, options)
    return _uncompiled(module, query, key, value, attention_mask, options)


@torch.compiler.assume_constant_result  # so that it raises while Dynamo traces
def _refuse_a_full_graph() -> None:
    raise RuntimeError(
        'attn_implementation="attnrewrite" breaks the graph of a layer that is compiled without its model. Leave out '
        'fullgraph=True, compile the whole model, or load it with "eager" and compile the layers with our backend'
    )


@outside_graphs
def _uncompiled(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    terms, dropout = terms_of(options), (options.get("dropout") or 0.0) if module.training else 0.0
    if options.get("output_attentions") or any("attentions" in name for name in _active_collector.get() or ()):
        reason = "its weights are asked for"
    elif torch.jit.is_tracing() or not fused.can_run(q, k, v, mask, terms, dropout):
        reason = "no kernel takes tensors of these types and shapes"
    elif not is_usual(module, q, k, v, mask is not None, options):
        reason = "that computes more or less than its arguments say"
    else:
        return fused.run(q, k, v, mask, terms, dropout, upcasts_scores(module)), None
    start_logging()
    reason = f"{type(module).__name__} runs its eager attention, as {reason}"
    log.info("%s", reason)
    note(Unseen(current_caller().source or "unknown", "eager layer", reason))
    return _eager(module, q, k, v, mask, options)


def _eager(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    if upcasts_scores(module):
        return upcast_attention(module, q, k, v, mask)
    return eager_function(module)(module, q, k, v, mask, **options)
