"""Autograd's state, and the nodes and saved tensors of its graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import unpack_dual

_C: Any = torch._C
OneLevelFunction: Any = torch.autograd.function._SingleLevelFunction
needs_gradient: Callable[..., bool] = _C._any_requires_grad  # takes tensors, lists of tensors and anything else


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_custom_forward() -> bool:
    """Whether an `autograd.Function` runs its forward pass, as a reentrant checkpoint does. It turns tangents off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def has_tangents(values: Iterable[Any]) -> bool:
    """Slower than `in_forward_ad`, but also right inside a level that a graph of Dynamo has opened.

    An export would record the question, so it is asked there only if the answer may be yes.
    """
    if torch.is_inference_mode_enabled() or (torch.compiler.is_exporting() and not in_forward_ad()):
        return False
    return any(primal_and_tangent(x)[1] is not None for x in values)


def primal_and_tangent(x: Any) -> tuple[Any, Any]:
    """Takes None too. PyTorch has only one level of forward mode."""
    if x is None or not x.is_floating_point() or x.is_inference():
        return x, None
    primal, tangent = unpack_dual(x, level=0)
    return primal, tangent


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether an operator on these tensors runs in forward mode or under `torch.func`. They may include None."""
    return in_func_transform() or has_tangents(values)


def apply_at_this_level(function: Any, *arguments: Any) -> Any:
    """For a `OneLevelFunction`. Like PyTorch's own formulas, it serves the transform whose turn it is."""
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def compiled_backward_nodes(outputs: Sequence[Any]) -> set[Any]:
    """AOTAutograd's nodes behind the outputs of a graph. It makes views of other outputs outside its node."""
    tracked = (x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad)
    nodes = {y.grad_fn for x in tracked for y in (x, x._base) if y is not None}
    return {node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"}


@contextlib.contextmanager
def watching_saved_tensors(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Shows `note` each tensor that autograd saves, and keeps none. It also works under `faking`, which stops hooks."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def without_saved_tensor_hooks() -> contextlib.AbstractContextManager[Any]:
    """Covers the caller's hooks, if there are any, with a pair that keeps each tensor. Only the innermost pair runs."""
    if _C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def call_below_autograd(operator: Any, kernel: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    """With ordinary tensors and no tracer, the dispatcher would only call `kernel`, and take microseconds for that."""
    if _leads_to_a_device(keys.raw_repr()):
        return kernel(*arguments)
    with _C._AutoDispatchBelowAutograd():
        return operator.redispatch(keys & _C._after_autograd_keyset, *arguments)


@cache
def _leads_to_a_device(keys: int) -> bool:
    following = (_C.DispatchKeySet.from_raw_repr(keys) & _C._after_autograd_keyset).highestPriorityTypeId()
    return following in (_C.DispatchKey.CPU, _C.DispatchKey.CUDA)
