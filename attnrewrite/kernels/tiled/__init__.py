"""Any spec on any device in plain PyTorch, a block of whole rows at a time, so that memory is linear in length."""

from .passes import confine_gradients, confine_output, forward
from .provider import TILED, narrow_band

__all__ = ["TILED", "confine_gradients", "confine_output", "forward", "narrow_band"]
