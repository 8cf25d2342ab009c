"""The dispatcher's state in this thread: its keys and its stack of modes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from functools import cache
from threading import Thread, get_ident
from typing import Any
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode, _push_mode

__all__ = [
    "TORCH_LIBRARY",
    "TorchDispatchMode",
    "in_this_thread",
    "is_watched",
    "like_user_code",
    "own_pre_dispatch_modes",
    "runs_unobserved",
    "setting_modes_aside",
    "without_dispatch_modes",
    "without_mode",
]

TORCH_LIBRARY = torch._C.__file__  # the shared library through which ctypes finds torch's C interface


@contextlib.contextmanager
def without_dispatch_modes() -> Iterator[None]:
    """Hides operators from every mode. Popping the modes instead would take pre-dispatch ones from other threads."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def own_pre_dispatch_modes() -> Iterator[None]:
    """Gives this thread a stack of its own for modes above autograd, of which torch has one for the whole process.

    Another thread that sets the modes aside, as printing a tensor does, could put ours back after we have left it.
    """
    with compile_lock:
        shared, own = torch._ops.mode_stack_state_for_pre_dispatch, torch._ops._ModeStackStateForPreDispatch()
        owner = get_ident()

        def stack() -> Any:
            return own if get_ident() == owner else shared()

        with mock.patch.object(torch._ops, "mode_stack_state_for_pre_dispatch", stack):
            yield


@cache
def _initial_dispatch_keys() -> tuple[Any, ...]:
    """The keys that a new thread includes, and those that it excludes."""
    getters = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    keys: list[Any] = []
    (thread := Thread(target=keys.extend, args=[map(operator.call, getters)])).start()
    thread.join()
    return tuple(keys)


@contextlib.contextmanager
def like_user_code() -> Iterator[None]:
    """Inside an operator's kernel: dispatches as a new thread would, with autograd and without autocast or modes."""
    with setting_modes_aside(), torch._C._ForceDispatchKeyGuard(*_initial_dispatch_keys()):
        yield


@contextlib.contextmanager
def setting_modes_aside() -> Iterator[None]:
    """This thread's dispatch modes. Tensor subclasses, and modes that are entered meanwhile, still work."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]  # pre-dispatch ones may be another's
    try:
        yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@contextlib.contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """Enters a mode for this thread alone. `with mode` also sets global flags, which stop Dynamo in other threads."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


@contextlib.contextmanager
def without_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Sets a mode of `in_this_thread` aside, if it is the innermost one of this thread."""
    is_innermost = _get_current_dispatch_mode() is mode
    if is_innermost:
        _pop_mode()
    try:
        yield
    finally:
        if is_innermost:
            _push_mode(mode)


def is_watched() -> bool:
    """Whether a profiler or a mode, such as that of a selective checkpoint, expects to see each operator."""
    return torch.autograd.profiler._is_profiler_enabled or torch._C._len_torch_dispatch_stack() > 0


def runs_unobserved(tensors: Iterable[Any]) -> bool:
    """Whether an operator on these would reach its kernel unseen by any mode, tracer, autocast or kind of autograd."""
    c, recording = torch._C, torch.is_grad_enabled()
    for x in tensors:
        if x is not None and (type(x) is not torch.Tensor or x.is_neg() or (recording and x.requires_grad)):
            return False
    watched = c._len_torch_dispatch_stack() or c._len_torch_function_stack() or c._is_any_autocast_enabled()
    watched = watched or c._are_functorch_transforms_active() or c._is_tracing()
    return not watched and torch.autograd.forward_ad._current_level < 0
