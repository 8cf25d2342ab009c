"""From a spec to a call. Knows no model graph."""

from .provider import Offer, Provider, Rank, Refusal, Target
from .sdpa import Sdpa
from .tiled import Tiled
from .triton import Triton

PROVIDERS: dict[str, Provider] = {provider.name: provider for provider in (Sdpa(), Tiled(), Triton())}

__all__ = ["PROVIDERS", "Offer", "Provider", "Rank", "Refusal", "Target"]
