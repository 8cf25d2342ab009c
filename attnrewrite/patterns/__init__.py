"""From a graph to attention specs. Knows no device and no kernel."""

from .advice import Advice
from .core.candidates import Candidate, ends_amid_attention, find_candidates, stores_scores
from .forms.edges import with_edge_lists
from .forms.loops import join_loops
from .forms.selection import fix_selections
from .identities import IDENTITIES
from .matches import Match, Wiring
from .mismatch import Mismatch
from .mixed_heads import find_mixed_heads
from .site import match
from .splits import find_splits, may_be_scores, returned_scores

__all__ = [
    "IDENTITIES",
    "Advice",
    "Candidate",
    "Match",
    "Mismatch",
    "Wiring",
    "ends_amid_attention",
    "find_candidates",
    "find_mixed_heads",
    "find_splits",
    "fix_selections",
    "join_loops",
    "match",
    "may_be_scores",
    "returned_scores",
    "stores_scores",
    "with_edge_lists",
]
