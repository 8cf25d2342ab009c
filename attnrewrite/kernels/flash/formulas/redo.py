"""Repeats a pass with our own kernels if a row's logsumexp shows that FlashAttention 4 could not be exact.

With `triton` a flag on the device decides, and its kernels return at once if that is unset. Without it, the host waits
to read the flag, and `tiled` does the work.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ....runtime.calls import Call, Gradients
from ....runtime.constant_cache import is_capturing
from ....spec import masks
from ....spec.expr import TRUE
from ...adapters.large_scores import PRECISE_UP_TO, can_redo_on_the_device
from ...tiled import TILED
from ...triton import redo as on_the_device
from .form import form_of

CLEAR_OF_FILLS = 2.0**12  # a logsumexp above minus this leaves no weight to `masks.HIGHEST_FILL`


def redo_output(call: Call, lse: Tensor, out: Tensor) -> None:
    flag = _is_doubtful(call, lse)
    if can_redo_on_the_device(call.spec, call.operands):
        on_the_device.redo_output(call.spec, call.operands, flag, out)
    elif is_capturing(out.device) or flag:
        TILED.forward(call, out, lse)


def redo_gradients(call: Call, lse: Tensor, grad: Tensor, into: Gradients) -> None:
    flag = _is_doubtful(call, lse)
    if can_redo_on_the_device(call.spec, call.operands):
        on_the_device.redo_gradients(call.spec, call.operands, flag, grad, into)
    elif is_capturing(grad.device) or flag:
        TILED.backward(call, grad, lse, grad, into)


def _is_doubtful(call: Call, lse: Tensor) -> Tensor:
    """A row without keys has a logsumexp of -inf. Its zeros are right, unless it has filled keys."""
    limit = PRECISE_UP_TO[call.operands.q.dtype] if masks.fills(call.spec).unfilled is TRUE else CLEAR_OF_FILLS
    lse = lse if form_of(call.spec).masks_fills else lse.nan_to_num(math.nan, math.inf, 0.0)
    return torch.linalg.vector_norm(lse, math.inf).le(limit).logical_not_()  # or NaN
