"""Under `TRITON_OVERRIDE_ARCH=sm80` or `sm89`, a Hopper GPU stands in for an older one. So must the rivals."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any
from unittest import mock

import torch

from attnrewrite.runtime.gpus import gpu_of

FLEX_TABLES = "get_flex_attn_fwd_configs", "get_flex_attn_bwd_configs", "get_flex_decode_configs"


def stands_in() -> bool:
    """cuDNN and FlashAttention 4 then stay out of the race, as they would use Hopper's instructions."""
    return bool(os.environ.get("TRITON_OVERRIDE_ARCH"))


def hold_rivals_back() -> None:
    """FlexAttention gets its tiles for the older GPU, and PyTorch no longer prefers cuDNN."""
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic

    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    for name in FLEX_TABLES:
        setattr(CUDAConfigHeuristic, name, _on_the_older_gpu(getattr(CUDAConfigHeuristic, name)))


def _on_the_older_gpu(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **named: Any) -> Any:
        gpu = gpu_of(torch.device("cuda"))
        with mock.patch("torch.cuda.get_device_capability", return_value=gpu and gpu.capability):
            return method(*arguments, **named)

    return call
