"""Ascend's `torch_npu.npu_fusion_attention`."""

from .provider import Npu

__all__ = ["Npu"]
