"""Which GPU a device is, as far as the choice of a kernel depends on it."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

import torch

KB = 1024
# For a program, on the cards that a newer one can stand in for.
SHARED_MEMORY = {"sm_75": 64 * KB, "sm_80": 163 * KB, "sm_86": 99 * KB, "sm_87": 163 * KB, "sm_89": 99 * KB}

# AMD's GPUs with matrix units, by the start of their architecture: MI200, MI300 and MI350; RDNA 3 and 4.
INSTINCT, RADEON = ("gfx90a", "gfx94", "gfx95"), ("gfx11", "gfx12")


class Gpu(NamedTuple):
    architecture: str  # such as "sm_80" or "gfx942"
    shared_bytes: int  # the most that one program may use

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def capability(self) -> tuple[int, int] | None:
        """Of an NVIDIA GPU."""
        return None if self.is_amd else divmod(int(self.architecture.removeprefix("sm_")), 10)


def gpu_of(device: torch.device) -> Gpu | None:
    """If `TRITON_OVERRIDE_ARCH` makes Triton compile for another NVIDIA GPU, the device counts as that one."""
    if device.type != "cuda":
        return None
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(properties.gcnArchName.partition(":")[0], 64 * KB)
    override = re.fullmatch(r"sm(\d+)", os.environ.get("TRITON_OVERRIDE_ARCH", ""))
    name = f"sm_{override[1]}" if override else "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    most = properties.shared_memory_per_block_optin
    return Gpu(name, min(most, SHARED_MEMORY.get(name, most)))
