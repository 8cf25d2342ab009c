"""What is worked out once from a mask that never changes, and kept on its device."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from ..spec.isolation import isolated
from . import replay

T = TypeVar("T")
MAX_KEPT = 128
_recent: OrderedDict[Hashable, Any] = OrderedDict()
_captured: dict[Hashable, Any] = {}  # a CUDA graph holds their addresses, so they stay for good
_lock = threading.Lock()


def kept(key: Hashable, device: torch.device, make: Callable[[], T]) -> T:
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
        _recent[key] = made
        if len(_recent) > MAX_KEPT:
            _wait(next(iter(_recent))[1])  # type: ignore[index]
            _recent.popitem(last=False)
            replay.scripts.clear()  # they would keep it alive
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
