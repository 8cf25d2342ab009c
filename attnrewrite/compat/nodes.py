"""The nodes of FX graphs, and the targets by which a graph switches modes such as autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE = torch.autograd.grad_mode._exit_inference_mode
# By name, as some versions wrap them
MAKE_DUAL, UNPACK_DUAL, EXIT_DUAL_LEVEL = "_make_dual", "_unpack_dual", "_exit_dual_level"
ENTERS_TRANSFORM = {f"_{kind}_increment_nesting": kind for kind in ("vmap", "grad", "jvp")}
EXITS_TRANSFORM = {f"_{kind}_decrement_nesting" for kind in ENTERS_TRANSFORM.values()}
SET_SDPA_BACKENDS = "_sdpa_kernel"


def sdpa_backends(node: fx.Node) -> set[str]:
    """The names of those that a call switches on."""
    backends: Any = node.args[0]
    return {x.args[0] for x in backends}


def narrows_sdpa(node: fx.Node) -> bool:
    """For a call that sets SDPA's backends: whether it leaves one out, or ranks them."""
    names = sdpa_backends(node)
    return any(node.args[1:]) or not names >= {"MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"}


def attribute(module: fx.GraphModule, node: fx.Node) -> Any:
    return fx.graph_module._get_attr(module, str(node.target))


def was_erased(node: fx.Node) -> bool:
    return node._erased
