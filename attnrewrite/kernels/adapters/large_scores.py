"""Makes a library's gradients right where scores are huge.

Such kernels keep one float32 logsumexp for each row, and the backward pass recomputes the weights from it. Its rounding
grows with the scores: at 1e6 the gradients are off by 2%, where eager's are exact. Our own kernels then redo them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...compat.symbols import guard, hint
from ...runtime import faults
from ...runtime.calls import Call, Gradients
from ...runtime.constant_cache import is_capturing
from ...runtime.provider import Offer, Rank, Target
from ...spec import AttentionSpec, Operands
from ..tiled import TILED
from ..triton.problem import has_wide_heads
from ..triton.provider import missing_support
from ..triton.redo import redo_gradients

PRECISE_UP_TO = {torch.bfloat16: 2.0**15, torch.float16: 2.0**12}  # its rounding is below that of the gradients
ENOUGH_BLOCKS = 256  # 1.6 for each multiprocessor, on GPUs with up to 160
CHECKED_BACKWARD = 45.0  # microseconds for the launches of a backward pass, with those that may redo it
SPLITS = Offer(Rank.GENERAL, "it would split the keys, and merge the parts imprecisely at huge scores", imprecise=True)
UNREPEATABLE = Offer(Rank.NO_GAIN, "its gradients are wrong at huge scores, and no other kernel can repeat its dropout")


def splits_keys(operands: Operands, holds: Callable[[Any], bool] = guard) -> bool:
    """Whether FlashAttention 2 may deal the keys out to several blocks, which it does if there are few blocks of rows.

    It merges their outputs by a rounded logsumexp, so at huge scores the output itself is wrong. `holds` decides a
    condition on dynamic sizes.
    """
    (batch, heads, queries, keys), dim = operands.extents, hint(operands.q.size(3))
    blocks, keys_in_a_block = batch * heads * ((queries + 63) // 64), 256 if dim <= 64 else 128 if dim <= 128 else 64
    return not holds((blocks >= ENOUGH_BLOCKS) | (keys <= keys_in_a_block))


def can_redo_on_the_device(spec: AttentionSpec, operands: Operands) -> bool:
    narrow_on_a_gpu = operands.q.is_cuda and not has_wide_heads(operands)
    return narrow_on_a_gpu and not missing_support(spec, operands, Target.of(operands.q.device))


class Redo:
    """Of one route's gradients. Unless it runs `on_the_device`, the host waits to read the logsumexp."""

    def __init__(self, on_the_device: bool, may_give_way: bool) -> None:
        self.on_the_device, self.may_give_way = on_the_device, may_give_way

    def if_scores_are_huge(self, call: Call, lse: Tensor, grad: Tensor, into: Gradients) -> None:
        huge = torch.linalg.vector_norm(lse, math.inf).le(PRECISE_UP_TO[grad.dtype]).logical_not_()  # or NaN
        if self.on_the_device:
            try:
                return redo_gradients(call.spec, call.operands, huge, grad, into)
            except Exception as error:
                if faults.is_out_of_memory(error) or not self.may_give_way:
                    raise
                faults.warn("the kernel for huge scores", "`tiled`", faults.cause_of(error))
                self.on_the_device = False
        if is_capturing(grad.device) or huge:  # a CUDA graph cannot ask
            TILED.backward(call, grad, lse, grad, into)
