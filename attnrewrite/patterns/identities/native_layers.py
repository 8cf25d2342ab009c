"""The inference path of `nn.TransformerEncoderLayer` and `nn.MultiheadAttention`: one operator that holds all scores.

Unlike the modules' ordinary path, it masks wherever a float mask is not zero.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx

from ...capture import Program, calls
from ...capture.calls import example
from .restatement import Restatement
from .whole_calls import can_be_spelled_out, replace_call, traced

KEY_PADDING = 1  # a value of `mask_type`


def native_layers(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if node.op == "call_function" and (code := SPELLINGS.get(calls.name_of(node))) and _suits(program, node):
            yield Restatement(node, partial(replace_call, program, node, *traced(program, node, code)))


def _suits(program: Program, node: fx.Node) -> bool:
    """On a GPU, the operator calls SDPA if it has no mask."""
    if not can_be_spelled_out(program, node):
        return False
    named = inspect.signature(SPELLINGS[calls.name_of(node)]).bind(*node.args, **node.kwargs).arguments
    if isinstance(example(node), tuple):
        read = [x.args[1] for x in node.users if calls.is_item_of_tuple(x) and x.users]
        if not all(map(calls.is_item_of_tuple, node.users)) or (1 in read and not named.get("need_weights", True)):
            return False
    device, masked = example(node.all_input_nodes[0]).device.type, named.get("mask") is not None
    return device == "cpu" or (device == "cuda" and masked)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if query is key is value:
        projected = list(F.linear(query, qkv_weight, qkv_bias).chunk(3, -1))
    else:
        projected = list(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (num_head, embed_dim // num_head)).transpose(1, 2) for x in projected)
    scores = (q * (embed_dim // num_head) ** -0.5) @ k.mT
    if mask is not None:
        mask = mask[:, None, None] if mask.ndim == 2 and mask_type == KEY_PADDING else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    out = F.linear((weights @ v).transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return out, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(
    src: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    ffn_weight_1: Tensor,
    ffn_bias_1: Tensor,
    ffn_weight_2: Tensor,
    ffn_bias_2: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, proj_weight, proj_bias
        return _attention(x, x, x, embed_dim, num_heads, *projections, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, ffn_weight_1, ffn_bias_1)
        x = F.gelu(x, approximate="tanh" if x.is_cuda else "none") if use_gelu else x.relu()  # as cuBLAS has it
        return F.linear(x, ffn_weight_2, ffn_bias_2)

    x = src
    for block, weight, bias in ((attend, norm_weight_1, norm_bias_1), (feed_forward, norm_weight_2, norm_bias_2)):
        norm = partial(F.layer_norm, normalized_shape=(embed_dim,), weight=weight, bias=bias, eps=eps)
        x = block(norm(x)) + x if norm_first else norm(block(x) + x)
    return x.contiguous()


SPELLINGS: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
