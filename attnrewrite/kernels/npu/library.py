"""Calls torch_npu's fused attention. Only its `_v3` operators can be captured in a graph, but not every NPU has them.

Those take lengths and the state of dropout as tensors, which must still lie on the host.
"""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...runtime import packages
from ...runtime.provider import Refusal

LENGTHS = "actual_seq_qlen", "actual_seq_kvlen"
FIRST_CANN_WITH_SINKS = (8, 5)


class Library:
    def __init__(self, torch_npu: ModuleType) -> None:
        self._module = torch_npu
        is_offered = all(hasattr(torch_npu, f"npu_fusion_attention{way}_v3") for way in ("", "_grad"))
        self.has_v3 = is_offered and not torch_npu.npu.get_device_name().startswith("Ascend950")  # it raises there
        self.has_sinks = packages.release(torch_npu.utils.get_cann_version()) >= FIRST_CANN_WITH_SINKS

    def is_capturing(self) -> bool:
        return bool(self._module.npu.is_current_stream_capturing())

    def forward(self, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, list[Any]]:
        """The output, each row's maximum and sum, and up to three numbers that repeat its dropout."""
        function = self._module.npu_fusion_attention_v3 if self.has_v3 else self._module.npu_fusion_attention
        out, peak, total, _, *state = function(**self._with_its_lengths(arguments))
        return out, peak, total, state

    def backward(self, arguments: dict[str, Any], state: Tensor | None) -> list[Tensor]:
        """The gradients of q, k and v. `state` holds the numbers of the forward call, on the host."""
        arguments = self._with_its_lengths(arguments)
        arguments["scale_value"] = arguments.pop("scale")
        if self.has_v3:
            random = {} if state is None else {"seed": state[0:1], "offset": state[1:2]}
            return list(self._module.npu_fusion_attention_grad_v3(**arguments, **random)[:3])
        random = {} if state is None else dict(zip(("seed", "offset", "numels"), state.tolist(), strict=False))
        return list(self._module.npu_fusion_attention_grad(**arguments, **random)[:3])

    def _with_its_lengths(self, arguments: dict[str, Any]) -> dict[str, Any]:
        ends = {name: arguments[name].to(torch.int64) for name in LENGTHS if name in arguments}
        return arguments | (ends if self.has_v3 else {name: x.tolist() for name, x in ends.items()})


library_of = cache(Library)


def package() -> ModuleType | Refusal:
    return packages.load("torch_npu", "torch-npu", {"npu_fusion_attention": (), "npu_fusion_attention_grad": ()})


def installed() -> Library:
    return library_of(packages.require(package(), "npu"))


def can_be_captured() -> bool:
    return not isinstance(package(), Refusal) and installed().has_v3
