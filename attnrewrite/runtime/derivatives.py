"""Gives an operator its backward pass, and an error for each kind of derivative that it lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.utils._pytree import tree_leaves

from ..compat import private

INSTEAD = "use the plain attention code there, which torch.compile leaves as it is"
NO_FORWARD_MODE = f"attnrewrite's fused attention has no forward-mode derivative (jvp, jacfwd, dual tensors); {INSTEAD}"
NO_TRANSFORMS = f"attnrewrite's fused attention cannot be differentiated under torch.func; {INSTEAD}"
NO_DOUBLE_BACKWARD = (
    "attnrewrite's fused attention has no double backward; use the plain attention code there, without torch.compile"
)


def register_backward(
    library: torch.library.Library, name: str, backward: Callable[..., Any], save: Callable[..., None] | None = None
) -> None:
    """`torch.library.register_autograd` would do, except that it drops the tangents of dual tensors in silence."""
    reverse_mode = private.autograd_kernel(getattr(torch.ops.attnrewrite, name).default, backward, save)

    def kernel(keys: Any, *arguments: Any) -> Any:
        refuse_tangents(arguments)
        if (
            private.in_func_transform()
            and torch.is_grad_enabled()
            and any(x.requires_grad for x in _tensors(arguments))
        ):
            raise NotImplementedError(NO_TRANSFORMS)
        return reverse_mode(keys, *arguments)

    library.impl(name, kernel, "Autograd", with_keyset=True)


def refuse_tangents(values: Any) -> None:
    if private.in_forward_ad() and any(unpack_dual(x).tangent is not None for x in _tensors(values)):
        raise NotImplementedError(NO_FORWARD_MODE)


def refuse_double_backward(ctx: Any, *grads: Any) -> None:
    raise NotImplementedError(NO_DOUBLE_BACKWARD)


def _tensors(arguments: Any) -> list[Tensor]:
    return [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
