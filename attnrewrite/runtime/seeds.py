"""The seed that makes both passes, and a checkpoint's second run, drop the same weights."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from .provider import Target

_given = ContextVar[Tensor | None]("seed", default=None)
_reseeding = threading.RLock()  # all threads share a device's generator


def draw_seed(device: torch.device, target: Target) -> Tensor:
    """Ranks that are seeded alike draw alike only where they hold the same shard."""
    if (given := _given.get()) is not None:
        return given
    seed = torch.randint(2**62, (1,), device=device)
    return seed + target.shard if target.shard else seed


@contextlib.contextmanager
def reused(seed: Tensor | None) -> Iterator[None]:
    """Makes `draw_seed` give this one, whatever other threads draw meanwhile."""
    token = _given.set(seed)
    try:
        yield
    finally:
        _given.reset(token)


@contextlib.contextmanager
def seeded(seed: Tensor | None) -> Iterator[None]:
    """Makes a library's draws follow the seed. This waits for the device."""
    if seed is None:
        yield
        return
    generators = None if seed.is_cpu else torch.get_device_module(seed.device).default_generators
    generator = generators[seed.device.index] if generators else torch.default_generator
    number = int(seed)
    with _reseeding:
        before = generator.get_state()
        generator.manual_seed(number)
        try:
            yield
        finally:
            generator.set_state(before)
