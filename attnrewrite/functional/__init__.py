"""Direct calls, for attention that is awkward to spell in plain code. They work eagerly and under `torch.compile`."""

from . import flash_attn as flash_attn
from . import natten as natten
from . import xformers as xformers
from .general import attention
from .hstu import cached_hstu_attention, hstu_attention
from .neighborhood import neighborhood_attention
from .sparse import sparse_attention

__all__ = ["attention", "cached_hstu_attention", "hstu_attention", "neighborhood_attention", "sparse_attention"]
