"""From a spec to a call. Knows no model graph."""

from .csr import Csr
from .flex import Flex
from .natten import Natten
from .provider import Offer, Provider, Rank, Refusal, Target
from .sdpa import Sdpa
from .tiled import Tiled
from .triton import Triton

PROVIDERS: dict[str, Provider] = {x.name: x for x in (Sdpa(), Tiled(), Triton(), Csr(), Natten(), Flex())}

__all__ = ["PROVIDERS", "Csr", "Offer", "Provider", "Rank", "Refusal", "Target"]
