"""The private APIs that only launches need, and the names that their code still takes from here."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .autograd import in_forward_ad, in_func_transform
from .dispatch import in_this_thread, like_user_code
from .dynamo import eager_unless_inlined, may_break_graph
from .fakes import PLAIN_TENSORS, is_traced
from .operators import Operator
from .symbols import guard, hint, is_static

__all__ = [
    "PLAIN_TENSORS",
    "eager_unless_inlined",
    "guard",
    "hint",
    "in_func_transform",
    "in_this_thread",
    "is_static",
    "is_traced",
    "like_user_code",
    "may_break_graph",
]


def autograd_kernel(op: Operator, backward: Callable[..., Any], save: Callable[..., None] | None) -> Callable[..., Any]:
    """The kernel that `torch.library.register_autograd` would register. It takes the dispatch keys first."""
    return torch._library.autograd.make_autograd_impl(op, torch._library.autograd.Info(backward, save))


def launch_state() -> tuple[Any, ...]:
    """What a launch depends on beside its arguments. The public way to the stream takes longer than a launch."""
    if not torch.cuda.is_initialized():
        return ()
    gpu = torch._C._cuda_getDevice()
    return gpu, torch._C._cuda_getCurrentRawStream(gpu), torch.backends.cuda.matmul.fp32_precision


def triton_cache_folder(gpu: int) -> str:
    """Inductor moves Triton's cache there for the whole process, but only in one that compiles a kernel of its own."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(gpu)


def allocator(x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes empty tensors like this one, which is on the CPU or the current GPU, without the dispatcher."""
    guards: Any = torch._C._dynamo.guards
    allocate = guards._empty_strided_cuda if x.is_cuda else guards._empty_strided_cpu
    return partial(allocate, tuple(x.shape), x.stride(), x.dtype)


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing()


def try_ahead_of_dispatch(op: Operator, shortcut: Callable[..., Any]) -> None:
    """Compiled code calls the shortcut first, unless the dispatcher has work to do. None from it means no result.

    This changes the operator's hash, so it must follow the definition at once.
    """
    dispatch, c = op._op, torch._C

    def call(*args: Any, **kwargs: Any) -> Any:
        busy = kwargs or c.is_grad_enabled() or c._len_torch_dispatch_stack() or c._len_torch_function_stack()
        busy = busy or c._are_functorch_transforms_active() or c._autograd._profiler_enabled()
        result = None if busy or in_forward_ad() else shortcut(*args)
        return dispatch(*args, **kwargs) if result is None else result

    op._op = call
