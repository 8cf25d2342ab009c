"""The ATen operators of PyTorch's own flash kernel. The real ones check the arguments, on the meta device."""

import torch

from attnrewrite.kernels import Target
from tests.doubles.flash import Kernel


def _check(name, arguments, options):
    getattr(torch.ops.aten, name)(*(x.to("meta") if torch.is_tensor(x) else x for x in arguments), **options)


def _kernel(packed, dropout, causal, scale, window_size_left=None, window_size_right=None):
    window = window_size_left, window_size_right
    if Target.of(torch.device("cpu")).amd:  # what the releases of PyTorch for ROCm agree on
        assert packed[0] is None and not dropout and (window == (None, None) or min(window) >= 0)
        assert packed[2] == packed[3] or (window == (None, None) and not causal)
        window_size_left, window_size_right = (-1, -1) if None in window else window
    return Kernel(2, scale, causal, window_size_left, window_size_right, packed, dropout=dropout)


def _flash_attention_forward(*arguments, **options):
    _check("_flash_attention_forward", arguments, options)
    out, lse, state = _kernel(arguments[3:7], *arguments[7:9], **options).forward(*arguments[:3])
    return out, lse, state.view(torch.uint64), None, None


def _flash_attention_backward(*arguments, **options):
    _check("_flash_attention_backward", arguments, options)
    kernel = _kernel(arguments[6:10], *arguments[10:12], **options)
    return kernel.backward(*arguments[:6], state=arguments[12].view(torch.int64))
