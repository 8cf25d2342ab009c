"""Stand-ins for kernels that need hardware. They compute what the docs describe, and reject what those forbid."""

import importlib.util
import sys

import pytest
import torch

from attnrewrite.kernels import Target
from attnrewrite.kernels.flash import versions
from attnrewrite.kernels.npu import library
from attnrewrite.runtime import packages
from tests.doubles import cutlass, flash_attn_2, flash_attn_3, flash_attn_4, torch_flash, torch_npu

HOPPER = Target("cuda", (9, 0))
MODULES = {
    "flash_attn_2": ("flash_attn.flash_attn_interface", flash_attn_2),
    "flash_attn_3": ("flash_attn_interface", flash_attn_3),
    "flash_attn_4": ("flash_attn.cute.interface", flash_attn_4),
    "npu": ("torch_npu", torch_npu),
}


def pretend(monkeypatch, target, *kernels):
    """Plans CPU tensors for the target, with the doubles of these kernels and no other optional package."""
    monkeypatch.setattr(Target, "of", staticmethod(lambda device, checkpointed=False: target))
    monkeypatch.setattr(packages, "_failures", {})
    library.library_of.cache_clear()
    for kernel, (name, double) in MODULES.items():
        monkeypatch.setitem(sys.modules, name, double if kernel in kernels else None)
    if "flash_attn_4" in kernels:
        monkeypatch.setitem(sys.modules, "cutlass", cutlass)
    if "flash" in kernels:
        monkeypatch.setattr(versions, "aten", torch_flash)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)


def device_for(kernel, real, monkeypatch):
    """Where to test a kernel: its own device, or the CPU with a double."""
    if not real:
        if kernel != "math":  # "sdpa" stands for the call that other devices get, which the CPU has too
            pretend(monkeypatch, {"npu": Target("npu"), "sdpa": Target("xpu")}.get(kernel, HOPPER), kernel)
        return "cpu"
    device = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
    if device not in {"npu": ["npu"], "sdpa": ["xpu", "mps"], "math": ["cuda", "npu", "xpu", "mps"]}.get(
        kernel, ["cuda"]
    ):
        pytest.skip(f"no device for {kernel}")
    if kernel in MODULES and not _is_installed(MODULES[kernel][0]):
        pytest.skip(f"{MODULES[kernel][0]} is not installed")
    return device


def _is_installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def kernels(doubled, real=()):
    """Parameters `kernel, real` for a test."""
    on_hardware = [pytest.param(x, True, marks=pytest.mark.hardware, id=f"real {x}") for x in (*doubled, *real)]
    return pytest.mark.parametrize(("kernel", "real"), [pytest.param(x, False, id=x) for x in doubled] + on_hardware)
