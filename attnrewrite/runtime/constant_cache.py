"""What is worked out once from a mask that never changes, and kept on its device."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import torch

from ..spec.isolation import isolated

T = TypeVar("T")
MAX_ENTRIES = 128
_recent: OrderedDict[Hashable, Any] = OrderedDict()
_captured: dict[Hashable, Any] = {}  # a CUDA graph holds their addresses, so they stay for good
_lock = threading.Lock()


def made_once(key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
    """The first call for a key waits for the device, so that the result is ready for every stream."""
    key, capturing = (key, device), is_capturing(device)
    with _lock:
        if (found := _captured.get(key)) is None and (found := _recent.get(key)) is not None:
            _recent.move_to_end(key)
            if capturing:
                _captured[key] = found
    if found is not None:
        return found
    if capturing:
        return make()
    made = _make(make, device)
    with _lock:
        made = _recent.setdefault(key, made)  # another thread's may be in use by now
        if len(_recent) > MAX_ENTRIES:
            _wait(next(iter(_recent))[1])  # type: ignore[index]
            _recent.popitem(last=False)
    return made


def hold(tensors: Iterable[torch.Tensor]) -> None:
    """For tensors of another cache: their memory is not reused while this stream or a CUDA graph may read it."""
    for x in (x for x in tensors if x.is_cuda):
        if is_capturing(x.device):
            _captured[id(x)] = x
        else:
            x.record_stream(torch.cuda.current_stream(x.device))


def ready(made: T, device: torch.device) -> T:
    """Waits for the stream that made it, so that any other may read it."""
    if device.type == "cuda" and not is_capturing(device):
        torch.cuda.current_stream(device).synchronize()
    return made


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _wait(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@isolated
def _make(make: Callable[[], T], device: torch.device) -> T:
    _wait(device)
    made = make()
    _wait(device)
    return made
