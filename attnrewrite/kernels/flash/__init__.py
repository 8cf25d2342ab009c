"""FlashAttention: versions 4, 3 and 2 of the package, and PyTorch's own copy of version 2."""

from .formulas.provider import Formulas
from .versions import Builtin, Version2, Version3, Version4

FLASH_ATTN = Version4(), Formulas(), Version3(), Version2(), Builtin()

__all__ = ["FLASH_ATTN"]
