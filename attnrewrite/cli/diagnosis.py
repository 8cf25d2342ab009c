"""What this machine has, for the command `doctor`."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
from dataclasses import replace

import torch
from rich.console import Group
from rich.table import Table

from .. import __version__
from ..kernels import KERNELS, VARIANTS, Target
from ..kernels.cpp import build
from ..planning.options import Options
from ..planning.planner import plan
from ..report.table import plain
from ..runtime.gpus import gpu_of
from ..spec import AttentionSpec, Operands
from ..spec.expr import SCORE
from ..spec.neighborhood import Window, mask_of

PACKAGES = "triton", "triton-ascend", "flash-attn", "flash-attn-3", "flash-attn-4", "natten", "torch-npu"
VARIABLES = [f"ATTNREWRITE_{name}" for name in ("CACHE_DIR", "KERNEL", "LOG", "REPORT")]
VARIABLES += ["CXX", "NPU_FA2_SPARSE_MODE", "TRITON_INTERPRET", "TRITON_OVERRIDE_ARCH"]
ON_A_GPU = "a GPU of NVIDIA or AMD, with a build of torch for it"
HOW_TO_GET = {
    "cudnn": "an NVIDIA GPU, with a CUDA build of torch",
    **dict.fromkeys(("efficient", "flash_attn"), ON_A_GPU),
    "cpp": "g++ or clang++, on Linux or macOS",
    "triton": f"{ON_A_GPU}; pip install 'triton>=3.6'",
    "npu": "an Ascend NPU; pip install torch-npu, in the version of torch",
    "natten": "pip install --no-build-isolation 'natten>=0.21.7'",
    "flash_attn_2": f"{ON_A_GPU}, up to 2.13; pip install --no-build-isolation flash-attn",
    "flash_attn_3": "a Hopper GPU; build the folder `hopper` of flash-attention's repository",
    "flash_attn_4": "a Hopper or Blackwell GPU; pip install --pre flash-attn-4 'quack-kernels>=0.6.4'",
}
LENGTH = 128
DENSE = AttentionSpec(SCORE).with_hints(lengths=(LENGTH, LENGTH))
NEIGHBOURHOOD = replace(DENSE, mask=mask_of((Window(LENGTH, 7, 1, 1, False),)))


def facts() -> dict[str, str]:
    """Versions, devices, and the variables that are set."""
    rows = {"attnrewrite": __version__, "Python": platform.python_version(), "torch": torch.__version__}
    rows |= {x.name: x.version for name in PACKAGES for x in importlib.metadata.distributions(name=name)}
    rows["C++ compiler"] = _compiler() or "none: install g++, or pass options={'compiler': 'aot_eager'}"
    return rows | _devices() | {x: os.environ[x] for x in VARIABLES if x in os.environ}


def diagnose() -> Group:
    machine, devices = Table(box=None, show_header=False, pad_edge=False), _devices()
    for name, value in facts().items():
        machine.add_row(plain(name, "bold"), plain(value))
    kernels = Table("kernel", "runs on", "if not, why", "what it needs", box=None, pad_edge=False)
    for name in KERNELS + VARIANTS:
        refusals = {device: _refusal(name, device) for device in devices}
        usable = ", ".join(device for device, refusal in refusals.items() if not refusal)
        why = "" if usable else refusals[list(devices)[-1]]
        kernels.add_row(
            name, plain(usable or "-", "green" * bool(usable)), plain(why), plain(why and HOW_TO_GET.get(name, ""))
        )
    return Group(machine, "", kernels)


def _compiler() -> str | None:
    try:
        return " ".join(build.compiler())
    except (build.BuildError, ValueError):
        return shutil.which("cl")  # serves Inductor alone


def _devices() -> dict[str, str]:
    found = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", lambda _: accelerator.type)
        for n in range(torch.accelerator.device_count()):
            gpu = gpu_of(torch.device(accelerator.type, n))
            found[f"{accelerator.type}:{n}"] = name_of(n) + (f", {gpu.architecture}" if gpu else "")
    return found


def _refusal(kernel: str, device: str) -> str:
    """The planner's own answer for a small attention; empty if the kernel takes it."""
    q = torch.empty(1, 2, LENGTH, 64, dtype=torch.float16, device=device)
    spec = {"natten": NEIGHBOURHOOD, "scan": AttentionSpec(SCORE, softmax=False)}.get(kernel, DENSE)
    chosen = plan(spec, Operands(q, q, q, None, [], []), Target.of(q.device), Options(kernel=(kernel,)))
    return "" if chosen.provider else chosen.alternatives[kernel]
