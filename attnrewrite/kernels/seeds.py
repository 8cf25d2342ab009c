"""The seed that makes both passes, and a checkpoint's second run, drop the same weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .provider import Target


def draw_seed(device: torch.device, target: Target) -> Tensor:
    """Ranks that are seeded alike draw alike only where they hold the same shard."""
    seed = torch.randint(2**62, (1,), device=device)
    return seed + target.shard if target.shard else seed


@contextlib.contextmanager
def seeded(seed: Tensor | None) -> Iterator[None]:
    """Makes a library's draws follow the seed. This waits for the device."""
    if seed is None:
        yield
        return
    generators = None if seed.is_cpu else torch.get_device_module(seed.device).default_generators
    generator = generators[seed.device.index] if generators else torch.default_generator
    before = generator.get_state()
    generator.manual_seed(int(seed))
    try:
        yield
    finally:
        generator.set_state(before)
