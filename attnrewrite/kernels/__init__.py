"""The providers: each says whether it can run an `AttentionSpec`, and runs it. None knows the model's graph."""

from ..runtime.provider import Offer, Provider, Rank, Refusal, Target
from .cpp import Cpp
from .csr.provider import Csr
from .flash import FLASH_ATTN
from .flex import Flex
from .natten import Natten
from .npu import Npu
from .scan import SCAN
from .sdpa import SDPA
from .tiled import TILED
from .triton import TRITON

CSR = Csr()
# Of equal offers, the earlier one wins.
PROVIDERS: tuple[Provider, ...] = (*SDPA, *FLASH_ATTN, Npu(), SCAN, Cpp(), TILED, TRITON, CSR, Natten(), Flex())
KERNELS = tuple(dict.fromkeys(x.name for x in PROVIDERS))
VARIANTS = tuple(dict.fromkeys(x.variant for x in PROVIDERS if x.variant))

__all__ = [
    "CSR",
    "KERNELS",
    "PROVIDERS",
    "SCAN",
    "TILED",
    "TRITON",
    "VARIANTS",
    "Offer",
    "Provider",
    "Rank",
    "Refusal",
    "Target",
]
