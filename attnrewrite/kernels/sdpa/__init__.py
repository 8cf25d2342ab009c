"""PyTorch's own kernels, which `scaled_dot_product_attention` chooses among."""

from .cpu import CpuFlash
from .gpu import Cudnn, Efficient, Flash
from .stock import Math, Public

SDPA = CpuFlash(), Cudnn(), Flash(), Efficient(), Public(), Math()

__all__ = ["SDPA"]
