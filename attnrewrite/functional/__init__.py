"""Direct calls, for attention that is awkward to spell in plain code. They work eagerly and under `torch.compile`."""

from .neighborhood import neighborhood_attention
from .sparse import sparse_attention

__all__ = ["neighborhood_attention", "sparse_attention"]
