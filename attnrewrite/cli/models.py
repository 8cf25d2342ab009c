"""Puts a model and its inputs together, for the command `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .failure import Failure
from .requests import Input, Request


class Call(NamedTuple):
    model: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    may_train: bool  # a factory sets its own modes


def from_code(source: str, maker: Callable[..., Any], request: Request) -> Call:
    """From a constructor, a factory, or a model that is made already."""
    made = maker if isinstance(maker, nn.Module) and not request.settings else maker(**request.settings)
    if callable(made):
        if not request.inputs:
            raise Failure(
                f"{source} gives a model without inputs; add their shapes, as in --input 2x128x64, "
                "or have it return (model, args)"
            )
        return prepared(made, request.inputs, request)
    if not isinstance(made, tuple | list) or len(made) not in (2, 3) or not callable(made[0]):
        raise Failure(f"{source} gives a {type(made).__name__}; return a model, (model, args) or (model, args, kwargs)")
    if request.inputs or request.device or request.dtype:
        raise Failure(f"{source} makes its own inputs; leave out --input, --device and --dtype")
    model, inputs, *more = made
    if isinstance(inputs, Mapping) and not more:
        inputs, more = (), [inputs]
    return Call(model, inputs if isinstance(inputs, tuple | list) else (inputs,), more[0] if more else {}, True)


def prepared(model: Callable[..., Any], inputs: Sequence[Input], request: Request) -> Call:
    """For inference, on made-up inputs."""
    device, dtype = request.device, getattr(torch, request.dtype) if request.dtype else None
    if isinstance(model, nn.Module):
        model = nn.Module.to(model, device, dtype).eval()
        weight = next((x for x in model.parameters() if x.is_floating_point()), torch.empty(0, dtype=dtype))
        device, dtype = device or str(weight.device), weight.dtype
    signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    in_order = iter(signature.parameters)
    args = [_tensor(x, next(in_order, ""), device, dtype) for x in inputs if not x.name]
    kwargs = {x.name: _tensor(x, x.name, device, dtype) for x in inputs if x.name}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise Failure(f"the inputs do not fit the model ({error}); give --input NAME=SHAPE, from: {takes}") from error
    return Call(model, args, kwargs, False)


def _tensor(given: Input, name: str, device: str | None, floats: torch.dtype | None) -> Tensor:
    """Floats are random. Ids are 0, which every vocabulary has, and masks are true."""
    is_mask, is_ids = name.endswith("mask"), name.endswith(("ids", "idx", "labels", "tokens"))
    dtype = getattr(torch, given.dtype) if given.dtype else torch.bool if is_mask else torch.int64 if is_ids else floats
    if dtype is None or dtype.is_floating_point:
        return torch.randn(given.shape, dtype=dtype, device=device)
    return torch.full(given.shape, is_mask or dtype == torch.bool, dtype=dtype, device=device)
