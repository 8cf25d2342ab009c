"""Marks the calls of SDPA on the CPU that take PyTorch's math path, which stores the scores as plain code does."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..compat.nodes import SET_SDPA_BACKENDS, sdpa_backends
from ..compat.sdpa import chooses_math_on_cpu
from . import calls
from .modes import body_of
from .program import MATH_PATH


def mark_math_paths(module: fx.GraphModule, allows_flash: bool = True) -> None:
    """Takes a graph from Dynamo. A stored program may run on another device than its examples."""
    for node in module.graph.nodes:
        if calls.name_of(node) == SET_SDPA_BACKENDS:
            allows_flash = "FLASH_ATTENTION" in sdpa_backends(node)
        elif node.op == "call_function" and (call := _sdpa_arguments(node)):
            node.meta[MATH_PATH] = not allows_flash or chooses_math_on_cpu(**call)
        for name in node.all_input_nodes:
            if body := body_of(module, name):
                mark_math_paths(body, allows_flash)


def is_dense_on_cpu(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _sdpa_arguments(node: fx.Node) -> dict[str, Any] | None:
    is_a_layer = node.target is F.multi_head_attention_forward
    if not is_a_layer and calls.name_of(node) != calls.SDPA:
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), calls.example)
    try:
        signature = inspect.signature(F.multi_head_attention_forward if is_a_layer else chooses_math_on_cpu)
        named = signature.bind(*args, **kwargs).arguments
    except TypeError:  # another library's operator of that name
        return None
    if not all(is_dense_on_cpu(named[name]) for name in ("query", "key", "value")):
        return None
    return _within_a_layer(named) if is_a_layer else dict(named)


def _within_a_layer(named: dict[str, Any]) -> dict[str, Any]:
    """`nn.MultiheadAttention` gives its heads a shape that any kernel takes, so its dropout and masks decide."""
    masks = [named.get(name) for name in ("attn_mask", "key_padding_mask")]
    learned = any(x is not None and x.requires_grad for x in masks)
    head, bias = (torch.empty(1, 1, 2, 2, device="meta", requires_grad=x) for x in (False, learned))
    rate = named["dropout_p"] if named.get("training", True) else 0.0
    return {"query": head, "key": head, "value": head, "attn_mask": bias, "dropout_p": rate}
