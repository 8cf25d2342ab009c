"""From a graph to attention specs. Knows no device and no kernel."""

from .advice import Advice
from .core.candidates import Candidate, ends_amid_attention, find_candidates
from .forms.edges import with_edge_lists
from .forms.loops import join_loops
from .forms.selection import fix_selections
from .identities import IDENTITIES
from .matches import Match, Wiring
from .mismatch import Mismatch
from .site import match
from .splits import find_splits

__all__ = [
    "IDENTITIES",
    "Advice",
    "Candidate",
    "Match",
    "Mismatch",
    "Wiring",
    "ends_amid_attention",
    "find_candidates",
    "find_splits",
    "fix_selections",
    "join_loops",
    "match",
    "with_edge_lists",
]
