"""PyTorch's operator objects and their schemas."""

from __future__ import annotations

from typing import Any

import torch

Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket


def argument_names(op: Operator) -> list[tuple[str, Any]]:
    """The name and default of each argument."""
    return [(a.name, a.default_value) for a in op._schema.arguments]


def places_of_lists(op: Operator) -> list[int]:
    return [n for n, a in enumerate(op._schema.arguments) if isinstance(a.type, torch.ListType)]


def written_arguments(op: Operator) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def out_of_place(op: Any) -> Operator | None:
    """`aten.add.Tensor` for `aten.add_.Tensor`."""
    packet, _, overload = str(op).removeprefix("aten.").partition(".")
    return getattr(getattr(torch.ops.aten, packet.removesuffix("_"), None), overload, None)


def declares_aliases(op: Operator) -> bool:
    return any(x.alias_info for x in op._schema.arguments)


def is_composite(op: Operator) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def behind_custom_operator(function: Any) -> Any:
    """The function that `torch.library.custom_op` wraps, or any other function itself."""
    return getattr(function, "_init_fn", function)
